"""Has a symbolic number give the model's code the text and the type that a Python number would.

torch gives the symbol's name and `SymInt`. So `table.get(f"expert{n}")` would silently miss, and
`isinstance(n, int)` would take the wrong branch.
"""

from __future__ import annotations

import contextlib
import sys
import traceback
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any, Literal

import torch

from transpile.live._dynamo import export_patches, export_symbols, unbacked
from transpile.live.breaks import Place
from transpile.live.export import model_lines, number_uses
from transpile.live.files import is_standard
from transpile.runtime._private import exports

SizesAs = Literal["symbols", "examples", "constants"]


class PythonNumbers:
    """For one trace."""

    def __init__(self, sizes_as: SizesAs, sizes_are_ints: bool) -> None:
        """`sizes_as` is for text that may not be a message. Only constants are guarded."""
        self._sizes_as, self._sizes_are_ints = sizes_as, sizes_are_ints
        self.has_text_of_size = False
        self.class_of_size: Place | None = None
        """A line that has asked for the class of a dynamic size."""

    def again(self, sizes_as: SizesAs) -> PythonNumbers:
        return PythonNumbers(sizes_as, self._sizes_are_ints)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        with (
            export_patches.around_text(self._text_of),
            export_patches.around_class(self._class_of),
        ):
            yield

    def _class_of(self, number: Any) -> type:
        if not _asking_model(lambda file: file.endswith(("<frozen abc>", "abc.py"))):
            return type(number)
        if not unbacked.symbols_in(number):
            self.class_of_size = self.class_of_size or model_lines.running()
            if not self._sizes_are_ints:
                return type(number)
        return exports.PYTHON_TYPES[type(number)]

    def _text_of(self, show: Callable[..., str], value: Any, spec: str | None) -> str:
        """With a `spec` it is for `format`, and else for `repr`."""
        if not ((code := _asking_model(is_standard)) and (stack := model_lines.all_running())):
            return show(value) if spec is None else show(value, spec)
        if number_uses.is_only_shown(code, stack):
            return repr(value)
        if torch.is_tensor(value):
            if spec is None or value.dim():
                advice = "format the number from `.item()`"
                raise model_lines.refusal("a tensor becomes text, and not for a message", advice)
            value = value.item()
        elif not (
            unbacked.symbols_in(value)
            or self._sizes_as == "constants"
            or number_uses.is_looked_up(stack)
        ):
            self.has_text_of_size = True
            if self._sizes_as == "symbols":
                return repr(value)
            value = export_symbols.in_example(value)
        return repr(_concrete(value)) if spec is None else format(_concrete(value), spec)


def _concrete(number: Any) -> Any:
    return exports.PYTHON_TYPES.get(type(number), type(number))(number)


def _asking_model(passes_on: Callable[[str], bool]) -> CodeType | None:
    """The model's code that asks, also by way of such files, or of a dataclass's `__repr__`."""
    for frame, _ in traceback.walk_stack(sys._getframe(3)):
        if not (passes_on(frame.f_code.co_filename) or frame.f_code.co_name == "__repr__"):
            return frame.f_code if model_lines.is_of_model(frame) else None
    return None
