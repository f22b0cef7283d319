"""`backend="transpile_fx"`: the passes, then the graph as plain Python. It needs no compiler."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.fx import GraphModule

from transpile.graph._private import bindings, compilers
from transpile.graph.backends import frozen
from transpile.graph.backends.options import split
from transpile.graph.editing.editor import Editor
from transpile.graph.pipeline import Job


def backend(
    module: GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> compilers.Compiled:
    job, rest = split(options)
    if mode or rest:
        given = f"mode {mode!r}" if mode else f"option `{next(iter(rest))}`"
        raise ValueError(f"the backend transpile_fx has no {given}; its one option is `pipeline`")
    return compile_with(job, module, inputs, job.run)


def compile_with(
    job: Job, module: GraphModule, inputs: Sequence[Any], run: Callable[..., object]
) -> compilers.Compiled:
    """`run` is `job.run`, or something that calls it."""

    def optimise(graph: GraphModule) -> None:
        run(graph, job.goal, compilers.sources_of(graph.graph, inputs) if job.verifies else {})

    def runner(graph: GraphModule, is_inference: bool) -> compilers.Boxed:
        if not (is_inference and job.goal.freeze):
            return _runnable(graph)
        sources = compilers.sources_of(graph.graph, inputs)
        weights = {name: tensor for name, tensor in sources.items() if compilers.is_weight(tensor)}
        return frozen.runner(Editor(graph, job.goal), weights, _runnable)

    try:
        return compilers.with_autograd(module, inputs, job.table.materialize(), optimise, runner)
    finally:
        inputs = ()  # The backward pass is compiled later, which keeps `runner` alive.


def _runnable(module: GraphModule) -> compilers.Boxed:
    # AOTAutograd goes on reading its own.
    module = GraphModule(module, copy.deepcopy(module.graph))
    for node in module.graph.nodes:
        bindings.call_directly(node)
    return compilers.boxed(module)
