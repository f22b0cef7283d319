"""Has a symbolic number give the model's code the text and the type that a Python number would.

torch gives the symbol's name and `SymInt`. So `table.get(f"expert{n}")` would silently miss, and
`isinstance(n, int)` would take the wrong branch.
"""

from __future__ import annotations

import contextlib
import dis
import itertools
import sys
import traceback
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from transpile.live._dynamo import export_patches
from transpile.live.export import message_flow, model_lines
from transpile.live.files import is_standard
from transpile.runtime._private import exports


@contextlib.contextmanager
def applied() -> Iterator[None]:
    with (
        export_patches.around_text(_text_of),
        export_patches.around_class(_class_of),
        export_patches.substituting({torch.Tensor.item: _item}),
    ):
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
    return exports.PYTHON_TYPES.get(kind := type(value), kind)


class _OfType(type):
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return _kind_of(*args) if len(args) == 1 else type(*args, **kwargs)

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, type)

    def __subclasscheck__(cls, kind: type) -> bool:
        return issubclass(kind, type)


class _Type(type, metaclass=_OfType):
    pass


def _item(read: Callable[[torch.Tensor], Any], tensor: torch.Tensor) -> Any:
    """Nothing can make `flag is True` hold for a symbol, so that takes the value."""
    number = read(tensor)
    if type(number) is torch.SymBool:
        stack = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
        reader = next(filter(model_lines.is_of_model, stack), None)
        if reader and _is_compared_by_identity(reader.f_code, reader.f_lasti):
            return bool(number)
    return number


def _is_compared_by_identity(code: types.CodeType, call: int) -> bool:
    """The result of a call, or the variable that it goes to."""
    steps = list(dis.get_instructions(code))
    made, following = next((a, b) for a, b in itertools.pairwise(steps) if b.offset > call)
    variable = following.argval if following.opname.startswith("STORE") else None
    return any(
        test.opname == "IS_OP"
        and type(constant.argval) is bool
        and (operand is made or (variable and operand.argval == variable))
        for operand, constant, test in zip(steps, steps[1:], steps[2:], strict=False)
    )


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
