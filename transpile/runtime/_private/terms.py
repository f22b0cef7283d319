"""FX proxies that add nodes by ordinary tensor arithmetic, as in `torch.where(b > a, b, a)`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Graph, Node, Proxy
from torch.fx.node import map_aggregate
from torch.fx.proxy import GraphAppendingTracer

from transpile.runtime._private import nodes, releases, replays

Term = Any
"""A node that acts as its value. `.node` is the node, and `.example` its fake value."""


class _Term(Proxy):
    @property
    def example(self) -> Any:
        return nodes.example(self.node)


class _Tracer(GraphAppendingTracer):
    def create_node(self, *args: Any, **kwargs: Any) -> Node:
        node = super().create_node(*args, **kwargs)
        nodes.evaluate(node)
        return node

    def proxy(self, node: Node) -> Proxy:
        return _Term(node, self)


def of(node: Node) -> Term:
    # Terms combine only if they have the same tracer.
    state = vars(node.graph)
    if "_transpile" not in state:
        state["_transpile"] = _Tracer(node.graph)
    return _Term(node, state["_transpile"])


def make(graph: Graph, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Term:
    """For a call such as `torch.ones(())`, which may have no term among its arguments."""
    return Operation(function, args, kwargs).add_to(graph)


def is_term(value: object) -> bool:
    return isinstance(value, _Term)


def is_tensor(value: object) -> bool:
    return isinstance(value, _Term) and torch.is_tensor(value.example)


@dataclass(frozen=True)
class Operation:
    """A call that is not in the graph yet. A string as its target names a method."""

    target: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @classmethod
    def call(cls, target: Any, /, *args: Any, **kwargs: Any) -> Operation:
        return cls(target, args, kwargs)

    @property
    def name(self) -> str:
        return releases.name_of(self.target).partition(".")[0]

    @property
    def kind(self) -> str:
        return "call_method" if isinstance(self.target, str) else "call_function"

    @property
    def terms(self) -> list[Term]:
        found: list[Term] = []
        self.with_terms(found.append)
        return found

    def with_terms(self, change: Callable[[Term], Any]) -> Operation:
        args, kwargs = map_aggregate(
            (self.args, self.kwargs), lambda value: change(value) if is_term(value) else value
        )
        return replace(self, args=args, kwargs=dict(kwargs))

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    def replay(self, value_of: Callable[[Term], Any] = lambda term: term.example) -> replays.Replay:
        """Tries the call on fake values, and leaves no mark on the trace."""
        faked = self.with_terms(value_of)
        return replays.replay(faked.target, faked.args, faked.kwargs)

    def add(self) -> Term:
        return self.add_to(self.terms[0].node.graph)

    def add_to(self, graph: Graph) -> Term:
        plain = self.with_terms(lambda term: term.node)
        node = graph.create_node(self.kind, self.target, plain.args, plain.kwargs)
        nodes.evaluate(node)
        return of(node)
