"""The time that the passes take on one kind of graph at several lengths."""

from __future__ import annotations

import functools
import time
from collections.abc import Iterable

import torch
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx

from benchmarks import timing
from transpile.graph import Pipeline

_NODES_IN_A_BLOCK = 20


def _blocks(count: int, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """Each block has work for every default pass."""
    for _ in range(count):
        x.cos()
        y = (x * 1).view(x.shape) + torch.arange(64.0).neg()
        y = (y.tanh() + y.tanh()) / 4
        x = torch.where(y.sum() > 0, y.relu() @ weight, (y**2) @ weight).sin().exp()
    return x


def microseconds_per_node(lengths: Iterable[int], rounds: int) -> dict[int, list[float]]:
    graphs = {}
    for length in lengths:
        blocks = functools.partial(_blocks, length // _NODES_IN_A_BLOCK)
        graph: GraphModule = make_fx(blocks, tracing_mode="fake")(*torch.ones(2, 64, 64))
        graphs[sum(node.op == "call_function" for node in graph.graph.nodes)] = graph
    times: dict[int, list[float]] = {nodes: [] for nodes in graphs}
    for nodes in timing.interleaved(graphs, rounds):
        pipeline, began = Pipeline(), time.process_time()
        pipeline.run(graphs[nodes])
        times[nodes].append((time.process_time() - began) / nodes * 1e6)
        idle = [one.name for one in pipeline.reports[-1].passes if not one.rewrites]
        if idle:
            raise RuntimeError(f"the graph gives no work to {', '.join(idle)}")
    return dict(sorted(times.items()))
