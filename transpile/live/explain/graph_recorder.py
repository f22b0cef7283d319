"""A backend that records each graph and its runs, and delegates the compiling."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import torch

from transpile.live._dynamo import measuring
from transpile.live.explain.places import Project
from transpile.live.explain.results import Operation, RecordedGraph
from transpile.runtime._private.frames import never_compiled_alone


class GraphRecorder:
    def __init__(self, backend: measuring.Backend, project: Project) -> None:
        self._backend, self._project = backend, project
        self.ran: list[RecordedGraph] = []

    def __call__(self, graph: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        end = measuring.ended_at(graph)
        place = self._project.place(end.filename, end.lineno or 1) if end else None
        fragment = RecordedGraph(_operations(graph), place)
        compiled = self._backend(graph, inputs)

        @never_compiled_alone
        def counted(*args: Any) -> Any:
            self.ran.append(fragment)
            return compiled(*args)

        return counted


def _operations(graph: torch.fx.GraphModule) -> tuple[Operation, ...]:
    calls = (node for node in graph.graph.nodes if node.op.startswith("call_"))
    numbers = {node: number for number, node in enumerate(calls)}
    return tuple(
        Operation(
            getattr(node.target, "__name__", str(node.target)).removesuffix(".default"),
            tuple(numbers[source] for source in node.all_input_nodes if source in numbers),
            tuple(_path(path) for path, _ in node.meta.get("nn_module_stack", {}).values()),
            _shape(node.meta.get("example_value")),
        )
        for node in numbers
    )


def _path(source: str) -> str:
    """From `L['self']._modules['layers']._modules['0']` or `L['self'].layers.0` to `layers.0`."""
    words = re.findall(r"\w+", source)[2:]
    return ".".join(word for word in words if word not in measuring.MODULE_MEMBERS)


def _shape(example: object) -> str:
    if not isinstance(example, torch.Tensor) or example.is_nested:
        return ""
    return "×".join(map(str, example.shape)) or "scalar"
