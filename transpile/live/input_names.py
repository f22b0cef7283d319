"""Names a whole model's inputs as its own code does, and not as the entry frame does."""

from __future__ import annotations

import inspect
import re
from types import CodeType
from typing import Any

from transpile.live import entry_frames
from transpile.live._dynamo import conversion

_POSITIONAL = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
_ROOT = re.compile(
    r"(?<=`)(args\[\d+\]|kwargs\['(\w+)'\]"
    r"|model\b(\.__self__|\.__closure__\[\d+\]\.cell_contents)?)"
)


class InputNames:
    def __init__(self, model: Any = None) -> None:
        module = conversion.called_module(model)
        self._names = {"model.__self__": "self", "model": "self" if module is model else "model"}
        try:
            parameters = inspect.signature(model if module is None else module.forward).parameters
        except (TypeError, ValueError):
            return
        positional = (one.name for one in parameters.values() if one.kind in _POSITIONAL)
        self._names |= {f"args[{at}]": name for at, name in enumerate(positional)}
        for at, name in enumerate(model.__code__.co_freevars if inspect.isfunction(model) else ()):
            self._names[f"model.__closure__[{at}].cell_contents"] = name

    def within(self, text: str, frame: CodeType | None) -> str:
        """`text` holds the names that `frame` has for its inputs, in backticks."""
        if frame is None or frame.co_filename != entry_frames.__file__:
            return text
        return _ROOT.sub(lambda found: found[2] or self._names.get(found[0], found[0]), text)
