"""Constant folding of small tensors that are made from Python constants alone."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from transpile.runtime._operators import audit, mutations
from transpile.runtime._private import device_asserts, nodes, surroundings
from transpile.runtime._private.terms import Operation
from transpile.runtime._private.trace import Trace
from transpile.runtime._stand_ins import carried_by

MOST_ELEMENTS = 4096
_MOST_DEPTH = 64
_Known = dict[Node, tuple[Any, list[int]]]
"""Each value, or None, with the versions of the fake tensors for which it holds."""


def value_of(trace: Trace, node: Node) -> Any:
    """The real value that `node` has at this point of the trace; else None."""
    value = _value_of(trace, node, 0)
    return None if value is None or _has_hidden_write(node) else value


def _has_hidden_write(node: Node) -> bool:
    """A version counter misses some writes, such as those through `.data`."""
    sources = nodes.ancestors([node])
    storages = audit.storages_of(source for source in sources if not any(_versions(source)))
    later = nodes.after(min(sources))
    users = (other for other in later if storages & audit.storages_of(other.all_input_nodes))
    return bool(storages & mutations.written_by_any(users))


def _value_of(trace: Trace, node: Node, depth: int) -> Any:
    known = trace.shared("constants", _Known)
    if node not in known:
        node_value = trace.shared("constant writes", dict[object, Any]).get(_write_key(node))
        if node_value is None and not any(_versions(node)) and depth < _MOST_DEPTH:
            node_value = _compute(trace, node, depth)
        known[node] = node_value, _versions(node)
    value, versions = known[node]
    return value if versions == _versions(node) else None


def note_write(trace: Trace, operation: Operation) -> None:
    """Follows `total += size`, which is about to be traced, if both are known."""
    if operation.name not in {"iadd", "imul", "isub"} or surroundings.is_inside_arm(trace):
        return
    target = operation.args[0]
    if all(value_of(trace, term.node) is not None for term in operation.terms[::-1]):
        real = operation.with_terms(lambda term: value_of(trace, term.node).clone())
        is_tensor = target is operation.terms[0]
        if is_tensor and not nodes.is_view(target.example):
            key = nodes.storage(target.example), nodes.version(target.example) + 1
            with nodes.with_real_tensors():
                result = nodes.invoke(real.target, real.args, real.kwargs)
            trace.shared("constant writes", dict[object, Any])[key] = result


def _write_key(node: Node) -> object:
    tensor = nodes.example(node)
    is_whole = torch.is_tensor(tensor) and not nodes.is_view(tensor)
    return (nodes.storage(tensor), nodes.version(tensor)) if is_whole else None


def _versions(node: Node) -> list[int]:
    return list(map(nodes.version, nodes.tensors_in(nodes.example(node))))


def _compute(trace: Trace, node: Node, depth: int) -> Any:
    tensors = nodes.tensors_in(nodes.example(node))
    if not nodes.is_call(node) or carried_by(node) or not tensors or "empty" in nodes.name_of(node):
        return None
    if not all(type(t.numel()) is int and t.numel() <= MOST_ELEMENTS for t in tensors):
        return None
    sources = node.all_input_nodes
    # An input that has been written to may have held something else when `node` read it.
    if any(_value_of(trace, source, depth + 1) is None for source in sources) or any(
        any(_versions(source)) and _is_written_since(source, node) for source in sources
    ):
        return None
    calls = audit.calls_of(node)
    if calls is None or any(audit.is_random(call) or call.written for call in calls):
        return None
    if any(tensor.requires_grad or tensor.device.type == "meta" for tensor in tensors):
        return None
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), lambda n: _value_of(trace, n, 0))
    try:
        # The node may be in an arm that is never taken, and hold a bad index.
        with nodes.with_real_tensors(), device_asserts.raised_on_cpu((args, kwargs)):
            value = nodes.invoke(node.target, args, kwargs)
    except Exception:
        return None  # the graph will raise this when it runs
    is_as_traced = [t.dtype for t in nodes.tensors_in(value)] == [t.dtype for t in tensors]
    return value if is_as_traced else None


def _is_written_since(source: Node, reader: Node) -> bool:
    storages = audit.storages_of([source])
    return any(
        node > reader and storages & audit.storages_of([node]) for node in reader.graph.nodes
    )
