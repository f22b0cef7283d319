"""What export knows about the fake values on which it runs a model's Python."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    FakeTensor,
)
from torch._subclasses.fake_tensor import is_fake as is_fake
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.fx.experimental.symbolic_shapes import (
    GuardOnDataDependentSymNode,
    free_unbacked_symbols,
    statically_known_false,
    statically_known_true,
)
from torch.utils._pytree import tree_leaves

NEEDS_DATA = (DataDependentOutputException, GuardOnDataDependentSymNode)
"""What export raises where Python asks for a value that only data can give."""
PYTHON_TYPES: dict[type, type] = {torch.SymBool: bool, torch.SymFloat: float, torch.SymInt: int}
SYMBOLS = (torch.SymBool, torch.SymFloat, torch.SymInt)


def names_symbol(error: BaseException) -> bool:
    """Whether Python has rejected one where it needs a number."""
    return isinstance(error, TypeError) and any(kind.__name__ in str(error) for kind in SYMBOLS)


def lacks_memory(error: BaseException) -> bool:
    """Whether it comes from a read of a fake tensor's memory, as by NumPy."""
    signs = "not supported for tensor subclasses", "data is not allocated", "access data pointer"
    return type(error) is RuntimeError and any(sign in str(error) for sign in signs)


def attributes_of(tensor: torch.Tensor) -> dict[str, Any]:
    """What a model may have set on `tensor`, without what torch keeps there."""
    own = FakeTensor.__annotations__ if is_fake(tensor) else ()
    found = {k: v for k, v in vars(tensor).items() if not k.startswith("_") and k not in own}
    with torch._C.DisableTorchFunction():
        return found | ({"requires_grad": tensor.requires_grad} if tensor.is_leaf else {})


def gradient_of(tensor: torch.Tensor) -> dict[str, Any]:
    """As an attribute, which only a leaf has. No mode sees the read."""
    with torch._C.DisableTorchFunction():
        return {"grad": tensor.grad} if tensor.is_leaf else {}


def is_unknown_tensor(value: object) -> bool:
    """One element, which is no constant that export has kept track of."""
    if not isinstance(value, torch.Tensor) or not statically_known_true(value.numel() == 1):
        return False
    return not is_fake(value) or getattr(value, "constant", None) is None


def is_unknown_number(value: Any) -> bool:
    """Whether `value` is a number whose truth depends on data."""
    if not isinstance(value, SYMBOLS) or not free_unbacked_symbols(value):
        return False
    with disable_proxy_modes_tracing():
        truth: Any = value if isinstance(value, torch.SymBool) else value != 0
        return not (statically_known_true(truth) or statically_known_false(truth))


def unknowns_in(values: object) -> set[object]:
    """The symbols that only data can settle, in the numbers among `values`."""
    numbers = [leaf for leaf in tree_leaves(values) if isinstance(leaf, SYMBOLS)]
    return set(free_unbacked_symbols(numbers))


class Claims(NamedTuple):
    """What export has taken for granted about sizes so far."""

    least: dict[object, Any]
    """For each dynamic size."""
    guards: int


def claims_about_sizes(tensor: torch.Tensor) -> Claims:
    known = getattr(getattr(tensor, "fake_mode", None), "shape_env", None)
    if known is None:
        return Claims({}, 0)
    ranges = known.var_to_range.items()
    least = {size: bounds.lower for size, bounds in ranges if not bounds.is_singleton()}
    return Claims(least, len(known.guards))
