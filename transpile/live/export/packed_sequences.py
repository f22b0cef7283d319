"""Packed sequences for any lengths. torch's kernels read `batch_sizes` where export cannot.

A recurrent layer runs on the padded batch, one layer and direction at a time.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from transpile.live._dynamo import export_patches, export_symbols, unbacked
from transpile.live.export import model_lines
from transpile.runtime._private import nodes, recording

_Kernel = Callable[..., Any]


class _Layout(NamedTuple):
    batch_sizes: Tensor
    lengths: Tensor
    is_step: Tensor
    """By time and sample."""
    rows: Tensor
    """Where each packed row lies in the padded batch."""

    def packed(self, padded: Tensor) -> Tensor:
        return padded.flatten(0, 1).index_select(0, self.rows)

    def padded(self, data: Tensor, value: float = 0.0) -> Tensor:
        blank = data.new_full((self.is_step.numel(), *data.shape[1:]), value)
        return blank.index_put((self.rows,), data).view(*self.is_step.shape, *data.shape[1:])


def _layouts() -> dict[int, _Layout]:
    return recording.shared("packed sequences", dict[int, _Layout])


def _layout_of(batch_sizes: Tensor) -> _Layout:
    if id(batch_sizes) not in _layouts():
        raise model_lines.refusal(
            "this sequence was not packed by `pack_padded_sequence` inside the model",
            "pass the padded batch and its lengths, and pack it in `forward`",
        )
    return _layouts()[id(batch_sizes)]


def _pack(_: _Kernel, input: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    steps = input.transpose(0, 1) if batch_first else input
    lengths = lengths.to(input.device, copy=True).view(steps.shape[1])
    is_sorted = (lengths == lengths.sort(descending=True).values).all()
    fits = ((lengths > 0) & (lengths <= steps.shape[0])).all()
    nodes.ASSERT_ASYNC(is_sorted, "`lengths` must be sorted in decreasing order")
    nodes.ASSERT_ASYNC(fits, "`lengths` must be greater than 0, and within the input")
    is_step = torch.arange(steps.shape[0], device=input.device)[:, None] < lengths
    counts = is_step.sum(1)
    rows = is_step.flatten().nonzero()[:, 0]
    layout = _Layout(counts[counts > 0].cpu(), lengths, is_step, rows)
    export_symbols.check(layout.batch_sizes.shape[0] > 0)
    _layouts()[id(layout.batch_sizes)] = layout
    return layout.packed(steps), layout.batch_sizes


def _pad(
    _: _Kernel, data: Tensor, batch_sizes: Tensor, batch_first: bool, value: float, length: Any
) -> tuple[Tensor, Tensor]:
    layout = _layout_of(batch_sizes)
    padded = layout.padded(data, value)
    beyond = padded.new_full((1, *padded.shape[1:]), value)
    times = torch.arange(length, device=data.device).clamp_max(padded.shape[0])
    padded = torch.cat([padded, beyond]).index_select(0, times)
    return padded.transpose(0, 1) if batch_first else padded, layout.lengths.cpu().clone()


def _recurrent(kernel: _Kernel, *args: Any, **kwargs: Any) -> Any:
    if kwargs or not torch.is_tensor(args[1]) or args[1].is_floating_point():
        return kernel(*args, **kwargs)  # not packed
    data, batch_sizes, hidden, weights, has_bias, layers, dropout, is_training, has_reverse = args
    layout, directions = _layout_of(batch_sizes), 1 + has_reverse
    hidden = [_for_batch(one, layout) for one in (hidden if kernel is torch.lstm else [hidden])]
    size, padded, finals = len(weights) // (layers * directions), layout.padded(data), []
    for layer in range(layers):
        padded = F.dropout(padded, dropout) if layer and dropout and is_training else padded
        outputs = []
        for at in range(layer * directions, (layer + 1) * directions):
            is_reverse, first = at % directions == 1, [state[at : at + 1] for state in hidden]
            own = weights[at * size : (at + 1) * size]
            steps = _reversed(padded, layout) if is_reverse else padded
            start = first if kernel is torch.lstm else first[0]
            output = kernel(steps, start, own, has_bias, 1, 0.0, is_training, False, False)[0]
            finals.append([_at(output, layout.lengths[None] - 1)])
            if kernel is torch.lstm:
                finals[-1].append(_last_cell(steps, output, first, own, has_bias, layout))
            outputs.append(_reversed(output, layout) if is_reverse else output)
        padded = torch.cat(outputs, 2)
    return layout.packed(padded), *map(torch.cat, zip(*finals, strict=True))


def _for_batch(state: Tensor, layout: _Layout) -> Tensor:
    """A zero state has the size `batch_sizes[0]`. Equal to a dynamic size, that could not be 1."""
    batch = layout.lengths.shape[0]
    if unbacked.symbols_in(state.shape[1]):
        return state.index_select(1, torch.arange(batch, device=state.device))
    export_symbols.check(state.shape[1] == batch)
    return state


def _at(padded: Tensor, times: Tensor) -> Tensor:
    return padded.gather(0, times[..., None].expand(-1, -1, padded.shape[2]))


def _reversed(padded: Tensor, layout: _Layout) -> Tensor:
    """Each sequence within its own length."""
    times = torch.arange(padded.shape[0], device=padded.device)[:, None]
    return _at(padded, torch.where(layout.is_step, layout.lengths - 1 - times, times))


def _last_cell(
    steps: Tensor,
    output: Tensor,
    first: list[Tensor],
    weights: Any,
    has_bias: bool,
    layout: _Layout,
) -> Tensor:
    """The kernel gives it only after the padding. It follows from the hidden states."""
    biases = weights[2:4] if has_bias else (None, None)
    before = torch.cat([first[0], output[:-1]])
    gates = F.linear(steps, weights[0], biases[0]) + F.linear(before, weights[1], biases[1])
    entering, forgetting, candidate, _ = gates.chunk(4, 2)
    is_step = layout.is_step[..., None]
    added = torch.cat([first[1], torch.where(is_step, entering.sigmoid() * candidate.tanh(), 0)])
    decay = torch.cat(
        [torch.where(is_step, -F.softplus(-forgetting), 0), torch.zeros_like(first[1])]
    )
    return (added * decay.flip(0).cumsum(0).flip(0).exp()).sum(0, keepdim=True)


SUBSTITUTES: dict[Any, Callable[..., Any]] = {
    export_patches.PACK_SEQUENCE: _pack,
    export_patches.PAD_SEQUENCE: _pad,
    **dict.fromkeys((torch.gru, torch.lstm, torch.rnn_relu, torch.rnn_tanh), _recurrent),
}
