"""Runs a slice of the graph that export is recording, to find a value in the example call."""

from __future__ import annotations

import inspect
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from transpile.graph._private import trees
from transpile.live._dynamo import export_symbols
from transpile.live._dynamo.unbacked import Symbol
from transpile.runtime._export.gradient_reach import draws, name_of, subgraphs_of
from transpile.runtime._private import nodes, recorded_nodes, recording
from transpile.runtime._private.recorded_nodes import held_by, memory_of

_SMALL_PARAMETER = 64
_MASKED_OUT = -1e4
_SELECTIONS = "index", "masked_select", "narrow", "repeat_interleave", "select", "slice"


class Sources(NamedTuple):
    """What a value depends on."""

    inputs: list[str]
    """Those whose values or dynamic sizes it reads, in words."""
    held: list[str]
    """The parameters and buffers."""
    data: str
    """What makes it differ from one ordinary call to the next. Empty for masks, lengths and ids."""
    is_learnt: bool
    is_random: bool


class Step(NamedTuple):
    node: Node
    operands: list[Node]
    """Those whose values matter."""
    templates: list[Node]
    """Those that only lend it a shape or a dtype."""


Slice = list[Step]


class Example:
    """The real arguments, parameters and buffers, and the placeholders that stand for them."""

    def __init__(self, model: torch.nn.Module, args: Any, kwargs: Any) -> None:
        self._call, self._held = (args, kwargs or {}), _held_by(model)

    def begin(self, model: torch.nn.Module, args: Any, kwargs: Any) -> None:
        """A trace calls the model with these fake tensors."""
        self._inputs = _inputs_of(model, *self._call)  # only now has torch checked them
        self.graph = recording.owned_graph()
        self._names: dict[Node, str] = {}
        self._size_of: dict[Symbol, str] = {}
        self._known: dict[Symbol, Any] = {}
        self._written: dict[Node, set[object]] = {}
        inputs = _inputs_of(model, args, kwargs)
        for name, fake in (inputs | _held_by(model)).items():
            if torch.is_tensor(fake):
                self._names.update(dict.fromkeys(recording.nodes_of([fake]) or (), name))
        for name, fake in inputs.items():
            hints = export_symbols.hints_in(fake)
            self._size_of = dict.fromkeys(hints, name) | self._size_of
            self._known |= hints

    def slice_of(self, ends: Iterable[Node] = (), symbols: Iterable[Symbol] = ()) -> Slice:
        """What gives these their present values, with any writes in place."""
        wanted, lacking, found = set(ends), set(symbols), []
        memory = memory_of(*wanted)
        for node in reversed(self.graph.nodes):
            is_read = node in wanted or bool(memory & self.written_by(node))
            if is_read or not lacking.isdisjoint(export_symbols.bound_by(node)):
                found.append(step := _step_for(node, is_read))
                wanted.update(step.operands)
                memory |= memory_of(*step.operands)
                lacking |= export_symbols.traced_symbols_in(list(map(held_by, step.templates)))
        return found[::-1]

    def written_by(self, node: Node) -> set[object]:
        if node not in self._written:
            self._written[node] = memory_of(*recorded_nodes.written_by(node))
        return self._written[node]

    def sources_of(self, steps: Slice) -> Sources:
        names = [self._names[step.node] for step in steps if step.node in self._names]
        inputs, held = ([n for n in names if n in group] for group in (self._inputs, self._held))
        templates = [held_by(one) for step in steps for one in step.templates]
        numbers = [held_by(step.node) for step in steps if not nodes.tensors_in(held_by(step.node))]
        sizes = export_symbols.traced_symbols_in([templates, numbers]) & self._size_of.keys()
        with recording.unrecorded():
            data = [
                f"the values of `{name}`" for name in inputs if _is_data(name, self._inputs[name])
            ]
        if inputs and any(_is_weight(self._held[name]) for name in held):
            data.insert(0, "activations")
        words = [f"`{name}`" for name in inputs]
        words += sorted({f"a size of `{self._size_of[symbol]}`" for symbol in sizes})
        is_learnt = any(self._held[name].requires_grad for name in held)
        is_random = any(draws(step.node) for step in steps)
        return Sources(words, held, next(iter(data), ""), is_learnt, is_random)

    def held_among(self, memory: Collection[object]) -> set[str]:
        """The parameters and buffers in `memory`."""
        own = (item for item in self._names.items() if item[1] in self._held)
        return {name for node, name in own if not memory_of(node).isdisjoint(memory)}

    def run(self, steps: Slice, end: Node | None = None) -> tuple[Any, dict[Symbol, Any]]:
        """The value of `end`, and those of the symbols."""
        values: dict[Node, Any] = {}
        written = set[object]().union(*(self.written_by(step.node) for step in steps))
        last_user = {one: step.node for step in steps for one in step.operands}
        with recording.unrecorded():
            for node, operands, _ in steps:
                values[node] = self._compute(node, values, bool(memory_of(node) & written))
                self._known |= export_symbols.values_bound_by(node, values[node])
                for operand in operands:
                    if last_user[operand] is node and operand is not end:
                        values.pop(operand, None)
        return end and values[end], self._known

    def _compute(self, node: Node, values: dict[Node, Any], is_written: bool) -> Any:
        if nodes.is_call(node):
            args, kwargs = torch.fx.map_arg(
                (node.args, node.kwargs),
                lambda one: values[one] if one in values else self._blank(held_by(one)),
            )
            return nodes.invoke(node.target, args, kwargs)
        if node.op == "get_attr":
            value = recorded_nodes.fetched_by(node)
        elif node in self._names:
            value = (self._inputs | self._held)[self._names[node]]
        else:  # a dynamic int
            return self._size(held_by(node))
        # Batch norm writes to buffers without saying so.
        if isinstance(value, torch.nn.Parameter) and not is_written:
            return value.detach()
        return value.detach().clone() if isinstance(value, torch.Tensor) else value

    def _blank(self, fake: torch.Tensor) -> torch.Tensor:
        return torch.zeros(list(map(self._size, fake.shape)), dtype=fake.dtype, device=fake.device)

    def _size(self, size: Any) -> int:
        return int(export_symbols.evaluate(export_symbols.as_traced(size), self._known))


