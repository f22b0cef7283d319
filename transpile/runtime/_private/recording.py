"""The graph that export is recording in this thread."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Graph, Node
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing, get_proxy_mode

from transpile.runtime._private import nodes, patches

_T = TypeVar("_T")
ASSERTION = torch.ops.aten._assert_async.msg


def is_recording() -> bool:
    """Whether it is this thread that exports. torch's own flag is the same in all."""
    return get_proxy_mode() is not None


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    """Inside, operators run on real tensors, and stay out of the graph."""
    with disable_proxy_modes_tracing(), unset_fake_temporarily() as mode:
        symbols = getattr(mode, "shape_env", None)  # a read of a fake tensor still makes one
        with symbols.ignore_fresh_unbacked_symbols() if symbols else contextlib.nullcontext():
            yield


def has_assertion_after(start: Node) -> bool:
    added = nodes.after(start)
    inner = [one for node in added for one in nodes.inside(_tracer().root, node)]
    return any(node.target is ASSERTION for node in added + inner)


def _tracer() -> Any:
    return get_proxy_mode().tracer  # type: ignore[union-attr]


def shared(name: str, make: Callable[[], _T]) -> _T:
    """State that lives and dies with the graph that export records."""
    state = vars(_tracer()).setdefault("_transpile", {})
    return state[name] if name in state else state.setdefault(name, make())  # type: ignore[no-any-return]


def last_node() -> Node:
    return next(iter(reversed(_tracer().graph.nodes)))  # type: ignore[no-any-return]


def place_new_nodes(file: str, line: int) -> None:
    """Gives this line to the nodes since the last call. torch notes only lines of a `forward`."""
    placed = shared("placed", set[Node])
    for node in itertools.takewhile(lambda n: n not in placed, reversed(_tracer().graph.nodes)):
        placed.add(node)
        if node.op == "call_function":
            node.stack_trace = f'  File "{file}", line {line}, in forward\n    pass\n'


def drop_failed_call() -> None:
    """An operator is recorded before it runs."""
    if (node := last_node()).op == "call_function" and "val" not in node.meta and not node.users:
        node.graph.erase_node(node)


def when_recorded(finish: Callable[[Graph], None]) -> None:
    """Runs `finish` on the whole graph that export records."""
    graph = _tracer().graph  # the tracer has looked up its own method before the model runs
    finishers = shared("finishers", list[Callable[[Graph], None]])

    def create_node(create: Callable[..., Node], op: str, *args: Any, **kwargs: Any) -> Node:
        node = create(op, *args, **kwargs)
        if op == "output":
            patches.RECORD_NODE.remove(graph)
            for each in finishers:
                each(graph)
        return node

    if not finishers:
        patches.RECORD_NODE.wrap(graph, create_node)
    finishers.append(finish)


def tensors_of_model() -> Iterator[tuple[str, torch.Tensor, Node]]:
    """The buffers and tensor attributes that a recorded node has made, each with its name."""
    tracer = _tracer()
    root = getattr(getattr(tracer, "scope_root", None), "_export_root", torch.nn.Module())
    for path, module in root.named_modules(prefix="self"):
        buffers = module.named_buffers(recurse=False, remove_duplicate=False)
        for name, value in (vars(module) | dict(buffers)).items():
            if isinstance(value, torch.Tensor) and value in tracer.tensor_tracker:
                yield f"{path}.{name}", value, tracer.tensor_tracker[value].proxy.node


def nodes_of(tensors: Sequence[torch.Tensor]) -> list[Node] | None:
    """The nodes that export has recorded for `tensors`. None if it is not recording them."""
    if not is_recording():
        return None
    tracked = _tracer().tensor_tracker
    if not all(tensor in tracked for tensor in tensors):
        return None
    return [tracked[tensor].proxy.node for tensor in tensors]


def owned_graph() -> Graph:
    """The graph that is being recorded, whose attributes can be fetched even after that."""
    graph: Graph = _tracer().graph
    graph.owning_module = _tracer().root
    return graph


def root_of(graph: Graph) -> Any:
    """The graph that is being recorded has no module yet."""
    return graph.owning_module or _tracer().root
