"""Program slicing: the steps that give a node its value, if the call's inputs determine it.

Only cheap, pure operators are taken. A write in place is made on a copy.
"""

from __future__ import annotations

import contextlib
import functools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.fx.node import map_aggregate

from transpile.runtime._operators import audit, costs
from transpile.runtime._private import guard_inputs, nodes, replays, surroundings
from transpile.runtime._private.trace import Trace
from transpile.runtime._private.values import spelled
from transpile.runtime._prologue import draws
from transpile.runtime._prologue.memory import Memory
from transpile.runtime._prologue.program import Code, Program, Step, needed_for
from transpile.runtime._refusal import Refusal
from transpile.runtime._stand_ins import carried_by

# A prologue runs in eager mode, and each read in it may cost about what its graph break did.
MOST_OPERATORS = 64
MOST_ELEMENTS = 2**19
MOST_REMOTE_ELEMENTS = 2**26
MOST_PARAMETER_ELEMENTS = 64
_DRAW_ALLOWANCE = 32
"""What host code draws from is worth more, such as the lengths from a mask of a whole waveform."""
_MOST_DEPTH = 96
_SMALL = 4096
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
        if (
            share > (_DRAW_ALLOWANCE if draws.SOURCE in step.sources else 1)
            or len(new) > most_operators
        ):
            raise Refusal(_COSTLY)

    def settings(self) -> list[Step]:
        """The small integer buffers that the prologue reads, such as strides."""
        used = ((step, node) for step, node in self.inputs.items() if step in self.program.live)
        return [
            step
            for step, node in used
            if guard_inputs.is_state(node)
            and nodes.is_integer(example := nodes.example(node))
            and _count(example) <= MOST_PARAMETER_ELEMENTS
        ]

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
                if node.op == "placeholder":
                    self._made[node] = self._input(node)
                elif _takes_little(node):
                    self._made[node] = self._narrowed(node.all_input_nodes[0], node, node)
                else:
                    self._made[node] = self._computed(node)
            except _TooDeep:
                raise
            except Refusal as refusal:
                self._made[node] = str(refusal)
        if isinstance(step := self._made[node], str):
            raise Refusal(step)
        return step

    def _input(self, node: Node) -> Step:
        if "grapharg" not in node.meta:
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

    def _computed(
        self, node: Node, given: dict[Node, Step] | None = None, like: Node | None = None
    ) -> Step:
        """With the operands that are `given`. `like` then has the shape of the result."""
        name, replay = nodes.name_of(node), replays.replay_of(node)
        operands = self._operands(node, given or {})
        _check_purity(node, replay)
        if audit.written_by(replay.calls) & audit.storages_of(node.all_input_nodes):
            raise Refusal(f"it depends on `{name}`, which writes to a tensor")
        flops, weights = costs.flops(replay), self.parameters & _sources(operands.values())
        if flops and weights:
            raise Refusal(f"it depends on the weight {spelled(max(weights))}")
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
        elif like:
            elements = (1 + len(operands)) * _count(nodes.example(like))
        else:
            elements = 1 + flops + sum(map(_count, tensors + nodes.tensors_of(operands)))
        given_counts = {str(tensor.numel()) for tensor in nodes.tensors_of(operands)}
        for count in (t.numel() for t in tensors if elements > 1 and not like):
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
        blank = self.program.text(_blank(example.dtype))
        return self.program.add(f"{blank}.expand({self._number(example.shape)})")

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
        memory = Memory(self._trace, node)
        if not (writers := memory.writers_before(reader)):
            return self._as_made(node)
        if surroundings.is_inside_arm(self._trace):  # the other arm's writes are in the graph too
            raise Refusal("it is read in an arm, after a write in place")
        part = memory.smallest_part([node, *(_target_of(memory, one) for one in writers)])
        state = self._as_made(part)
        for writer in writers:
            state = self._written(memory, part, writer, state)
        for view in memory.path_from(part, node):
            state = self._computed(view, dict.fromkeys(memory.aliases_in(view), state))
        return state

    def _written(self, memory: Memory, part: Node, writer: Node, state: Step) -> Step:
        code: str = Code("_new")
        for view in memory.path_from(part, _target_of(memory, writer)):
            given = dict.fromkeys(memory.aliases_in(view), code)
            code = self._call(view, self._operands(view, given), True)
        used = set[Node]()
        torch.fx.map_arg((writer.args[1:], writer.kwargs), used.add)
        operands: dict[Node, Any] = {one: self.step_of(one, writer) for one in sorted(used)}
        args, kwargs = torch.fx.map_arg((writer.args[1:], writer.kwargs), operands.__getitem__)
        write = self.program.call(writer.target, (code, *args), kwargs, True)
        elements = 2 * _count(nodes.example(part))
        return self.program.add(f"_new = {state}.clone()\n{write}", elements=elements)

    def _narrowed(self, node: Node, reader: Node, lookup: Node) -> Step:
        """What `lookup` takes of `node`, broadcast. A large mask is seldom needed whole."""
        example, (whole, index) = nodes.example(node), lookup.args
        if not (torch.is_tensor(example) and example.dim()):
            return self.step_of(node, reader)
        is_large = _count(example) > _SMALL and not Memory(self._trace, node).writers_before(reader)
        if is_large and nodes.name_of(node) == "expand":
            return self._narrowed(node.all_input_nodes[0], node, lookup)
        if is_large and _is_pointwise(node):
            parts = {one: self._narrowed(one, node, lookup) for one in node.all_input_nodes}
            return self._computed(node, parts, like=lookup)
        step, shape = self.step_of(node, reader), self._number(nodes.example(whole).shape)  # type: ignore[arg-type]
        is_remote = step.is_remote and shape.is_early
        code = f"{step}.expand({shape})[{self.program.text(index)}]"
        return self.program.add(code, is_remote, is_remote=is_remote, elements=1)


def _target_of(memory: Memory, writer: Node) -> Node:
    _check_purity(writer, replay := replays.replay_of(writer))
    target = writer.args[0] if writer.args else None
    is_alias = isinstance(target, Node) and target in memory.aliases and "out" not in writer.kwargs
    if not is_alias or audit.written_by(replay.calls) != {memory.storage}:
        raise Refusal(f"`{nodes.name_of(writer)}` writes to it, and cannot be repeated")
    return target  # type: ignore[return-value]


def _takes_little(node: Node) -> bool:
    """Whether it is a small slice, by constants, of a large tensor."""
    if node.target is not operator.getitem or len(node.all_input_nodes) != 1:
        return False
    whole, part = nodes.example(node.all_input_nodes[0]), nodes.example(node)
    is_view = torch.is_tensor(whole) and nodes.storage(whole) == nodes.storage(part)
    return is_view and part.dim() > 0 and _count(whole) > max(_SMALL, 8 * _count(part))


def _is_pointwise(node: Node) -> bool:
    calls = audit.calls_of(node) if nodes.is_call(node) else None
    return bool(calls) and all(
        torch.Tag.pointwise in call.tags or call.name in ("_to_copy", "scalar_tensor")
        for call in calls or ()
        if call.namespace != "prim"
    )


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


@functools.cache
def _blank(dtype: torch.dtype) -> torch.Tensor:
    with nodes.with_real_tensors(), torch.inference_mode(False):
        return torch.zeros((), dtype=dtype, device="cpu")
