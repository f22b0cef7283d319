"""Catches `is` and `requires_grad`, which Dynamo answers once although they depend on the arm."""

from __future__ import annotations

import functools

from torch.fx import Node

from transpile.runtime._autograd import arm_gradients
from transpile.runtime._graph import aliasing, node_tags
from transpile.runtime._private import breaks, hooks, nodes, values
from transpile.runtime._private.trace import Trace
from transpile.runtime._private.values import Value
from transpile.runtime._refusal import Refusal

_ABOUT_GRADIENTS = {"grad_fn", "is_leaf", "requires_grad"}


def _sites(trace: Trace) -> dict[Node, breaks.Site]:
    return trace.shared("sites of selects", dict[Node, breaks.Site])


def watch(trace: Trace, selects: list[Node]) -> None:
    _sites(trace).update(dict.fromkeys(selects, breaks.site_of(trace)))
    if any(map(_has_gradients_in_one_arm, selects)) and trace.is_first("questions"):
        hooks.watch_reads(trace, _ABOUT_GRADIENTS, functools.partial(_check_gradients, trace))


def check_identity(trace: Trace, pair: list[Value]) -> None:
    """For the operands of `is`."""
    made = [values.node_of(value) for value in pair if values.is_made_tensor(value)]
    if not (_sites(trace) and made and all(values.is_tensor(v.realize()) for v in pair)):
        return
    first, second = (values.node_of(value.realize()) for value in pair)
    ours, theirs = (nodes.ancestors([n], sources=aliasing.sources_of) for n in (first, second))
    sites = [site for node, site in _sites(trace).items() if node in ours ^ theirs]
    if sites and ours & theirs:
        reason = "later code asks with `is` whether its result is the original"
        breaks.take_back(trace, sites, Refusal(reason))


def _has_gradients_in_one_arm(select: Node) -> bool:
    first, second = map(nodes.needs_gradient, select.args[1:])  # type: ignore[arg-type]
    return first != second


def _check_gradients(trace: Trace, owner: Value) -> None:
    if not values.is_tensor(owner) or not values.example(owner).requires_grad:
        return
    earlier = sorted(arm_gradients.ancestors([values.node_of(owner)]))
    certain: set[Node] = set()
    for node in earlier:
        if node_tags.is_select(node):
            is_certain = certain.issuperset(node.args[1:])
        else:
            sources = list(filter(nodes.needs_gradient, arm_gradients.gradient_sources(node)))
            is_certain = not sources or bool(certain.intersection(sources))
        certain.update([node] * is_certain)
    sites = [_sites(trace)[node] for node in (_sites(trace).keys() & earlier) - certain]
    if sites and earlier[-1] not in certain:
        reason = "later code asks whether a result has gradients, which depends on the arm"
        breaks.take_back(trace, sites, Refusal(reason))
