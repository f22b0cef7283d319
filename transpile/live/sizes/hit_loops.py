"""A loop over the experts that were hit, as `for e in counts.nonzero()`, goes over all of them.

Each iteration is an arm, which has no rows unless the original would have made it.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from transpile.live._dynamo import frame_paths, unbacked
from transpile.live.sizes import row_branches
from transpile.runtime._branches.loops import MOST_ITERATIONS
from transpile.runtime._devices import syncs
from transpile.runtime._operators import audit
from transpile.runtime._private import breaks, hooks, nodes, values
from transpile.runtime._private.trace import Trace
from transpile.runtime._private.values import Value
from transpile.runtime._prologue import slicing

_SAME_ITEMS = audit.names(
    "contiguous cpu detach flatten int long ravel reshape squeeze unbind view"
)
_SEARCHES = "argwhere", "nonzero", "where"


def begin(trace: Trace) -> None:
    hooks.replace_calls(trace, _listed)
    frame_paths.around(trace, ["GET_ITER"], _enter)
    frame_paths.around(trace, ["FOR_ITER"], _iterate)
    frame_paths.around(trace, frame_paths.FORMATS, _format)


def _flags(trace: Trace) -> dict[Value, list[Value]]:
    """By the iterator of a loop: which of the iterations that are left would be made."""
    return trace.shared("hit flags", dict[Value, list[Value]])


def _lists(trace: Trace) -> set[Value]:
    return trace.shared("hit lists", set[Value])


def _listed(trace: Trace, function: Value, args: list[Value], kwargs: object) -> Value | None:
    """No list has an unknown length, so `tolist` waits for the loop."""
    tensor = frame_paths.receiver_of(function, "tolist")
    if not (tensor and _limit(tensor) and frame_paths.is_only_iterated(trace.tx)):
        return None
    _lists(trace).add(copy := trace.emit("detach", tensor))
    return copy


def _enter(trace: Trace, get_iterator: Callable[[], None]) -> None:
    frame, hit = trace.tx, trace.tx.stack[-1].realize()
    limit = _limit(hit) if frame.next_instruction.opname == "FOR_ITER" else None
    if not limit:
        return get_iterator()
    example, term = values.example(hit), trace.term(hit)
    every = trace.term(trace.emit(torch.arange, limit, device=example.device))
    # The original waits for the device here too, and again for each number that it reads.
    are_hit = (term.unsqueeze(-1) == every).flatten(0, -2).any(0).cpu()
    syncs.note_read(trace, term.node)

    def item(number: int) -> Value:
        if hit in _lists(trace):
            made = values.constant(number)
            return trace.call(list, values.tuple_of([made])) if example.dim() > 1 else made
        shape = [1] * (example.dim() - 1)
        return trace.emit(torch.full, shape, number, dtype=example.dtype, device=example.device)

    frame.stack[-1] = values.tuple_of(list(map(item, range(limit))))
    get_iterator()
    _flags(trace)[frame.stack[-1]] = [trace.value(are_hit[number]) for number in range(limit)]


def _iterate(trace: Trace, advance: Callable[[], None]) -> None:
    frame = trace.tx
    flags, at = _flags(trace).get(frame.stack[-1]), frame.instruction_pointer - 1
    advance()
    if not flags:
        return
    site, item = Trace(frame), frame.pop()
    if not row_branches.may_convert(site):
        hooks.break_graph(breaks.late_reason(site, site.key) or "a loop's length depends on data")

    def skip() -> None:
        frame.instruction_pointer = at

    fork = frame_paths.Fork(frame, at)
    row_branches.convert(site, fork, flags.pop(0), [lambda: frame.push(item), skip])


def _format(trace: Trace, format_value: Callable[[], None]) -> None:
    """As in `self[f"expert_{e}"]`. A 0-d tensor gives the text of its number."""
    frame = trace.tx
    value = frame.stack[-1]
    if _flags(trace) and values.is_made_tensor(value) and not frame.current_instruction.arg:
        is_number = not values.example(value).dim() and nodes.is_integer(values.example(value))
        constant = slicing.constant_value(trace, values.node_of(value)) if is_number else None
        if constant is not None:
            frame.stack[-1] = values.constant(constant.item())
    format_value()


def _limit(hit: Value) -> int | None:
    """For a tensor of unknown length, of distinct numbers in rising order: what they stay below."""
    if not values.is_made_tensor(hit):
        return None
    node, example = values.node_of(hit), values.example(hit)
    if not unbacked.symbols_in(example.shape[:1]) or example.shape[1:] not in ((), (1,)):
        return None
    node, limit = _origin(node), None
    if nodes.name_of(node) in _SEARCHES and len(node.all_input_nodes) == 1:
        shape = nodes.example(node.all_input_nodes[0]).shape
        limit = shape[0] if len(shape) == 1 else None
    elif "unique" in nodes.name_of(node) and _is_sorted(node):
        limit = _classes(_origin(node.all_input_nodes[0]))
    if limit is None or unbacked.symbols_in(limit) or _is_written(node):
        return None
    return int(limit) if nodes.likely_size(limit) <= MOST_ITERATIONS else None


def _origin(node: Node) -> Node:
    """The node that made the elements of `node`, in their order."""
    while nodes.is_call(node) and node.all_input_nodes and not _is_written(node):
        source = node.all_input_nodes[0]
        is_column = node.target is operator.getitem and (
            node.args[1] in ((slice(None), 0), (..., 0))
            or (
                node.args[1] == 0
                and len(nodes.tensors_in(nodes.example(source))) == 1
                and not torch.is_tensor(nodes.example(source))
            )
        )
        if not (is_column or nodes.name_of(node) in _SAME_ITEMS):
            break
        node = source
    return node


def _is_written(node: Node) -> bool:
    return any(map(nodes.version, nodes.tensors_of([node])))


def _is_sorted(unique: Node) -> bool:
    options = dict(unique.kwargs)
    is_plain = nodes.name_of(unique) == "unique" and len(unique.args) == 1
    return is_plain and options.pop("sorted", True) is True and not any(options.values())


def _classes(node: Node) -> Any:
    """For the indices that `argmax` or `topk` gives: the size of the dimension that they index."""
    if _is_written(node) or not nodes.is_call(node) or not node.all_input_nodes:
        return None
    is_second = node.target is operator.getitem and node.args[1] == 1
    calls = audit.calls_of(node.all_input_nodes[0] if is_second else node) or []
    names = ("max", "min", "topk") if is_second else ("argmax", "argmin")
    if len(calls) != 1 or calls[0].name not in names:
        return None
    dim = calls[0].arguments.get("dim", -1 if calls[0].name == "topk" else None)
    return None if dim is None else calls[0].arguments["self"].shape[dim]
