"""Packs and pads sequences by indices, which the prologue works out from their lengths."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from transpile.runtime._ahead import decisions
from transpile.runtime._private import hooks, nodes, unsupported_calls, values
from transpile.runtime._private.trace import Trace
from transpile.runtime._private.values import Value
from transpile.runtime._prologue.program import Step
from transpile.runtime._refusal import Refusal
from transpile.runtime._unsupported import substitution

_HOST = torch.device("cpu")


def begin(trace: Trace) -> None:
    hooks.replace_calls(trace, _call)


def _call(
    trace: Trace, function: Value, args: list[Value], kwargs: dict[str, Value]
) -> Value | None:
    if not (callee := values.builtin_among(function, (pack_padded_sequence, pad_packed_sequence))):
        return None
    substitute = _pack if callee is pack_padded_sequence else _pad

    def run(site: Trace) -> Value:
        return substitute(site, **substitution.arguments_of(callee, args, kwargs))

    return substitution.attempt(trace, run)


def _pack(
    trace: Trace, input: Value, lengths: Value, batch_first: Value, enforce_sorted: Value
) -> Value:
    if not values.is_tensor(lengths):
        options = {"dtype": values.constant(torch.int64), "device": values.constant("cpu")}
        convert = torch.as_tensor if values.is_array(lengths) else torch.tensor
        lengths = trace.call(convert, lengths, **options)
    if not values.example(lengths).is_cpu:
        raise Refusal("the lengths of a packed sequence are not on the CPU")
    steps = trace.emit("transpose", input, 0, 1) if unsupported_calls.fixed(batch_first) else input
    sizes = (trace.call(trace.attribute(steps, "size"), values.constant(dim)) for dim in (0, 1))
    batch_sizes, rows, *orders = _ahead(trace, _packing, input, lengths, enforce_sorted, *sizes)
    data = trace.emit("index_select", trace.emit("flatten", steps, 0, 1), 0, rows)
    copies = [trace.emit("clone", one) for one in (batch_sizes, *orders)]
    return trace.call(unsupported_calls.imported(trace, PackedSequence), data, *copies)


def _packing(lengths: Tensor, is_sorted: bool, steps: int, batch: int) -> list[Any]:
    if lengths.shape != (batch,) or lengths.max() > steps:
        raise ValueError("torch reports these lengths later, if at all")
    rows = torch.arange(steps * batch).view(steps, batch)
    packed = pack_padded_sequence(rows, lengths, enforce_sorted=is_sorted)
    return [packed.batch_sizes, packed.data, *([] if is_sorted else packed[2:])]


def _pad(
    trace: Trace, sequence: Value, batch_first: Value, padding_value: Value, total_length: Value
) -> Value:
    data, batch_sizes, _, order = (trace.attribute(sequence, f) for f in PackedSequence._fields)
    shape = trace.items(trace.attribute(data, "shape"))
    lengths, rows = _ahead(trace, _padding, data, batch_sizes, order, total_length, shape[0])
    is_total_given = values.as_immutable(total_length) is not None
    sizes = [
        total_length if is_total_given else trace.call(len, batch_sizes),
        trace.call(len, lengths),
    ]
    blank = trace.emit("new_full", data, [*sizes, *shape[1:]], padding_value)
    filled = trace.emit("index_copy", trace.emit("flatten", blank, 0, 1), 0, rows, data)
    padded = trace.emit("view_as", filled, blank)
    if unsupported_calls.fixed(batch_first):
        padded = trace.emit("transpose", padded, 0, 1)
        padded = trace.emit("contiguous", padded) if values.is_tensor(order) else padded
    return values.tuple_of([padded, trace.emit("clone", lengths)])


def _padding(
    batch_sizes: Tensor, order: Tensor | None, total_length: int | None, count: int
) -> list[Tensor]:
    """The lengths, and the row of the padded tensor that each packed row goes to."""
    packed = PackedSequence(torch.arange(count), batch_sizes, None, order)
    sources, lengths = pad_packed_sequence(packed, padding_value=count, total_length=total_length)
    rows = sources.new_empty(count + 1)
    rows[sources.flatten()] = torch.arange(sources.numel())
    if lengths.sum() != count:
        raise ValueError("the batch sizes do not fit the data")
    return [lengths, rows[:count]]


def _ahead(trace: Trace, function: Any, data: Value, *args: Value) -> list[Value]:
    """The results of `function`: the first on the host, and the others beside `data`."""
    given = [
        values.node_of(one) if values.holds_node(one) else unsupported_calls.fixed(one)
        for one in args
    ]
    example = values.example(data)
    cost = nodes.likely_size(example.shape[0])
    devices = [_HOST, *[example.device] * 3]

    def devices_of(step: Step) -> list[torch.device]:
        return devices[: len(step.value)]

    found = decisions.decide(
        trace, lambda slicer: slicer.call(function, given, {}, cost), devices_of
    )
    if found is None:
        raise Refusal("the lengths of a packed sequence cannot be read ahead of the graph")
    return trace.items(found)
