"""Row independence: tests whether an operation mixes masked rows, on a telltale count of them."""

from __future__ import annotations

import math
from typing import Any

import torch

from transpile.runtime._operators import audit
from transpile.runtime._private import nodes
from transpile.runtime._private.replays import Call, Replay
from transpile.runtime._private.terms import Operation, Term
from transpile.runtime._stand_ins import Rows, carried_by, example_of

ROWS = 10007
"""A prime, so that no other size is likely to be it or a multiple of it."""

# If only their first operand has rows, these keep them apart, whatever they do on the way.
_LAYERS = {"embedding", "layer_norm", "linear", "matmul", "one_hot", "rms_norm"}
_CONVOLUTIONS = {"conv1d", "conv2d", "conv3d"}
_RESHAPES = {"_unsafe_view", "view"}
_KEEP_ROWS = audit.names("""
    _to_copy alias clone copy detach elu empty_like expand fill floor_divide full_like gelu hardtanh
    isclose leaky_relu log_sigmoid_forward masked_fill mish ones_like permute softplus t transpose
    unsqueeze zero zeros_like
""")
_DEFAULT_DIMS = {"sort": -1, "topk": -1}


def replay(operation: Operation) -> Replay:
    return operation.replay(_with_probe_rows)


def _with_probe_rows(term: Term) -> Any:
    carried = carried_by(term)

    def resized(value: Any) -> Any:
        if isinstance(value, tuple | list):
            return type(value)([resized(item) for item in value])
        return value.new_empty(carried.sizes(value, ROWS))

    if isinstance(carried, Rows):
        with nodes.faking():
            return resized(carried.carrier.example)
    return example_of(term)


def has_rows(tensor: torch.Tensor) -> bool:
    return any(size and size % ROWS == 0 for size in map(nodes.likely_size, tensor.shape))


def axis_of(tensors: list[torch.Tensor]) -> int | None:
    """The dimension in which all of `tensors` have the rows, if they have them in just one."""
    axes = set()
    for tensor in tensors:
        sizes = list(map(nodes.likely_size, tensor.shape))
        axes.add(sizes.index(ROWS) if sizes.count(ROWS) == 1 else None)
    return axes.pop() if len(axes) == 1 else None


def keeps_rows_apart(operation: Operation, probe: Replay) -> bool:
    calls = probe.calls or []
    if any(map(audit.is_random, calls)):
        return False
    if operation.name in _LAYERS | _CONVOLUTIONS:
        first, *others = (carried_by(term) for term in operation.terms)
        is_first = isinstance(first, Rows) and operation.terms[0] is operation.argument(0, "input")
        is_batch = is_first and first.axis == 0 and first.carrier.example.dim() > 1
        if operation.name in _CONVOLUTIONS:
            return is_batch and not any(others)
        return is_first and not any(others)
    return all(map(_call_keeps_rows_apart, calls, probe.results))


def _call_keeps_rows_apart(call: Call, result: Any) -> bool:
    name = call.name.removesuffix("_")
    operands = [t for t in call.operands if has_rows(t)]
    if not operands or call.namespace == "prim":
        return True
    axes = [axis_of([tensor]) for tensor in (*operands, *nodes.tensors_in(result))]
    if None in axes:
        return False
    axis, first = axes[0] or 0, operands[0]
    if name in _RESHAPES:
        return _count_before(first) == _count_before(result)
    if name in {"index", "index_select"}:
        return _is_lookup_within_rows(call, axis)
    if name == "isin":
        return not has_rows(call.arguments["test_elements"])
    if torch.Tag.pointwise in call.tags or name in _KEEP_ROWS:
        return True
    dims = call.arguments.get("dim", call.arguments.get("dims", _DEFAULT_DIMS.get(name)))
    dims = [dims] if isinstance(dims, int) else dims
    return name == "stack" or all(dim % first.dim() != axis for dim in dims or [axis])


def _count_before(tensor: torch.Tensor) -> int:
    return math.prod(map(nodes.likely_size, tensor.shape[: axis_of([tensor])]))


def _is_lookup_within_rows(call: Call, axis: int) -> bool:
    """Either the indices are rows and the table is not, or it is the other way round."""
    table = call.arguments["self"]
    if not has_rows(table):
        return True
    if call.name == "index_select":
        indices = [None] * (call.arguments["dim"] % table.dim()) + [call.arguments["index"]]
    else:
        indices = call.arguments["indices"]
    skips_rows = axis >= len(indices) or indices[axis] is None
    return skips_rows and not any(map(has_rows, nodes.tensors_in(indices)))
