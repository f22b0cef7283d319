"""Fake tensor metadata of FX nodes, and running on real tensors during a trace."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher, no_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.fx import Graph, Node
from torch.fx.experimental import symbolic_shapes
from torch.fx.node import map_aggregate, map_arg
from torch.fx.passes.shape_prop import _extract_tensor_metadata
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map

from transpile.graph._private.trees import leaves as leaves
from transpile.runtime._private.nodes import is_inexact, storages_in
from transpile.runtime._private.nodes import tensors_in as tensors_in

SYMBOLS = torch.SymInt, torch.SymFloat, torch.SymBool


def value_of(node: Node) -> Any:
    return node.meta.get("val")


def describe(node: Node, value: Any) -> None:
    node.meta["val"] = value
    node.meta.pop("tensor_meta", None)
    if isinstance(value, torch.Tensor):  # The partitioner tells tensors by this entry.
        node.meta["tensor_meta"] = _extract_tensor_metadata(value)


def mode_of(graph: Graph) -> FakeTensorMode:
    """Makes all of the graph's values belong to one mode, which is not so after real tracing."""
    values = [t for node in graph.nodes for t in tensors_in(value_of(node))]
    fakes = [tensor for tensor in values if isinstance(tensor, FakeTensor)]
    mode = fakes[0].fake_mode if fakes else FakeTensorMode()

    def adopted(value: Any) -> Any:
        if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
            return value
        if getattr(value, "fake_mode", None) is mode:
            return value
        with mode:
            like: dict[str, Any] = {"dtype": value.dtype, "device": value.device}
            fake = torch.empty_strided(value.shape, value.stride(), **like)
            if value.storage_offset():
                whole = fake.new_empty(fake.untyped_storage().nbytes() + value.storage_offset())
                fake = whole.as_strided(value.shape, value.stride(), value.storage_offset())
            fake = fake.conj() if value.is_conj() else fake
            fake = torch._neg_view(fake) if value.is_neg() else fake
            return fake.requires_grad_(value.requires_grad)

    if len(fakes) < len(values) or any(tensor.fake_mode is not mode for tensor in fakes):
        for node in graph.nodes:
            if "val" in node.meta:
                node.meta["val"] = tree_map(adopted, node.meta["val"])
    return mode


def infer(mode: FakeTensorMode, target: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """The fake result of a call whose arguments are nodes, fake tensors or plain values."""
    args, kwargs = map_arg((args, kwargs), value_of)
    with mode, enable_python_dispatcher(), torch.no_grad(), torch._C._DisableAutocast():
        return target(*args, **kwargs)


def is_real(tensor: object) -> bool:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    return isinstance(tensor, torch.Tensor) and is_plain and not tensor.is_meta


@contextlib.contextmanager
def really() -> Iterator[None]:
    """Operators run on real values, exactly as called, whatever a compiler has switched on."""
    with (
        unset_fake_temporarily(),
        _disable_current_modes(),
        no_python_dispatcher(),
        torch._C._DisableAutocast(),
        torch.inference_mode(False),
        torch.no_grad(),
    ):
        yield


def likely(value: Any) -> Any:
    """A symbol's value on the traced call, or 2 if it depends on data. Adds no guard."""
    if not isinstance(value, SYMBOLS):
        return value
    return 2 if value.node.hint is None else value.node.hint


def expression_of(size: torch.SymInt) -> Any:
    """A sympy expression, or None for the ragged size of a nested tensor."""
    return getattr(size.node, "expr", None)


def bounds_of(size: torch.SymInt) -> tuple[int | None, int | None]:
    bounds = size.node.shape_env.bound_sympy(size.node.expr)
    lower, upper = (int(end) if end.is_Integer else None for end in (bounds.lower, bounds.upper))
    return lower, upper


def meta_arguments(node: Node) -> tuple[list[Any], dict[str, Any]]:
    """The node's arguments as meta tensors, with the sizes of the traced call."""

    def on_meta(value: Any) -> Any:
        value = value_of(value) if isinstance(value, Node) else value
        if not isinstance(value, torch.Tensor):
            return likely(value)
        return torch.empty(list(map(likely, value.shape)), dtype=value.dtype, device="meta")

    args, kwargs = map_aggregate((node.args, node.kwargs), on_meta)
    return [list(arg) if isinstance(arg, list) else arg for arg in args], kwargs


def is_differentiable(node: Node) -> bool:
    return any(map(is_inexact, tensors_in(value_of(node))))


def is_static(value: object) -> bool:
    return all(
        type(number) is int
        for tensor in tensors_in(value)
        for number in (*tensor.shape, *tensor.stride(), tensor.storage_offset())
    )


def depends_on_data(value: Any) -> bool:
    parts = [leaf for leaf in leaves(value) if isinstance(leaf, (torch.Tensor, *SYMBOLS))]
    return any(map(symbolic_shapes.free_unbacked_symbols, parts))


def share_memory(first: object, second: object) -> bool:
    return not storages_in(first).isdisjoint(storages_in(second))


def is_erased(node: Node) -> bool:
    return node._erased
