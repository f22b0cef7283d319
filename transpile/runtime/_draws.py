"""Keeps a random draw whose only use was a condition, such as that of layerdrop at a rate of 0.

A compiler drops an unused draw, and every later one would then differ.
"""

from __future__ import annotations

import functools
from typing import Any

from torch.fx import GraphModule, Node

from transpile.runtime import _audit, _writes
from transpile.runtime._private import breaks, hooks, nodes, surroundings, terms
from transpile.runtime._private.operators import EFFECT
from transpile.runtime._private.trace import Trace

_DRAWS = ("bernoulli", "dropout", "multinomial", "normal", "poisson", "rand")


def keep(trace: Trace) -> None:
    if not surroundings.is_exporting(trace) and trace.is_first("draws"):
        breaks.after_other_checks(trace, functools.partial(_give_out_unused, trace))


def _give_out_unused(trace: Trace, module: GraphModule) -> None:
    graph = module.graph
    draws = [node for node in graph.nodes if nodes.is_call(node) and _is_named_as_draw(node)]
    if not draws:
        return
    ends = (n for n in graph.nodes if n.target is EFFECT or _writes.written_by_any([n]))
    output = graph.output_node()
    used = nodes.ancestors([output, *ends])
    unused = [node for node in draws if node not in used and _is_draw(node)]
    if unused:
        results = nodes.results_of(graph)
        with graph.inserting_before(output):
            output.args = ((*results, *(terms.of(node).detach().node for node in unused)),)
        module.recompile()
        hooks.wrap_compiled(trace, functools.partial(_without_extras, len(results)))


def _is_named_as_draw(node: Node) -> bool:
    return any(word in nodes.name_of(node) for word in _DRAWS)


def _is_draw(node: Node) -> bool:
    return terms.is_tensor(terms.of(node)) and any(
        map(_audit.is_random, _audit.calls_of(node) or ())
    )


def _without_extras(count: int, _: GraphModule, compiled: hooks.Compiled) -> hooks.Compiled:
    def run(*inputs: Any) -> Any:
        return compiled(*inputs)[:count]

    return run
