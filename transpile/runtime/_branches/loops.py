"""Loops that a tensor ends: unrolled, or as `torch.while_loop`."""

from __future__ import annotations

import collections

import torch

from transpile.runtime._branches import alias_checks
from transpile.runtime._effects import exporting
from transpile.runtime._graph import node_tags, truth_values
from transpile.runtime._operators import mutations
from transpile.runtime._private import breaks, nodes, surroundings, values
from transpile.runtime._private.trace import Trace
from transpile.runtime._private.values import Value
from transpile.runtime._refusal import Refusal
from transpile.runtime._symbolic import dispatch

MOST_ITERATIONS = 64
"""How many iterations of one loop a graph may hold after the point where it might have ended."""
SHARED_ITERATOR = "the loop would take further items from an iterator that outlives it"
TOO_LONG = f"the loop may go on for more than {MOST_ITERATIONS} iterations"


def surely(trace: Trace) -> Value | None:
    stopped = trace.argument("stopped")
    if not truth_values.depends_on_tensor(stopped):
        return None
    breaks.recall(trace)
    known = truth_values.known_truth(trace, truth_values.truth_of(trace, stopped))
    if known is not None:
        return values.constant(known)
    if not surroundings.loop_iterators_are_private(trace):
        raise Refusal(SHARED_ITERATOR)
    iterations = trace.shared("iterations", collections.Counter[object])
    iterations[surroundings.loop_of(trace)] += 1
    if iterations[surroundings.loop_of(trace)] > MOST_ITERATIONS:
        raise Refusal(TOO_LONG)
    return values.constant(False)


def repeat(trace: Trace) -> Value | None:
    """`torch.while_loop` has wrong gradients after zero iterations, so only exports take any."""
    state = trace.items(trace.argument("state"))
    if not state or not all(map(values.is_plain_tensor, state)):
        return None
    dispatch.check_surroundings(trace)
    before = next(iter(reversed(trace.graph.nodes)))
    result = trace.call(*map(trace.argument, ("selecting_loop", "test", "body", "state")))
    added = nodes.after(before)
    inside = [node for loop in added for node in surroundings.nodes_of_subgraph(trace, loop)]
    tensors = nodes.tensors_of(inside)
    is_tracked = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    if is_tracked and not surroundings.is_exporting(trace):
        raise Refusal("the loop needs gradients, and has no limit on its iterations")
    if any(mutations.inputs_written(graph) for graph in {node.graph for node in inside}):
        raise Refusal("the loop writes in place, and has no limit on its iterations")
    selects = list(map(values.node_of, trace.items(result)))
    if surroundings.is_exporting(trace):
        exporting.gate_loop(trace, selects)
    else:
        for select in selects:
            node_tags.mark_as_select(select)
    alias_checks.watch_loop(trace, state, trace.items(result))
    return result
