"""The CTC loss in ordinary operators, since neither export nor ONNX can take torch's kernel."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from transpile.live._dynamo import export_symbols
from transpile.runtime._private import nodes

_IMPOSSIBLE = -1e30
"""For a probability of 0. Infinity would put NaN into the gradients."""


def loss(
    kernel: Callable[..., Tensor],
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    if reduction not in ("mean", "none", "sum") or log_probs.dim() not in (2, 3):
        return kernel(log_probs, targets, input_lengths, target_lengths, blank, reduction)  # raises
    batch = log_probs if log_probs.dim() == 3 else log_probs.unsqueeze(1)
    frames, counts = (
        torch.as_tensor(lengths).to(batch.device, torch.int64).reshape(batch.shape[1])
        for lengths in (input_lengths, target_lengths)
    )
    fits = ((frames >= 0) & (frames <= batch.shape[0]) & (counts >= 0)).all()
    nodes.ASSERT_ASYNC(fits, "ctc_loss: a length is negative, or exceeds the input")
    labels = _labels(targets.to(batch.device, torch.int64), counts, blank)
    is_frame = torch.arange(batch.shape[0], device=batch.device)[:, None] < frames
    batch = torch.where(is_frame[..., None], batch, _IMPOSSIBLE)
    losses = -_log_likelihood(batch, is_frame, labels, counts)
    # This is 0, but the kernel's gradient has its term. `log_softmax` cancels it.
    mass = batch.exp().sum((0, 2))
    losses = losses + (mass - mass.detach())
    losses = torch.where(losses >= -_IMPOSSIBLE / 2, 0.0 if zero_infinity else math.inf, losses)
    if reduction == "mean":
        return (losses / counts.clamp_min(1)).mean()
    return losses.sum() if reduction == "sum" or log_probs.dim() == 2 else losses


def _labels(targets: Tensor, counts: Tensor, blank: int) -> Tensor:
    """For each sample, the label of each state: its targets, with a blank around each."""
    rows = torch.arange(counts.shape[0], device=counts.device)
    if targets.dim() == 2:
        width: Any = targets.shape[1]
        starts, fits = rows * width, (counts <= width).all()
    else:
        width = counts.max().item()
        export_symbols.check(width >= 0)
        starts, fits = counts.cumsum(0) - counts, counts.sum() <= targets.shape[0]
    nodes.ASSERT_ASYNC(fits, "ctc_loss: the target lengths exceed the targets")
    states = torch.arange(2 * width + 1, device=counts.device)
    is_target = (states % 2 == 1) & (states // 2 < counts[:, None])
    table = torch.cat([targets.new_full((1,), blank), targets.flatten()])
    return table[torch.where(is_target, 1 + starts[:, None] + states // 2, 0)]


def _log_likelihood(log_probs: Tensor, is_frame: Tensor, labels: Tensor, counts: Tensor) -> Tensor:
    """The forward algorithm. A path stays, moves on, or skips a blank between different labels."""
    states = torch.arange(labels.shape[1], device=labels.device)
    sources = (states - torch.arange(3, device=labels.device)[:, None]).clamp_min(0)
    may_skip = (states % 2 == 1) & (states > 1) & (labels != labels[:, sources[2]])
    moves = torch.stack([torch.ones_like(may_skip), (states > 0).expand_as(may_skip), may_skip], 1)
    emitted = log_probs.gather(2, labels.expand(log_probs.shape[0], -1, -1)).clamp_min(_IMPOSSIBLE)

    def step(frame: Any, paths: Tensor) -> tuple[Any, Tensor]:
        index = frame.view(1) if torch.is_tensor(frame) else slice(frame, frame + 1)
        reached = torch.where(moves, paths[:, sources], _IMPOSSIBLE).logsumexp(1)
        after = (reached + emitted[index][0]).clamp_min(_IMPOSSIBLE)
        return frame + 1, torch.where(is_frame[index][0, :, None], after, paths)

    paths = torch.where(states == 0, log_probs.new_zeros(labels.shape), _IMPOSSIBLE)
    if isinstance(total := log_probs.shape[0], int):
        for frame in range(total):
            paths = step(frame, paths)[1]
    else:
        start = states.new_zeros(()), paths
        paths = torch.while_loop(lambda frame, _: frame < total, step, start)[1]
    is_end = (states <= 2 * counts[:, None]) & (states >= 2 * counts[:, None] - 1)
    return torch.where(is_end, paths, _IMPOSSIBLE).logsumexp(1)
