"""torch's `invoke_subgraph`, whose subgraph Inductor compiles once for all of its calls."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch._functorch import config as functorch_config
from torch.fx import Graph, GraphModule
from torch.fx.node import map_arg

from transpile.runtime._private import autograd, backends, releases
from transpile.runtime._private.trace import Trace

INVOKE = torch.ops.higher_order.invoke_subgraph


def are_sound(trace: Trace) -> bool:
    """Not where something else must see all operators in one graph."""
    needs_one_graph = "freezing", "selective_decompose"
    return (
        releases.SHARES_SUBGRAPHS
        and backends.is_inductor(trace)
        and not any(backends.inductor_option(trace, name) for name in needs_one_graph)
        and functorch_config.activation_memory_budget == 1
        and autograd.active_ddp() is None
    )


def structure_of(module: object) -> object:
    """Equal for subgraphs that differ only in their names."""
    if not isinstance(module, GraphModule):
        return id(module)
    return steps_of(module.graph, module), id(module.meta.get("_checkpoint_context_fn"))


def steps_of(graph: Graph, owner: GraphModule) -> object:
    positions = {node: at for at, node in enumerate(graph.nodes)}
    return tuple(
        (
            structure_of(getattr(owner, str(n.target))) if n.op == "get_attr" else n.target,
            repr(map_arg((n.args, n.kwargs), lambda source: f"%{positions[source]}")),
            repr([n.meta.get("custom"), n.meta.get("recompute")]),
        )
        for n in positions
        if n.op != "placeholder"
    )


def kinds_of(operands: Sequence[Any]) -> str:
    """Equal for operands that one trace of a subgraph holds for."""
    return repr([_kind_of(one) if torch.is_tensor(one) else one for one in operands])


def _kind_of(tensor: torch.Tensor) -> object:
    layout = tensor.shape, tensor.stride(), tensor.storage_offset()
    return layout, tensor.dtype, tensor.device, tensor.requires_grad
