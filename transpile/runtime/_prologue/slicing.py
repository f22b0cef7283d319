"""Program slicing: the steps that give a node its value, if the call's inputs determine it.

Only cheap, pure operators are taken. A write in place is made on a copy.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.fx.node import map_aggregate

from transpile.runtime._operators import audit, costs, mutations
from transpile.runtime._private import guard_inputs, nodes, replays, surroundings
from transpile.runtime._private.trace import Trace
from transpile.runtime._private.values import spelled
from transpile.runtime._prologue.program import Code, Program, Step, needed_for
from transpile.runtime._refusal import Refusal
from transpile.runtime._stand_ins import carried_by

# A prologue runs in eager mode, and each read in it may cost about what its graph break did.
MOST_OPERATORS = 64
MOST_ELEMENTS = 2**19
MOST_REMOTE_ELEMENTS = 2**26
MOST_PARAMETER_ELEMENTS = 64
_MOST_DEPTH = 96
_SYMBOLIC = torch.SymInt, torch.SymFloat, torch.SymBool
_COSTLY = "working it out ahead would cost more than the break"


class _TooDeep(Refusal):
    """Says nothing about the nodes on the way."""


def of(trace: Trace) -> Slicer:
    return trace.shared("slicer", lambda: Slicer(trace))


def constant_value(trace: Trace, node: Node) -> Any:
    """The value that `node` has at this point of the trace, if it is the same on every call."""
    slicer = of(trace)
    with contextlib.suppress(Refusal):
        if not (step := slicer.step_of(node)).sources:
            slicer.check_cost(step, math.inf)
            return slicer.program.evaluate(step)
    return None


class Slicer:
    def __init__(self, trace: Trace) -> None:
        self._trace, self._depth = trace, 0
        self.program = Program(guard_inputs.scope_of(trace), guard_inputs.locals_of(trace))
        self._made: dict[Node, Step | str] = {}
        """Each node's value as it was made, or why that cannot be had."""
        self.by_source: dict[str, Step] = {}
        """The inputs of the graph that are results of the prologue."""
        self.inputs: dict[Step, Node] = {}
        self.parameters: set[str] = set()

    def check_cost(self, step: Step, most_operators: float = MOST_OPERATORS) -> None:
        new = [one for one in needed_for([step]) - self.program.live if one.elements]
        limits = MOST_ELEMENTS, MOST_REMOTE_ELEMENTS
        share = sum(one.elements / limits[one.is_remote] for one in new)
        if share > 1 or len(new) > most_operators:
            raise Refusal(_COSTLY)

    def step_of(self, node: Node, reader: Node | None = None) -> Step:
        """The value of `node` when `reader` runs, or else now."""
        example = nodes.example(node)
        if carried_by(node):
            raise Refusal("it depends on a number or on masked rows that stay in the graph")
        if isinstance(example, (*_SYMBOLIC, int, torch.Size)):
            return self._number(example)
        if self._depth > _MOST_DEPTH:
            raise _TooDeep(_COSTLY)
        self._depth += 1
        try:
            return self._current(node, reader) if torch.is_tensor(example) else self._as_made(node)
        finally:
            self._depth -= 1

    def _number(self, number: Any) -> Step:
        """By its formula, since it may be a size of any tensor."""
        if isinstance(number, torch.Size):
            items = list(map(self._number, number))
            return self.program.add(self.program.text(tuple(items)), _are_early(items))
        if not isinstance(number, _SYMBOLIC):
            return self.program.add(repr(number), True)
        if has_free_unbacked_symbols(number):
            raise Refusal("it depends on a size that is not known while tracing")
        used: list[Step] = []

        def spell(source: str) -> str:
            used.append(self.by_source.get(source) or self.program.load(source))
            return used[-1].name

        return self.program.add(guard_inputs.formula_of(number, spell), _are_early(used))

    def _as_made(self, node: Node) -> Step:
        if node not in self._made:
            try:
                is_input = node.op == "placeholder"
                self._made[node] = self._input(node) if is_input else self._computed(node)
            except _TooDeep:
                raise
            except Refusal as refusal:
                self._made[node] = str(refusal)
        if isinstance(step := self._made[node], str):
            raise Refusal(step)
        return step

    def _input(self, node: Node) -> Step:
        if node.graph is not self._trace.output.graph or "grapharg" not in node.meta:
            if outer := guard_inputs.outer_node(self._trace, node):
                return self.step_of(outer)
            raise Refusal("it depends on an operand of a higher-order operator")
        source, example = guard_inputs.source_of(node), nodes.example(node)
        if source in self.by_source:
            return self.by_source[source]
        if not nodes.is_plain_input(node):
            raise Refusal(f"{spelled(source)} is not a plain, dense tensor")
        if isinstance(example, torch.nn.Parameter):
            if _count(example) > MOST_PARAMETER_ELEMENTS:
                raise Refusal(f"it depends on the weight {spelled(source)}")
            self.parameters.add(source)
        step = self.program.load(source, is_remote=not example.is_cpu)
        self.inputs[step] = node
        if example.requires_grad:
            return self.program.add(f"{step}.detach()", True, is_remote=step.is_remote)
        return step

    def _computed(self, node: Node, given: dict[Node, Step] | None = None) -> Step:
        name, replay = nodes.name_of(node), replays.replay_of(node)
        operands = self._operands(node, given or {})
        _check_purity(node, replay)
        if audit.written_by(replay.calls) & audit.storages_of(node.all_input_nodes):
            raise Refusal(f"it depends on `{name}`, which writes to a tensor")
        if flops := costs.flops(replay):
            for source in self.parameters & _sources(operands.values()):
                raise Refusal(f"it depends on the weight {spelled(source)}")
        tensors, calls = nodes.tensors_in(nodes.example(node)), replay.calls or []
        is_remote = (
            _are_remote(operands)
            and torch.is_tensor(nodes.example(node))
            and not nodes.example(node).is_cpu
            and not audit.failing_calls(name, calls)
        )
        code = self._call(node, operands, not is_remote)
        if not is_remote and all(call.is_view for call in calls) and not _is_fetching(operands):
            elements = 1 if calls else 0
        else:
            elements = 1 + flops + sum(map(_count, tensors + nodes.tensors_of(operands)))
        given_counts = {str(tensor.numel()) for tensor in nodes.tensors_of(operands)}
        for count in (t.numel() for t in tensors if elements > 1):
            # The original may not get this far with such a size.
            if str(count) not in given_counts and not (size := self._number(count)).is_early:
                code = f"{self.program.text(_check_size)}({size}) or {code}"
        dtypes = [tensor.dtype for tensor in tensors]
        return self.program.add(
            code, is_remote, is_remote=is_remote, elements=elements, dtypes=dtypes
        )

    def _operands(self, node: Node, given: dict[Node, Any]) -> dict[Node, Any]:
        read = audit.differentiable_inputs(node, nodes.name_of(node))
        operands = {}
        for one in node.all_input_nodes:
            if one in given:
                operands[one] = given[one]
            elif one in read or not torch.is_tensor(nodes.example(one)):
                operands[one] = self.step_of(one, node)
            else:
                operands[one] = self._alike(nodes.example(one))
        return operands

    def _alike(self, example: torch.Tensor) -> Step:
        """For an operand that gives only its shape, dtype and device."""
        with nodes.with_real_tensors():
            blank = self._trace.shared(f"a {example.dtype}", lambda: _blank(example.dtype))
        return self.program.add(f"{self.program.text(blank)}.expand({self._number(example.shape)})")

    def _call(self, node: Node, operands: dict[Node, Any], on_host: bool) -> str:
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), operands.__getitem__)
        return self.program.call(node.target, args, kwargs, on_host)

    def call(self, target: Any, args: Sequence[Any], kwargs: dict[str, Any], cost: int) -> Step:
        """A call on the host that is not in the graph. Its arguments may hold nodes."""

        def operand(value: Any) -> Any:
            return self.step_of(value) if isinstance(value, Node) else value

        args, kwargs = map_aggregate((tuple(args), kwargs), operand)
        return self.program.add(self.program.call(target, args, kwargs, True), elements=1 + cost)

    def _current(self, node: Node, reader: Node | None) -> Step:
        memory = _Memory(self._trace, node)
        writers = [one for one in memory.writers() if reader is None or one < reader]
        if not writers:
            return self._as_made(node)
        root = memory.only_root()
        if surroundings.is_inside_arm(self._trace):  # the other arm's writes are in the graph too
            raise Refusal("it is read in an arm, after a write in place")
        state = self._as_made(root)
        for writer in writers:
            state = self._written(memory, writer, state)
        for view in memory.path_to(node):
            state = self._computed(view, {memory.parent(view): state})  # type: ignore[dict-item]
        return state

    def _written(self, memory: _Memory, writer: Node, state: Step) -> Step:
        replay = replays.replay_of(writer)
        _check_purity(writer, replay)
        target = writer.args[0] if writer.args else None
        if target not in memory.aliases or audit.written_by(replay.calls) != {memory.storage}:
            raise Refusal(f"`{nodes.name_of(writer)}` writes to it, and cannot be repeated")
        assert isinstance(target, Node)
        code: str = Code("_new")
        for view in memory.path_to(target):
            code = self._call(view, self._operands(view, {memory.parent(view): code}), True)  # type: ignore[dict-item]
        operands = self._operands(writer, {})
        args, kwargs = torch.fx.map_arg((writer.args[1:], writer.kwargs), operands.__getitem__)
        write = self.program.call(writer.target, (code, *args), kwargs, True)
        elements = 2 * _count(nodes.example(memory.only_root()))
        return self.program.add(f"_new = {state}.clone()\n{write}", elements=elements)


