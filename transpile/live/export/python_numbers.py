"""Has a symbolic number give the model's code the text and the type that a Python number would.

torch gives the symbol's name and `SymInt`. So `table.get(f"expert{n}")` would silently miss, and
`isinstance(n, int)` would take the wrong branch.
"""

from __future__ import annotations

import contextlib
import sys
import traceback
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from transpile.live._dynamo import export_patches
from transpile.live.export import message_flow, model_lines
from transpile.live.files import is_standard

_KINDS: dict[type, type] = {torch.SymBool: bool, torch.SymFloat: float, torch.SymInt: int}


@contextlib.contextmanager
def applied() -> Iterator[None]:
    with export_patches.around_text(_text_of), export_patches.around_class(_class_of):
        yield


@contextlib.contextmanager
def in_type_tests() -> Iterator[Callable[[types.FrameType], None]]:
    """Gives what must hear of each function before it runs. It hides `type` in that module."""
    with contextlib.ExitStack() as stack:

        def prepare(frame: types.FrameType) -> None:
            names, namespace = set(frame.f_code.co_names), frame.f_globals
            if "type" in names and names & {"bool", "float", "int"} and "type" not in namespace:
                namespace["type"] = _Type
                stack.callback(namespace.pop, "type", None)

        yield prepare


def _kind_of(value: object) -> type:
    return _KINDS.get(kind := type(value), kind)


class _OfType(type):
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return _kind_of(*args) if len(args) == 1 else type(*args, **kwargs)

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, type)

    def __subclasscheck__(cls, kind: type) -> bool:
        return issubclass(kind, type)


class _Type(type, metaclass=_OfType):
    pass


def _is_asked_by_model() -> bool:
    """Also by way of the standard library, or of a dataclass's `__repr__`."""
    for frame, _ in traceback.walk_stack(sys._getframe(3)):
        code = frame.f_code
        if not (is_standard(code.co_filename) or code.co_name == "__repr__"):
            return model_lines.is_of_model(frame)
    return False


def _class_of(number: Any) -> type:
    return _kind_of(number) if _is_asked_by_model() else type(number)


def _text_of(show: Callable[..., str], value: Any, spec: str | None) -> str:
    """With a `spec` it is for `format`, and else for `repr`."""
    if not (_is_asked_by_model() and (stack := model_lines.all_running())):
        return show(value) if spec is None else show(value, spec)
    if message_flow.is_only_shown(stack):
        return repr(value)
    if torch.is_tensor(value):
        if spec is None or value.dim():
            raise model_lines.refusal(
                "a tensor becomes text, and not for a message", "format the number from `.item()`"
            )
        value = value.item()
    number = _kind_of(value)(value)
    return repr(number) if spec is None else format(number, spec)