def _step_for(node: Node, is_read: bool) -> Step:
    """Unless it is read, only the size of its result is needed."""
    name, at = name_of(node), None
    if name.endswith("_like") or name.startswith(("new_", "sym_size", "sym_numel")):
        at = 0
    elif name.endswith("_as"):
        at = 1
    elif not is_read and name in _SELECTIONS and len(node.args) > 1:
        at = 0
    elif not is_read and node.target is nodes.COND:
        inner = (one for branch in subgraphs_of(node) for one in nodes.of_all_graphs(branch))
        at = None if any(map(export_symbols.bound_by, inner)) else 3
    if at is None or at >= len(node.args):
        return Step(node, node.all_input_nodes, [])
    lent = [one for one in nodes.leaves(node.args[at]) if isinstance(one, Node)]
    templates = [one for one in lent if torch.is_tensor(held_by(one))]
    others = nodes.leaves([node.args[:at], node.args[at + 1 :], dict(node.kwargs)])
    others += [one for one in lent if one not in templates]
    return Step(node, [one for one in others if isinstance(one, Node)], templates)


def _inputs_of(model: torch.nn.Module, args: Any, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Each leaf of the arguments, by the name that `forward` gives it."""
    parameters = inspect.signature(model.forward).parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    names += [f"args[{index}]" for index in range(len(args) - len(names))]
    return {
        name + path: leaf
        for name, value in (*zip(names, args, strict=False), *kwargs.items())
        for path, leaf in zip(trees.paths(value), trees.leaves(value), strict=True)
    }


def _held_by(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    every: dict[str, Any] = {"prefix": "self", "remove_duplicate": False}
    return dict(model.named_parameters(**every)) | dict(model.named_buffers(**every))


def _is_weight(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, torch.nn.Parameter) and tensor.numel() > _SMALL_PARAMETER


def _is_data(name: str, tensor: torch.Tensor) -> bool:
    """A float tensor is, unless it is a mask: of zeros and ones, or one that is added to scores."""
    if not tensor.is_floating_point():
        return tensor.is_complex()
    is_zero = tensor == 0
    is_mixed = "mask" in name or (is_zero.any() and not is_zero.all())  # `ones` is a common example
    return not (is_mixed and (is_zero | (tensor == 1) | (tensor <= _MASKED_OUT)).all())
