"""Replaces the operators around repairs and checks that cannot be saved or deployed."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from transpile.live._dynamo import export_symbols
from transpile.live.export.graph_editing import Inserter, is_in_transform
from transpile.runtime._private import nodes
from transpile.runtime._private.recorded_nodes import arguments_of, held_by

_aten = torch.ops.aten
_RENAMED: dict[Any, Any] = {
    _aten._is_all_true.default: _aten.all.default,
    _aten._is_any_true.default: _aten.any.default,
}


def replace_missing(program: ExportedProgram) -> None:
    for module in nodes.graph_modules(program.graph_module):
        for node in list(module.graph.nodes):
            if node.target in _RENAMED:
                node.target = _RENAMED[node.target]
            elif node.target is _aten.slice.Tensor and node.args[2:3] == (None,):
                node.update_arg(2, 0)  # beside an end from data, AOTInductor writes `None` in C++
            elif node.target in _REPLACEMENTS and not is_in_transform(node):
                _REPLACEMENTS[node.target](Inserter(program.graph_module, node), node)
        module.recompile()


def _select_by_logic(add: Inserter, select: Node) -> None:
    """onnxruntime has no `Where` for booleans."""
    if held_by(select).dtype != torch.bool:
        return
    condition, first, second = select.args
    fails = add(_aten.logical_not.default, condition)
    select.target, select.args = _aten.logical_or.default, (
        add(_aten.logical_and.default, condition, first),
        add(_aten.logical_and.default, fails, second),
    )


def _add_in_turn(add: Inserter, total: Node) -> None:
    """torch cannot save its own sum of sizes."""
    *terms, last = nodes.leaves(total.args)
    partial: Any = 0
    for term in terms:
        partial = add(operator.add, partial, term)
    total.target, total.args = operator.add, (partial, last)


def _select_by_index(add: Inserter, select: Node) -> None:
    both = add(_aten.broadcast_tensors.default, list(select.args))
    tensor, mask = (add(_aten.reshape.default, add.item_of(both, at), [-1]) for at in (0, 1))
    select.target, select.args = _aten.index.Tensor, (tensor, [mask])


def _store_with_mask_first(add: Inserter, store: Node) -> None:
    """ONNX takes `x[mask] = y`, but not `x[:, mask] = y`."""
    given = arguments_of(store)
    tensor, values, (*skipped, mask) = given["self"], given["values"], given["indices"]
    if not skipped or any(skipped) or mask is None or held_by(mask).dtype != torch.bool:
        return
    start, count = len(skipped), held_by(mask).dim()
    missing = held_by(tensor).dim() - count + 1 - held_by(values).dim()
    if missing < 0:
        return
    if all(type(size) is int and size == 1 for size in held_by(values).shape):
        if not given["accumulate"]:  # Inductor of older releases would fill a moved tensor wrongly.
            for _ in range(held_by(tensor).dim() - start - count):
                mask = add(_aten.unsqueeze.default, mask, -1)
            fill = tensor, mask, add(_aten.view.default, values, [])
            store.target, store.args, store.kwargs = _aten.masked_fill_.Tensor, fill, {}
        return
    for _ in range(missing):
        values = add(_aten.unsqueeze.default, values, 0)
    values = add(_aten.movedim.int, values, start, 0)
    front, own = list(range(count)), list(range(start, start + count))
    moved = add(_aten.movedim.intlist, tensor, own, front)
    stored = add(_aten.index_put.default, moved, [mask], values, given["accumulate"])
    back = add(_aten.movedim.intlist, stored, front, own)
    store.target, store.args, store.kwargs = _aten.copy_.default, (tensor, back), {}


def _divide_tensors(add: Inserter, division: Node) -> None:
    """`torch.div` also takes two ints, such as sizes."""
    kinds = [type(one) for one in torch.fx.map_arg(division.args, held_by)]
    if set(kinds) <= {int, torch.SymInt}:
        division.args = tuple(add.tensor_of(one, torch.int64) for one in division.args)


def _clamp_by_tensors(add: Inserter, clamp: Node) -> None:
    """torch's exporter fails on a constant bound beside one that was read from a tensor."""
    given, dtype = arguments_of(clamp), held_by(clamp).dtype
    bounds = [given[name] for name in ("min", "max")]
    is_read = any(isinstance(one, Node) for one in bounds)
    if is_read and dtype.is_floating_point and held_by(given["self"]).dtype == dtype:
        tensors = [None if one is None else add.tensor_of(one, dtype, clamp) for one in bounds]
        clamp.target, clamp.args, clamp.kwargs = _aten.clamp.Tensor, (given["self"], *tensors), {}


def _compute_on_tensor(add: Inserter, call: Node) -> None:
    """As `math.sqrt` of a number that was read from a tensor."""
    operand = add.tensor_of(call.args[0], torch.float64)
    result = add(export_symbols.MATH_FUNCTIONS[call.target], operand)
    is_number = add(_aten.eq.Tensor, result, result)
    is_defined = add(_aten.logical_or.default, is_number, add(_aten.ne.Tensor, operand, operand))
    add(_aten._assert_async.msg, is_defined, "math domain error")
    _read_from(add, call, result)


def _read_from(add: Inserter, call: Node, tensor: Node) -> None:
    """`call` becomes a read, and keeps the name by which the signature may know it."""
    number = add(_aten.item.default, tensor)
    export_symbols.bind_new(number)
    call.target, call.args, call.meta = number.target, number.args, number.meta
    call.graph.erase_node(number)


_REPLACEMENTS: dict[Any, Callable[[Inserter, Node], None]] = {
    _aten.clamp.default: _clamp_by_tensors,
    _aten.div.Tensor_mode: _divide_tensors,
    _aten.index_put_.default: _store_with_mask_first,
    _aten.masked_select.default: _select_by_index,
    _aten.where.self: _select_by_logic,
    torch.sym_sum: _add_in_turn,
    **dict.fromkeys(export_symbols.MATH_FUNCTIONS, _compute_on_tensor),
}
