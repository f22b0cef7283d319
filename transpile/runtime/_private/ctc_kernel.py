"""torch's own CTC kernels as one operator, none of whose sizes depends on the lengths.

Their table of forward variables does, so the gradient is worked out at once, as cuDNN does too.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from transpile.runtime._private.operators import NAMESPACE

_aten = torch.ops.aten


def _kernel(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor,
    target_lengths: Tensor,
    blank: int,
    zero_infinity: bool,
    with_gradient: bool,
) -> tuple[Tensor, Tensor]:
    lengths = input_lengths.reshape(-1).tolist(), target_lengths.reshape(-1).tolist()
    given = log_probs, targets.to(log_probs.device, torch.int64), *lengths
    losses, table = _aten._ctc_loss.default(*given, blank, zero_infinity)
    if not with_gradient:
        return losses, log_probs.new_empty(0)
    ones = torch.ones_like(losses)
    gradient = _aten._ctc_loss_backward.default(ones, *given, losses, table, blank, zero_infinity)
    return losses, gradient.contiguous()


def _fake(log_probs: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    shape = log_probs.shape if others[-1] else 0
    return log_probs.new_empty(log_probs.shape[1]), log_probs.new_empty(shape)


def _save(ctx: Any, inputs: Any, output: tuple[Tensor, Tensor]) -> None:
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(output[1])


def _backward(ctx: Any, of_losses: Tensor | None, of_gradient: Tensor | None) -> Any:
    if of_gradient is not None:
        raise NotImplementedError("derivative for aten::_ctc_loss_backward is not implemented")
    (gradient,) = ctx.saved_tensors
    return None if of_losses is None else gradient * of_losses[:, None], *[None] * 6


_library = torch.library.Library(NAMESPACE, "FRAGMENT")
_library.define(
    "ctc_loss(Tensor log_probs, Tensor targets, Tensor input_lengths, Tensor target_lengths, "
    "int blank, bool zero_infinity, bool with_gradient) -> (Tensor, Tensor)",
    tags=(torch.Tag.cudagraph_unsafe, torch.Tag.pt2_compliant_tag),
)
_library.impl("ctc_loss", _kernel, "CompositeExplicitAutograd")
torch.library.register_fake(f"{NAMESPACE}::ctc_loss", _fake, lib=_library)
torch.library.register_autograd(
    f"{NAMESPACE}::ctc_loss", _backward, setup_context=_save, lib=_library
)

CTC_LOSS = getattr(torch.ops, NAMESPACE).ctc_loss.default
"""The loss of each sequence, and its gradient."""
