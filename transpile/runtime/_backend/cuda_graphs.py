"""Copies the results that must outlive a CUDA graph's next replay, which overwrites its outputs."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

from transpile.runtime._devices import syncs
from transpile.runtime._graph import aliasing, deferred_stores, node_tags, original_graphs
from transpile.runtime._graph.extra_outputs import Outputs
from transpile.runtime._operators import audit
from transpile.runtime._private import backends, nodes, surroundings
from transpile.runtime._private.trace import Trace


def lasting_memory(trace: Trace, outputs: Outputs) -> set[object]:
    """That of what an arm stores, and of the results that torch would have made in eager mode."""
    if not backends.uses_cuda_graphs(trace):
        return set()

    def way_to(*ends: Any) -> set[Any]:
        return nodes.ancestors(ends, sources=aliasing.sources_of)

    stored = surroundings.stored_tensors(trace)
    ends = [node for node in stored if any(map(node_tags.is_select, way_to(node)))]
    ends += deferred_stores.stored_tensors(trace)
    results = filter(None, outputs.nodes[: outputs.count])
    ends += [node for node in way_to(*results) if _is_made_eagerly(trace, node)]
    on_device = filter(syncs.is_on_accelerator, way_to(*ends))
    return audit.storages_of(on_device) - audit.storages_of(outputs.inputs)


def _is_made_eagerly(trace: Trace, node: Any) -> bool:
    return (
        nodes.is_call(node)
        and not aliasing.sources_of(node)
        and original_graphs.of(trace).is_eager(node)
    )


def positions_of(outputs: Outputs, memory: Collection[object]) -> list[int]:
    return [
        position
        for position, node in enumerate(outputs.nodes)
        if node and not audit.storages_of([node]).isdisjoint(memory)
    ]


def copy(results: list[Any], positions: Sequence[int], is_isolated: bool) -> None:
    for position in positions:
        if is_isolated and results[position].requires_grad:
            # The tensor is our own, and it must stay the one that later results lead to.
            results[position].data = results[position].detach().clone()
        else:
            results[position] = results[position].clone()