class _Memory:
    """The nodes of one graph that share a tensor's storage."""

    def __init__(self, trace: Trace, node: Node) -> None:
        self._trace, self.storage = trace, nodes.storage(nodes.example(node))
        self._is_written = bool(nodes.version(nodes.example(node)))
        while parent := self.parent(node):
            node = parent
        others = node.graph.find_nodes(op="placeholder") if node.op == "placeholder" else [node]
        self._roots = list(filter(self._holds, others))
        self.aliases = nodes.ancestors(self._roots, sources=lambda n: filter(self._holds, n.users))

    def _holds(self, node: Node) -> bool:
        return self.storage in nodes.storages_in(nodes.example(node))

    def parent(self, node: Node) -> Node | None:
        return next(filter(self._holds, node.all_input_nodes), None)

    def writers(self) -> list[Node]:
        users = {user for alias in self.aliases for user in alias.users if nodes.is_call(user)}
        return sorted(filter(self._writes, users))

    def _writes(self, user: Node) -> bool:
        bodies = (surroundings.nodes_of_subgraph(self._trace, one) for one in user.all_input_nodes)
        if self.storage in mutations.written_by_any([user, *(n for body in bodies for n in body)]):
            return True
        return self._is_written and audit.calls_of(user) is None

    def only_root(self) -> Node:
        root, example = self._roots[0], nodes.example(self._roots[0])
        is_outer = root.op == "placeholder" and "grapharg" not in root.meta
        if (
            self._roots[1:]
            or is_outer
            or not (torch.is_tensor(example) and nodes.is_dense(example))
        ):
            raise Refusal("it is written in place through memory that the prologue cannot copy")
        return root

    def path_to(self, node: Node) -> list[Node]:
        """The views that lead from the root to `node`."""
        path = []
        while parent := self.parent(node):
            if nodes.example(node) is not nodes.example(parent):
                path.append(node)
            node = parent
        return path[::-1]


