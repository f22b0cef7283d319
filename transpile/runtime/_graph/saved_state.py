"""Snapshot and rollback of the inputs and random generators that a graph changes."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from transpile.runtime._graph import random_ops
from transpile.runtime._operators import audit
from transpile.runtime._private import generators, nodes, surroundings
from transpile.runtime._private.operators import NAMESPACE
from transpile.runtime._private.trace import Trace

_MOST_SAVED_ELEMENTS = 1 << 20
_KNOWN_SWITCHES = (nodes.SET_GRAD_ENABLED, *nodes.AUTOCAST_SWITCHES, nodes.LOG_API_USAGE)


class Saved(NamedTuple):
    tensors: dict[int, torch.Tensor]
    """By the index of the input."""
    random: list[tuple[torch.Generator, torch.Tensor]]
    restore_versions: Callable[[], None]

    def restore(self, inputs: Sequence[Any]) -> None:
        self.set_generators()
        for index, contents in self.tensors.items():
            inputs[index].data.copy_(contents)
        self.restore_versions()

    def generator_states(self) -> list[torch.Tensor]:
        """As they are now."""
        return [generator.get_state() for generator, _ in self.random]

    @contextlib.contextmanager
    def same_draws(self) -> Iterator[None]:
        """Inside, the generators are as they were saved."""
        later = self._replace(random=[(one, one.get_state()) for one, _ in self.random])
        self.set_generators()
        try:
            yield
        finally:
            later.set_generators()

    def set_generators(self) -> None:
        for generator, state in self.random:
            generator.set_state(state)


@dataclass(frozen=True)
class State:
    """What a graph changes as it runs: some of its inputs, and the random generators."""

    written: dict[int, int]
    """The number of elements, by the index of the input."""
    devices: set[torch.device]
    """Those on which it draws."""
    lasting_effect: str | None

    @classmethod
    def of(cls, trace: Trace, module: GraphModule, written: Sequence[Node]) -> State:
        inputs = list(module.graph.find_nodes(op="placeholder"))
        sizes = {inputs.index(n): nodes.likely_size(nodes.example(n).numel()) for n in written}
        devices = {tensor.device for tensor in nodes.tensors_of(random_ops.of(module))}
        return cls(sizes, devices, _lasting_effect(trace, module))

    def without(self, indices: Collection[int]) -> State:
        return replace(self, written={at: n for at, n in self.written.items() if at not in indices})

    @property
    def obstacle(self) -> str | None:
        """Why the graph's work cannot be done again."""
        if sum(self.written.values()) > _MOST_SAVED_ELEMENTS:
            return "it writes to more memory than is worth saving on every call"
        return self.lasting_effect

    def save(self, inputs: Sequence[Any]) -> Saved:
        tensors = {index: inputs[index].detach().clone() for index in self.written}
        random = [(one, one.get_state()) for one in map(generators.default_of, self.devices)]
        return Saved(tensors, random, nodes.keeping_versions(inputs[index] for index in tensors))


def _lasting_effect(trace: Trace, module: GraphModule) -> str | None:
    if surroundings.draws_in_python(trace):
        return "it calls Python's `random`"
    for node in filter(nodes.is_call, nodes.of_all_graphs(module)):
        if nodes.has_foreign_effect(node, NAMESPACE):
            return f"`{nodes.name_of(node)}` has an effect that cannot be rolled back"
        if nodes.assigns_data(node):
            return "it assigns to `.data`"
        if node.target is torch.autograd.grad:  # A second run detaches inputs and results.
            return "it calls `autograd.grad`"
        if _is_unknown_switch(node):
            return f"`{nodes.name_of(node)}` changes a mode"
    return None


def _is_unknown_switch(node: Node) -> bool:
    """A call on no tensor and no size, that gives neither, is there for its effect."""
    values = [nodes.example(one) for one in (node, *node.all_input_nodes)]
    return (
        node.target not in _KNOWN_SWITCHES
        and not (nodes.is_operator(node) or nodes.switches_vmap(node))
        and getattr(node.target, "__module__", None) != "_operator"  # as `3 >= 3` in torch 2.11
        and not nodes.tensors_in(values)
        and not any(isinstance(v, torch.SymInt | torch.SymFloat | torch.SymBool) for v in values)
        and audit.calls_of(node) is None
    )
