"""Operands on which a partial operator cannot fail: index 0, divisor 1, the identity matrix."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_or_false

from transpile.runtime._private import nodes
from transpile.runtime._private.replays import Call
from transpile.runtime._private.terms import Term

Harmless = Callable[[Term], Any]
"""Gives the number or the term to use in place of an operand, or None to leave it."""

_LOOKUPS = {
    *("embedding", "gather", "index", "index_add", "index_copy", "index_fill", "index_put"),
    *("index_select", "nll_loss2d_forward", "nll_loss_forward", "scatter", "scatter_add"),
    *("scatter_reduce", "take"),
}
_DATA, _INDICES = ("self", "source", "src", "values", "weight"), ("index", "indices", "target")
DIVISIONS = {"div", "floor_divide", "fmod", "remainder"}
_PROBABILITIES = {"bernoulli", "binary_cross_entropy", "multinomial"}
_ASSERT_ON_DEVICE = {*_LOOKUPS, *DIVISIONS, *_PROBABILITIES, "masked_scatter"}
_FACTORISATIONS = {
    *("_linalg_check_errors", "_linalg_det", "_linalg_eigh", "_linalg_slogdet", "_linalg_solve_ex"),
    *("_linalg_svd", "cholesky_inverse", "cholesky_solve", "linalg_cholesky_ex", "linalg_inv_ex"),
    *("linalg_pinv", "linalg_qr", "linalg_solve_triangular"),
}


def remedy(name: str, failing: list[Call], given: list[torch.Tensor]) -> Harmless | None:
    """For a node called `name`, of whose operators those in `failing` fail on some values.

    `given` are the node's own operands.
    """
    names = {call.name.removesuffix("_") for call in failing}
    operands = nodes.tensors_in([list(call.arguments.values()) for call in failing])
    if not all(guard_or_false(tensor.numel() > 0) for tensor in operands):
        return None
    if name == "one_hot":
        return lambda operand: 0
    if names <= _LOOKUPS and not any(map(_fills_mask, failing)):
        data = _storages(failing, _DATA) - _storages(failing, _INDICES)
        return lambda operand: 0 if _is_index(operand.example, data) else None
    if names <= DIVISIONS and all(torch.is_tensor(c.arguments["other"]) for c in failing):
        return lambda operand: 1 if nodes.is_integer(operand.example) else None
    if names <= _PROBABILITIES:
        return lambda operand: 0.5
    if names == {"masked_scatter"}:
        return lambda operand: False if operand.example.dtype == torch.bool else None
    # Another shape, as in `tensorinv`, would turn the diagonal into something else.
    is_as_given = any(_is_same_matrix(operands[0], tensor) for tensor in given if operands)
    return _identity if names <= _FACTORISATIONS and is_as_given else None


def _storages(calls: list[Call], names: tuple[str, ...]) -> set[object]:
    return nodes.storages_in([call.arguments.get(name) for call in calls for name in names])


def _is_index(tensor: torch.Tensor, data: set[object]) -> bool:
    return nodes.is_integer(tensor) and nodes.storage(tensor) not in data


def _is_same_matrix(a: torch.Tensor, b: torch.Tensor) -> bool:
    sizes = (sorted(map(nodes.likely_size, tensor.shape[-2:])) for tensor in (a, b))
    return operator.eq(*sizes)  # type: ignore[no-any-return]


def raises_on_values(call: Call) -> bool:
    """Whether a program can expect to catch an error of this call, for some values.

    On an accelerator, a bad index ends the process's use of the device.
    """
    name, operands = call.name.removesuffix("_"), call.operands
    on_cpu = all(tensor.device.type == "cpu" for tensor in operands)
    return is_factorisation(call) or (on_cpu and name in _ASSERT_ON_DEVICE)


def is_factorisation(call: Call) -> bool:
    return call.name.removesuffix("_") in _FACTORISATIONS


def _fills_mask(call: Call) -> bool:
    """A mask picks a number of items that its values may not match."""
    indices = nodes.tensors_in(call.arguments.get("indices"))
    has_mask = any(index.dtype in (torch.bool, torch.uint8) for index in indices)
    is_one_value = "values" in call.arguments and call.arguments["values"].dim() == 0
    return has_mask and not (is_one_value and len(indices) == 1)


def _identity(operand: Term) -> Term:
    """With distinct entries on the diagonal, so that eigenvectors have a derivative."""
    if operand.example.dim() < 2:
        return 1.0
    ones = torch.ones_like(operand)
    return ones.cumsum(-1).triu().tril()
