"""Keeps `nn.LSTM`, `nn.GRU` and `nn.RNN` in the graph, each as one operator."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import nn

from transpile.runtime._private import (
    breaks,
    hooks,
    nodes,
    recurrent_kernels,
    surroundings,
    unsupported_calls,
    values,
)
from transpile.runtime._private.recurrent_kernels import KINDS, RECURRENT
from transpile.runtime._private.trace import Trace
from transpile.runtime._private.values import Value
from transpile.runtime._refusal import Refusal
from transpile.runtime._unsupported import substitution

_KEY = ("unsupported", "recurrent")
"""The layers of a trace are taken back together, since one switch lets Dynamo open them all."""
_LAYERS = nn.GRU, nn.LSTM, nn.RNN


def begin(trace: Trace) -> None:
    is_left = recurrent_kernels.are_allowed() or surroundings.is_exporting(trace)
    if not (is_left or breaks.late_reason(trace, _KEY)):
        recurrent_kernels.allow(trace)
        hooks.replace_calls(trace, _call)


def _call(
    trace: Trace, function: Value, args: list[Value], kwargs: dict[str, Value]
) -> Value | None:
    if kernel := values.builtin_among(function, tuple(KINDS)):
        return None if kwargs else _site(trace, functools.partial(_whole, KINDS[kernel], args))
    if issubclass(values.class_of_instance(function), _LAYERS):
        _site(trace, lambda _: function)
    elif values.python_function(function) is nn.RNNBase.flatten_parameters:
        return _site(trace, functools.partial(_flatten, function))
    return None


def _site(trace: Trace, substitute: Callable[[Trace], Value]) -> Value:
    trace.loses_frame = True  # Dynamo gives up on a frame that holds such a layer.
    if (value := substitution.attempt(trace, substitute, _KEY)) is None:
        hooks.break_graph("a recurrent layer is left to eager mode")
    return value


def _flatten(method: Value, trace: Trace) -> Value:
    """It only moves weights on a GPU into one buffer, where they are after any `to`."""
    receiver, _ = values.bound_method(method) or (method, "")
    weights = recurrent_kernels.weights_of(values.as_object(receiver))
    if any(weight.is_cuda for weight in weights) and len(nodes.storages_in(weights)) > 1:
        raise Refusal("the weights of a recurrent layer have yet to be flattened")
    return values.constant(None)


def _whole(kind: str, args: list[Value], trace: Trace) -> Value:
    steps, *rest = (argument.realize() for argument in args)
    batch_sizes = None if values.type_of(rest[2]) is bool else rest.pop(0)
    state, weights = trace.items(rest[0]) if kind == "lstm" else rest[:1], trace.items(rest[1])
    has_biases, layers, dropout, train, is_bidirectional, *batch_first = map(
        unsupported_calls.fixed, rest[2:]
    )
    dropout = float(dropout) if train and layers > 1 else 0.0
    _check(trace, [steps, *state], weights, dropout)
    steps = trace.emit("transpose", steps, 0, 1) if any(batch_first) else steps
    options = has_biases, layers, dropout, train, is_bidirectional, trace.ordinal
    results = trace.emit(RECURRENT, [steps, *state, *weights], batch_sizes, kind, *options)
    output, *final = trace.items(results)
    output = trace.emit("transpose", output, 0, 1) if any(batch_first) else output
    return values.tuple_of([output, *final])


def _check(trace: Trace, data: list[Value], weights: list[Value], dropout: float) -> None:
    device = values.example(data[0]).device
    if surroundings.is_in_transform(trace) or torch.is_autocast_enabled(device.type):
        raise Refusal("a recurrent layer runs under autocast, `checkpoint`, `vmap` or the like")
    if dropout and device.type != "cpu":
        raise Refusal("cuDNN's dropout has a random state that cannot be saved and restored")
    if not all(nodes.is_plain_example(values.example(one)) for one in (*data, *weights)):
        raise Refusal("a recurrent layer is given a tensor subclass")
    for node in map(values.node_of, weights):
        if node.op != "placeholder" or nodes.version(nodes.example(node)):
            raise Refusal("the graph computes the weights of a recurrent layer")
