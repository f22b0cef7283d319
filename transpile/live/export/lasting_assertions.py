"""Makes a program's assertions hold in ONNX, which has no operator for one and drops them.

A result is multiplied by a 1 that is looked up in a table. The index is out of bounds if an
assertion has failed, so the `Gather` raises. In torch, the assertion itself has raised by then.
So are the operands of what could hang or end the process on a value that an assertion rejects.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.fx import GraphModule, Node

from transpile.live.export.graph_editing import Inserter, is_in_transform
from transpile.runtime._export.gradient_reach import name_of
from transpile.runtime._graph import node_tags
from transpile.runtime._private import nodes
from transpile.runtime._private.recorded_nodes import held_by, memory_of

_aten = torch.ops.aten
_ON_TENSORS = _aten._assert_async.default, _aten._assert_async.msg
_ITEMS = _aten.item.default, _aten._local_scalar_dense.default
_DIVISIONS = "div", "floor_divide", "fmod", "remainder"
_DTYPES = {torch.SymBool: torch.bool, torch.SymInt: torch.int64, torch.SymFloat: torch.float64}
_DTYPES |= {bool: torch.bool, int: torch.int64, float: torch.float64}
_MULTIPLIED = torch.bool, torch.float16, torch.float32, torch.float64, torch.int32, torch.int64
"""What both torch and onnxruntime can multiply."""
_AS_TENSORS: dict[Any, Any] = {
    **{
        getattr(operator, name): getattr(_aten, name).Tensor
        for name in ("add", "eq", "ge", "gt", "le", "lt", "mul", "ne", "sub")
    },
    operator.and_: _aten.bitwise_and.Tensor,
    operator.or_: _aten.bitwise_or.Tensor,
    torch.sym_not: _aten.logical_not.default,
}


def tie_to_results(program: ExportedProgram) -> None:
    root, specs = program.graph_module, program.graph_signature.output_specs
    for module in nodes.graph_modules(root):
        checks, output = _Checks(root), module.graph.output_node()
        for node in [one for one in module.graph.nodes if not is_in_transform(one)]:
            if _is_assertion(node):
                checks.add(node)
            elif checks.has_own and (operand := _hazard_of(node)):
                node.replace_input_with(operand, checks.tied(operand, Inserter(root, node)))
        results = nodes.leaves(output.args)
        places = [
            at
            for at in range(len(results))
            if module is not root or specs[at].kind is OutputKind.USER_OUTPUT
        ]
        if checks.holds and (at := _carrier_among(module, results, places)) is not None:
            results[at] = checks.tied(results[at], Inserter(root, output, _outermost(module)))
            output.args = (results[0] if isinstance(output.args[0], Node) else tuple(results),)
            if module is root:
                specs[at].arg.name = results[at].name
        module.recompile()


class _Checks:
    """The assertions of one graph so far."""

    def __init__(self, root: GraphModule) -> None:
        self._root = root
        self.holds: dict[torch.device, Node] = {}
        self.has_own = False
        """Whether any is the model's or ours, and not torch's about a size."""
        self._ones: dict[tuple[Node, torch.dtype], Node] = {}

    def add(self, assertion: Node) -> None:
        add = Inserter(self._root, assertion)
        truth = _truth_of(add, assertion)
        earlier = self.holds.get(device := held_by(truth).device)
        self.holds[device] = add(_aten.logical_and.default, earlier, truth) if earlier else truth
        self.has_own |= assertion.target in _ON_TENSORS

    def tied(self, tensor: Node, add: Inserter) -> Node:
        like = held_by(tensor)
        if like.is_complex():
            parts = add(_aten.view_as_real.default, add(_aten.resolve_conj.default, tensor))
            return add(_aten.view_as_complex.default, self.tied(parts, add))
        if like.dtype not in _MULTIPLIED:
            wide = _cast(add, tensor, torch.float32 if like.is_floating_point() else torch.int64)
            return _cast(add, self.tied(wide, add), like.dtype)
        for device, holds in self.holds.items():
            if (key := (holds, like.dtype)) not in self._ones:
                fails = _cast(add, add(_aten.logical_not.default, holds), torch.int64)
                table = add(_aten.full.default, [1], 1, dtype=like.dtype, device=device)
                one = add(_aten.index_select.default, table, 0, add(_aten.view.default, fails, [1]))
                self._ones[key] = add(
                    _aten.view.default, node_tags.mark_as_repeating_assertion(one), []
                )
            one = self._ones[key]
            if device.type != "cpu" and device != like.device:
                one = add(_aten._to_copy.default, one, device=like.device)
            tensor = add(_aten.mul.Tensor, tensor, one)
        return tensor


def _hazard_of(node: Node) -> Node | None:
    """A number that may become a size, an integer divisor, or the state of a loop."""
    operand: Any = None
    if node.target in _ITEMS:
        operand = node.args[0]
    elif node.target is torch.ops.higher_order.while_loop:
        operand = nodes.leaves(node.args[2])[0]
    elif name_of(node) in _DIVISIONS and node.args[1] is not node.args[0]:
        is_integer = torch.is_tensor(held_by(node)) and nodes.is_integer(held_by(node))
        operand = node.args[1] if is_integer else None
    return operand if isinstance(operand, Node) and torch.is_tensor(held_by(operand)) else None


def _is_assertion(node: Node) -> bool:
    if node.target is not _aten._assert_scalar.default:
        return node.target in _ON_TENSORS
    test = node.args[0]
    if not isinstance(test, Node):
        return False
    is_size = getattr(test.args[0], "target", None) is _aten.sym_size.int if test.args else False
    return not (is_size and test.target is operator.ge and test.args[1] == 0)


def _carrier_among(module: GraphModule, results: list[Any], places: list[int]) -> int | None:
    """The first dense tensor, and if possible one whose copy cannot be told from it."""
    values = {at: held_by(results[at]) for at in places if isinstance(results[at], Node)}
    dense = [at for at, v in values.items() if torch.is_tensor(v) and nodes.is_plain_example(v)]

    def is_alias(at: int) -> bool:
        others = [results[other] for other in values if other != at]
        others += module.graph.find_nodes(op="placeholder")
        return bool(memory_of(results[at]) & memory_of(*others))

    return min(
        dense, key=lambda at: (is_alias(at), values[at].dtype not in _MULTIPLIED), default=None
    )


def _outermost(module: GraphModule) -> Node | None:
    """A node with the shortest stack of modules."""
    calls = (node for node in module.graph.nodes if node.meta.get("nn_module_stack"))
    return min(calls, key=lambda node: len(node.meta["nn_module_stack"]), default=None)


def _truth_of(add: Inserter, assertion: Node) -> Node:
    condition: Any = assertion.args[0]
    if assertion.target in _ON_TENSORS:
        return _cast(add, _scalar(add, condition), torch.bool)
    return _as_tensor(add, condition)


def _as_tensor(add: Inserter, number: Any, is_equated: bool = False) -> Node:
    """It comes from the tensors that the number was read from, where it can.

    torch takes an asserted equality for a fact. So it folds that test when it traces the program
    again, and ONNX believes the shapes that follow from it.
    """
    dtype = _DTYPES[type(held_by(number) if isinstance(number, Node) else number)]
    target = getattr(number, "target", None)
    if target in _ITEMS:
        return _cast(add, _scalar(add, number.args[0]), dtype)
    if target is torch.sym_ite and number.args[1:] == (1, 0):
        return _cast(add, _as_tensor(add, number.args[0]), dtype)
    if target in _AS_TENSORS:
        is_equated |= target is operator.eq
        return add(_AS_TENSORS[target], *(_as_tensor(add, one, is_equated) for one in number.args))
    if target is _aten.sym_size.int and is_equated and number.args[0].op != "placeholder":
        return _counted(add, *number.args)
    if type(number) is int:  # A bound on a product of dynamic sizes may not fit.
        limits = torch.iinfo(dtype)
        number = max(limits.min, min(number, limits.max))
    return add.tensor_of(number, dtype)


def _counted(add: Inserter, tensor: Node, dim: int) -> Node:
    """A size, by way of the elements."""
    is_number = add(_aten.eq.Tensor, tensor, tensor)
    ones = add(_aten.logical_or.default, is_number, add(_aten.logical_not.default, is_number))
    counts = add(_aten.reshape.default, add(_aten.sum.dim_IntList, ones, [dim]), [-1])
    return add(_aten.amax.default, add(_aten.constant_pad_nd.default, counts, [0, 1]), [0])


def _scalar(add: Inserter, tensor: Node) -> Node:
    return add(_aten.view.default, tensor, []) if held_by(tensor).dim() else tensor


def _cast(add: Inserter, tensor: Node, dtype: torch.dtype) -> Node:
    is_right = held_by(tensor).dtype == dtype
    return tensor if is_right else add(_aten._to_copy.default, tensor, dtype=dtype)