def _check_purity(node: Node, replay: replays.Replay) -> None:
    name = nodes.name_of(node)
    if replay.calls is None or not nodes.is_call(node):
        raise Refusal(f"it depends on `{name}`, whose operators cannot be seen")
    if any(map(audit.is_random, replay.calls)) or "dropout" in name:
        raise Refusal("it depends on random numbers")
    if "empty" in name or name in ("as_strided", "Tensor"):
        raise Refusal(f"it depends on `{name}`, which may read any memory")
    if has_free_unbacked_symbols(nodes.tensors_of([node])):
        raise Refusal("it depends on a size that is not known while tracing")
    if nodes.is_in_function_transform(node):
        raise Refusal("it is computed under `vmap` or the like")
    for call in replay.calls:
        if call.namespace not in ("aten", "prim", "prims"):
            raise Refusal(f"it depends on the custom operator `{name}`")
        if call.written and torch.Tag.inplace_view in call.tags and name.endswith("_"):
            raise Refusal(f"`{name}` changes its shape in place")


def _check_size(elements: int) -> None:
    if elements > MOST_ELEMENTS:
        raise OverflowError


def _are_early(steps: Iterable[Step]) -> bool:
    return all(step.is_early for step in steps)


def _are_remote(operands: dict[Node, Step]) -> bool:
    """Whether a call on them needs nothing from the host."""
    tensors = [step for node, step in operands.items() if nodes.tensors_of([node])]
    return bool(tensors) and all(t.is_remote for t in tensors) and _are_early(operands.values())


def _is_fetching(operands: dict[Node, Step]) -> bool:
    return any(step.is_remote for step in operands.values())


def _sources(steps: Iterable[Step]) -> frozenset[str]:
    return frozenset().union(*(step.sources for step in steps))


def _count(tensor: torch.Tensor) -> int:
    return math.prod(map(nodes.likely_size, tensor.shape))


def _blank(dtype: torch.dtype) -> torch.Tensor:
    return torch.zeros((), dtype=dtype, device="cpu")
