"""Traces a function with its backward into one functional ATen graph, and runs parts of that."""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._higher_order_ops.utils import materialize_as_graph
from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
from torch.fx import GraphModule, Interpreter, Node
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from transpile.runtime._private import nodes, subgraph_calls

Symbols = Mapping[Any, Any]
"""The value that stands for each sympy symbol in the graph that is being traced."""


def of(module: GraphModule, operands: Sequence[Any]) -> JointGraph:
    """Within one trace, layers that differ only in their weights get the same one."""
    devices = sorted({"cpu", *(one.device.type for one in nodes.tensors_in(operands))})
    modes = [torch.is_autocast_enabled(one) and torch.get_autocast_dtype(one) for one in devices]
    kinds = subgraph_calls.kinds_of(operands), torch.is_grad_enabled()
    key = subgraph_calls.structure_of(module), *kinds, *modes
    known: dict[object, JointGraph] = vars(get_proxy_mode().tracer).setdefault(__name__, {})  # type: ignore[union-attr]
    if key not in known:
        known[key] = JointGraph(Interpreter(module).run, operands)
    return known[key]


class JointGraph:
    """Made while AOTAutograd traces, so it has that trace's decompositions and autocast."""

    def __init__(self, function: Callable[..., Any], operands: Sequence[Any]) -> None:
        self.tracked_inputs = [at for at, one in enumerate(operands) if _is_tracked(one)]
        self.tracked_results: list[int] = []
        self.branches: dict[bool, list[GraphModule]] = {}
        """The subgraphs of `cond` that were traced from it, by whether they are for backward."""
        joint = dispatch_functionalize(
            lambda *own: self._joint(function, own), FunctionalTensorMode()
        )
        self._module = materialize_as_graph(joint, tuple(operands))
        output = self._module.graph.output_node()
        self.inputs = list(self._module.graph.find_nodes(op="placeholder"))
        parts: Any = output.args[0]
        self.results: list[Node] = list(parts[0])
        empty, gradients = parts[1:]
        self.tangents = list(map(self._as_input, range(len(empty)), empty))
        pairs = zip(self.tracked_inputs, gradients, strict=False)
        self.gradients = {at: self._current(one, empty) for at, one in pairs if one is not None}
        """By the position of the input."""
        output.args = ([*self.results, *self.gradients.values()],)
        self._module.graph.eliminate_dead_code()
        later = set(self.tangents)
        for node in self._module.graph.nodes:
            if later.intersection(node.all_input_nodes):
                later.add(node)
        self._forward = [n for n in self._module.graph.nodes if nodes.is_call(n) and n not in later]
        self.effects = [node for node in self._forward if node.is_impure()]
        """Forward's checks and draws, which it must run whether or not anything uses them."""
        self.saved = self._choose_saved() if self.gradients else []
        """What backward takes from forward, inputs included. None is a view."""

    def _joint(self, function: Callable[..., Any], operands: Sequence[Any]) -> Any:
        for at in self.tracked_inputs:
            operands[at].requires_grad_()
        results = function(*operands)
        self.tracked_results = [at for at, one in enumerate(results) if one.requires_grad]
        ends = [results[at] for at in self.tracked_results]
        tangents = [torch.empty(one.shape, dtype=one.dtype, device=one.device) for one in ends]
        starts = [operands[at] for at in self.tracked_inputs]
        with torch._C._DisableAutocast():
            found = torch.autograd.grad(ends, starts, tangents, allow_unused=True) if ends else ()
        return tuple(results), tuple(tangents), tuple(found)

    def _as_input(self, position: int, empty: Node) -> Node:
        graph = empty.graph
        with graph.inserting_after(list(graph.find_nodes(op="placeholder"))[-1]):
            tangent = graph.placeholder(f"tangents_{position}")
        tangent.meta["val"] = value_of(empty)
        empty.replace_all_uses_with(tangent)
        return tangent

    def _current(self, node: Node, empty: list[Node]) -> Node:
        return self.tangents[empty.index(node)] if node in empty else node

    def _choose_saved(self) -> list[Node]:
        for at, node in enumerate(self.inputs):
            node.name = node.target = f"primals_{at}"
        for node in self._forward:
            if _maker_of(node) in self.effects:  # Even under `checkpoint`, nothing draws twice.
                node.meta.pop("recompute", None)
        spare, count = GraphModule(self._module, copy.deepcopy(self._module.graph)), len(
            self.results
        )
        with _disable_current_modes():
            _, backward = min_cut_rematerialization_partition(spare, None, num_fwd_outputs=count)
        # Its CSE may have merged nodes, so its choice only says what need not be saved.
        redone = {node.name for node in backward.graph.nodes if node.op != "placeholder"}
        kept = [
            node
            for node in self._forward
            if _maker_of(node) in self.effects or not (node.name in redone or is_view(node))
        ]
        tensors = [node for node in (*self.inputs, *kept) if torch.is_tensor(value_of(node))]
        needed = _needed_for(self.gradients.values(), set(tensors).__contains__)
        return [node for node in tensors if node in needed]

    def run(self, given: dict[Node, Any], wanted: Sequence[Node], symbols: Symbols) -> list[Any]:
        interpreter = Interpreter(self._module)
        interpreter.env = values = dict(given)
        for node in sorted(_needed_for(wanted, given.__contains__).difference(given)):
            value = value_of(node)
            is_size = isinstance(value, int | torch.SymInt)
            values[node] = evaluated(value, symbols) if is_size else interpreter.run_node(node)
        return [values[node] for node in wanted]


def value_of(node: Node) -> Any:
    return node.meta.get("val")


def evaluated(size: int | torch.SymInt, symbols: Symbols) -> Any:
    """From the symbols, since the tensor that had this size may not have been saved."""
    if isinstance(size, int) or size.node.expr.is_number:
        return size if isinstance(size, int) else int(size.node.expr)
    return sympy_interp(PythonReferenceAnalysis, dict(symbols), size.node.expr)


def _maker_of(node: Node) -> Node:
    return node.all_input_nodes[0] if node.target is operator.getitem else node


def is_view(node: Node) -> bool:
    target = _maker_of(node).target
    return target is torch.ops.aten._unsafe_view.default or getattr(target, "is_view", False)


def _needed_for(wanted: Iterable[Node], is_given: Callable[[Node], bool]) -> set[Node]:
    def sources(node: Node) -> list[Node]:
        is_known = is_given(node) or isinstance(value_of(node), int | torch.SymInt)
        return [] if is_known else node.all_input_nodes

    return nodes.ancestors(wanted, sources=sources)


def _is_tracked(operand: object) -> bool:
    return torch.is_grad_enabled() and isinstance(operand, Tensor) and operand.requires_grad
