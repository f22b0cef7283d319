"""Reads and extends the nodes that export has recorded."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.utils._pytree import tree_map_only

from transpile.runtime._private import nodes, recording

BLOCKS = (
    torch.ops.higher_order.wrap_with_autocast,
    torch.ops.higher_order.wrap_with_set_grad_enabled,
)
# What Dynamo records for a store to `.data`, in older and in newer releases.
_SET_DATA = ("aten::set_", "aten::shallow_copy_data_")
_ORIGIN = ("custom", "nn_module_stack", "stack_trace", "torch_fn")


def held_by(node: Node) -> Any:
    """The fake value that export recorded for `node`."""
    return node.meta.get("val")


def memory_of(*some: Node) -> set[object]:
    return nodes.storages_in(list(map(held_by, some)))


def fake_mode_of(module: torch.fx.GraphModule) -> Any:
    tensors = (one for node in module.graph.nodes for one in nodes.tensors_in(held_by(node)))
    return next(tensors).fake_mode  # type: ignore[attr-defined]


def sets_data(node: Node) -> bool:
    return getattr(getattr(node.target, "_schema", None), "name", None) in _SET_DATA


def arguments_of(node: Node) -> dict[str, Any]:
    """Those of a recorded operator, by name."""
    parameters = getattr(getattr(node.target, "_schema", None), "arguments", [])
    defaults = {p.name: p.default_value for p in parameters if p.has_default_value()}
    given = zip((p.name for p in parameters), node.args, strict=False)
    return defaults | dict(given) | dict(node.kwargs)


def written_by(node: Node) -> list[Node]:
    """The operands of a recorded operator that it writes to."""
    written: list[Node] = []
    for parameter in getattr(getattr(node.target, "_schema", None), "arguments", []):
        if parameter.alias_info and parameter.alias_info.is_write:
            torch.fx.map_arg(arguments_of(node).get(parameter.name), written.append)
    return written


def erase_unused(candidates: Iterable[Node]) -> None:
    """Spares those that write or draw, and those that a size comes from."""
    for node in sorted(candidates, reverse=True):
        is_hidden = "batch_norm" in str(node.target) or "unbacked_bindings" in node.meta
        is_call_of_graph = any(source.op == "get_attr" for source in node.all_input_nodes)
        if not (node.users or is_hidden or is_call_of_graph or node.is_impure()):
            node.graph.erase_node(node)


def fetched_by(node: Node) -> object:
    """What a `get_attr` gives."""
    return getattr(recording.root_of(node.graph), str(node.target), None)


def add_subgraph(like: Node, name: str, graph: Graph) -> Node:
    """Adds a `get_attr` for a module of `graph`, which fetches what that of `like` does."""
    root, name = recording.root_of(like.graph), f"{like.target}_{name}"
    root.register_module(name, torch.fx.GraphModule(fetched_by(like), graph))  # type: ignore[arg-type]
    fetch = like.graph.create_node("get_attr", name)
    fetch.meta = dict(like.meta)
    return fetch


def origin_of(node: Node) -> dict[str, Any]:
    """The metadata that gives another node the same line and module."""
    return {key: node.meta[key] for key in _ORIGIN if key in node.meta}


def add_call(like: Node, target: Callable[..., Any], *args: Any) -> Node:
    """Adds an elementwise operator to a recorded graph, in the line and module of `like`."""
    node = like.graph.call_function(target, args)
    node.meta = origin_of(like)
    values = torch.fx.map_arg(args, held_by)
    with _unseen():
        node.meta["val"] = (
            nodes.tensors_in(values)[-1] if nodes.is_wrapped(values) else target(*values)
        )
    return node


def add_copy(node: Node, source_for: Callable[[Node], Node]) -> Node:
    """Repeats a recorded operator. Sizes that depend on data are those of the original."""
    copy = node.graph.node_copy(node, source_for)
    copy.meta.pop("unbacked_bindings", None)
    if nodes.is_wrapped(held_by(node)):
        return copy
    schema = getattr(node.target, "_schema", None)
    is_view = any(result.alias_info for result in getattr(schema, "returns", ()))
    with _unseen():
        if is_view or node.target is operator.getitem:
            args, kwargs = torch.fx.map_arg((copy.args, copy.kwargs), held_by)
            copy.meta["val"] = nodes.invoke(copy.target, args, kwargs)
        else:
            copy.meta["val"] = tree_map_only(torch.Tensor, torch.empty_like, held_by(node))
    return copy


@contextlib.contextmanager
def _unseen() -> Iterator[None]:
    """Inside, calls on recorded values are not recorded themselves."""
    with (
        disable_proxy_modes_tracing(),
        torch._C.DisableTorchFunction(),
        torch.no_grad(),
        nodes.faking(),
    ):
        yield
