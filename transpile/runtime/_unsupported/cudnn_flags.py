"""`with torch.backends.cudnn.flags(...)`, around operators on which those flags have no effect."""

from __future__ import annotations

import torch
from torch.fx import Node

from transpile.runtime._operators import audit
from transpile.runtime._private import breaks, hooks, host_variables, nodes, surroundings, values
from transpile.runtime._private.trace import Trace
from transpile.runtime._private.values import Value
from transpile.runtime._refusal import Refusal
from transpile.runtime._unsupported import substitution

_INDIFFERENT = audit.names("_log_softmax _to_copy clone ctc_loss full masked_fill mean sum")
"""Besides views and pointwise operators. This `ctc_loss` is ours, which never runs cuDNN."""


def begin(trace: Trace) -> None:
    hooks.replace_calls(trace, _call)


def _call(
    trace: Trace, function: Value, args: list[Value], kwargs: dict[str, Value]
) -> Value | None:
    if not values.builtin_among(function, (torch.backends.cudnn.flags,)):
        return None
    given = (values.as_immutable(one.realize()) for one in (*args, *kwargs.values()))
    if values.ABSENT in given or surroundings.is_exporting(trace):
        return None
    return substitution.attempt(trace, _block)


def _block(site: Trace) -> Value:
    site.loses_frame, sites = True, [breaks.site_of(site)]
    graph, earlier, is_open = site.graph, set(site.graph.nodes), True

    def close() -> None:
        nonlocal is_open
        is_open = False
        for node in filter(_may_depend, (n for n in graph.nodes if n not in earlier)):
            refuse(f"cuDNN's flags may decide how `{nodes.name_of(node)}` runs")

    def check_closed() -> None:
        if is_open:
            refuse("the graph ends while cuDNN's flags are set")

    def refuse(reason: str) -> None:
        breaks.take_back(site, sites, Refusal(reason))

    hooks.before_graph_ends(site, check_closed)
    return host_variables.idle_context(close)


def _may_depend(node: Node) -> bool:
    tensors = nodes.tensors_of([node, *node.all_input_nodes]) if nodes.is_call(node) else []
    if all(tensor.is_cpu for tensor in tensors):
        return False
    return (calls := audit.calls_of(node)) is None or not all(
        call.is_view
        or call.namespace == "prim"
        or call.name in _INDIFFERENT
        or torch.Tag.pointwise in call.tags
        for call in calls
    )
