"""`F.ctc_loss`, for which torch has no fake kernel."""

from __future__ import annotations

import functools
import inspect
import math
import operator

import torch
import torch.nn.functional as F

from transpile.runtime._private import hooks, nodes, surroundings, values
from transpile.runtime._private.ctc_kernel import CTC_LOSS
from transpile.runtime._private.trace import Trace
from transpile.runtime._private.values import Value
from transpile.runtime._refusal import Refusal
from transpile.runtime._unsupported import substitution

_SIGNATURE = inspect.signature(F.ctc_loss)


def begin(trace: Trace) -> None:
    hooks.replace_calls(trace, _call)


def _call(
    trace: Trace, function: Value, args: list[Value], kwargs: dict[str, Value]
) -> Value | None:
    if not values.builtin_among(function, (F.ctc_loss,)) or surroundings.is_exporting(trace):
        return None
    return substitution.attempt(trace, functools.partial(_loss, args, kwargs))


def _loss(args: list[Value], kwargs: dict[str, Value], site: Trace) -> Value:
    given = {
        name: one.realize() for name, one in _SIGNATURE.bind(*args, **kwargs).arguments.items()
    }
    log_probs, targets, *listed = list(given.values())[:4]
    lengths = [one if values.is_tensor(one) else site.call(torch.tensor, one) for one in listed]
    tensors = log_probs, targets, *lengths
    blank, reduction, zero_infinity = (
        values.as_immutable(given[name]) if name in given else _SIGNATURE.parameters[name].default
        for name in ("blank", "reduction", "zero_infinity")
    )
    if (type(blank), type(zero_infinity)) != (int, bool) or reduction not in (
        "mean",
        "none",
        "sum",
    ):
        raise Refusal("`ctc_loss` is given unusual options")
    if not all(map(values.is_plain_tensor, tensors)) or surroundings.is_in_function_transform():
        raise Refusal("`ctc_loss` is given no plain tensors")
    _check(*map(values.example, tensors))
    example, is_batched = values.example(log_probs), values.example(log_probs).dim() == 3
    batch = log_probs if is_batched else site.emit("unsqueeze", log_probs, 1)
    with_gradient = example.requires_grad and torch.is_grad_enabled()
    both = site.emit(CTC_LOSS, batch, targets, *lengths, blank, zero_infinity, with_gradient)
    losses = site.items(both)[0]
    if zero_infinity:
        losses = site.emit("masked_fill", losses, site.emit(operator.eq, losses, math.inf), 0)
    if reduction == "mean":
        counts = site.emit(
            "to", site.emit("clamp_min", site.emit("flatten", lengths[1]), 1), losses
        )
        return site.emit("mean", site.emit(operator.truediv, losses, counts))
    if reduction == "sum":
        return site.emit("sum", losses)
    return losses if is_batched else site.emit("squeeze", losses, 0)


def _check(log_probs: torch.Tensor, targets: torch.Tensor, *lengths: torch.Tensor) -> None:
    if log_probs.dim() not in (2, 3) or log_probs.dtype not in (torch.float32, torch.float64):
        raise Refusal("`ctc_loss` is given log-probabilities of an unusual shape or dtype")
    if not all(map(nodes.is_integer, (targets, *lengths))):
        raise Refusal("`ctc_loss` is given targets or lengths that are no integers")
    if log_probs.is_cpu:
        return
    if not log_probs.is_cuda or targets.dtype == torch.int32:
        raise Refusal("`ctc_loss` may run on another kernel, such as cuDNN's")
    if torch.are_deterministic_algorithms_enabled():
        raise Refusal(
            "`ctc_loss` has no deterministic gradient, and must say so only in `backward`"
        )
