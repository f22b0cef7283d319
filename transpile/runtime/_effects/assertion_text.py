"""The text of an exported assertion, which is fixed before any tensor has a value."""

from __future__ import annotations

import operator
import types
from collections.abc import Callable
from typing import Any

import torch

from transpile.runtime._effects import free_variables
from transpile.runtime._effects.free_variables import ITSELF, Uses
from transpile.runtime._effects.message_values import Inputs, is_trusted
from transpile.runtime._private import exports, recording

# Inductor pastes the text into a C++ string literal as it is.
_QUOTABLE = {**dict.fromkeys(range(32), " "), ord('"'): "'", ord("\\"): "/"}


class _Unknown:
    """Stands for a value that depends on data, and for whatever is computed from it."""

    def _itself(self, *args: object, **kwargs: object) -> _Unknown:
        return self

    __call__ = __getattr__ = __getitem__ = __round__ = _itself

    def __iter__(self) -> Any:
        return iter([self])

    def __format__(self, _: str) -> str:
        return repr(self)

    def __repr__(self) -> str:
        return "<value>"

    @classmethod
    def __torch_function__(cls, *args: object, **kwargs: object) -> _Unknown:
        return cls()


for _name in vars(operator).keys() & (vars(int).keys() | {"__matmul__"}):
    if _name not in ("__doc__", "__index__"):
        setattr(_Unknown, _name, _Unknown._itself)
        setattr(_Unknown, _name.replace("__", "__r", 1), _Unknown._itself)

_UNKNOWN: Any = _Unknown()
NO_INPUTS = Inputs(_UNKNOWN, _UNKNOWN, _UNKNOWN)


def _conversion(convert: Callable[..., object]) -> Callable[..., object]:
    return lambda value, *more: value if value is _UNKNOWN else convert(value, *more)


def of(make: Callable[[], object], code: types.CodeType | None, line: int, function: str) -> str:
    """`make` gives the exception or the message. If it fails, the literals of `code` stand in."""
    try:
        with recording.unrecorded():
            made = make()
            text = "" if made is None or isinstance(made, type) else str(made)
    except Exception:
        literals = [c for c in (code.co_consts if code else ()) if isinstance(c, str) and " " in c]
        text = f" {_UNKNOWN} ".join(literal.strip() for literal in literals)
    return quotable(text or f"the check on line {line} failed in {function}")


def quotable(text: str) -> str:
    return text.translate(_QUOTABLE)


def of_function(thunk: Callable[[], object] | None, line: int, function: str) -> str:
    return of(lambda: thunk and _run(thunk), getattr(thunk, "__code__", None), line, function)


def without_data(thunk: Callable[[], object]) -> object:
    """`thunk()`, with a mark in place of what depends on data."""
    try:
        with recording.unrecorded():
            return _run(thunk)
    except Exception:
        return _UNKNOWN


def _run(thunk: Any) -> object:
    code, reads = thunk.__code__, free_variables.reads_of(thunk.__code__)
    cells = zip(code.co_freevars, thunk.__closure__ or (), strict=True)
    closure = [types.CellType(_hidden(cell.cell_contents, reads.pop(n, {}))) for n, cell in cells]
    scope = {"float": _conversion(float), "int": _conversion(int)} | thunk.__globals__
    scope |= {name: _hidden(scope[name], uses) for name, uses in reads.items() if name in scope}
    return types.FunctionType(code, scope, closure=tuple(closure))()


def _hidden(value: Any, uses: Uses) -> object:
    """As much of `value` as `uses` needs, without its tensors."""
    if isinstance(value, (torch.Tensor, *exports.SYMBOLS)):
        return _UNKNOWN
    if type(value) in (list, tuple, torch.Size):
        return (list if type(value) is list else tuple)(_hidden(item, {}) for item in value)
    if type(value) is dict:
        return {key: _hidden(item, {}) for key, item in value.items()}
    is_read_off = uses and ITSELF not in uses and "__class__" not in uses
    if is_read_off and hasattr(value, "__dict__") and not is_trusted(value):
        return types.SimpleNamespace(**{n: _hidden(getattr(value, n), uses[n]) for n in uses})
    return value
