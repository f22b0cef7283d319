"""Keeps `nn.LSTM`, `nn.GRU` and `nn.RNN` in a graph without gradients, as one operator.

With `allow_rnn` alone, a compiler unrolls them over time, and so loses cuDNN and dynamic lengths.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

import torch

from transpile.runtime._private import hooks, terms
from transpile.runtime._private.terms import Operation
from transpile.runtime._private.trace import Trace

_KINDS = {getattr(torch, name): name for name in ("gru", "lstm", "rnn_relu", "rnn_tanh")}


@torch.library.custom_op("transpile_live::recurrent", mutates_args=())
def _recurrent(
    kind: str,
    steps: torch.Tensor,
    state: Sequence[torch.Tensor],
    weights: Sequence[torch.Tensor],
    has_biases: bool,
    layers: int,
    is_bidirectional: bool,
) -> list[torch.Tensor]:
    options = has_biases, layers, 0.0, False, is_bidirectional, False
    results = getattr(torch, kind)(steps, state if kind == "lstm" else state[0], weights, *options)
    return [result.contiguous() for result in results]


@_recurrent.register_fake
def _(
    kind: str,
    steps: torch.Tensor,
    state: Sequence[torch.Tensor],
    weights: Sequence[torch.Tensor],
    has_biases: bool,
    layers: int,
    is_bidirectional: bool,
) -> list[torch.Tensor]:
    width = state[0].shape[-1] * (1 + is_bidirectional)
    return [steps.new_empty(*steps.shape[:2], width), *(one.new_empty(one.shape) for one in state)]


def keep_whole(trace: Trace, observe: Callable[[Trace], None]) -> None:
    """`observe` is shown each point at which torch would have broken the graph for one."""

    def rewrite(at: Trace, operation: Operation) -> Operation:
        if not (kind := callable(operation.target) and _KINDS.get(operation.target)):
            return operation
        _check(operation)
        steps, state, weights, has_biases, layers, _, _, is_bidirectional, batch_first = (
            operation.args
        )
        observe(at)
        steps = at.emit("transpose", steps, 0, 1) if batch_first else steps
        state = list(state) if kind == "lstm" else [state]
        given = kind, steps, state, weights, has_biases, layers, is_bidirectional
        output, *final = at.items(at.emit(torch.ops.transpile_live.recurrent.default, *given))
        output = at.emit("transpose", output, 0, 1) if batch_first else output
        return Operation.call(operator.getitem, tuple(map(at.term, (output, *final))), slice(None))

    hooks.rewrite_operations(trace, rewrite, in_subgraphs=True)


def _check(operation: Operation) -> None:
    tensors = [term.example for term in operation.terms if terms.is_tensor(term)]
    if len(operation.args) != 9 or not isinstance(operation.args[3], bool):
        hooks.break_graph("a recurrent layer is given a packed sequence")
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        hooks.break_graph("a recurrent layer needs gradients")
    if (operation.args[5] and operation.args[6]) or torch.is_autocast_enabled(
        tensors[0].device.type
    ):
        hooks.break_graph("a recurrent layer has dropout, or runs under autocast")
