"""Reductions over masked rows. The other rows are filled with a value that changes nothing."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from transpile.runtime._effects import runtime_checks
from transpile.runtime._private import nodes
from transpile.runtime._private.replays import Replay
from transpile.runtime._private.terms import Operation, Term
from transpile.runtime._private.trace import Trace
from transpile.runtime._refusal import Refusal
from transpile.runtime._stand_ins import Mask, Rows, carried_by

_NEUTRAL = {
    **dict.fromkeys(("any", "count_nonzero", "nansum", "sum"), 0),
    **{"all": 1, "prod": 1, "logsumexp": -math.inf, "nanmean": math.nan},
}
_NO_ROWS = "no rows"
_WIDE = torch.float32
_CLASS_LOSSES = {"cross_entropy", "nll_loss"}
_LOSSES = {
    *("binary_cross_entropy", "binary_cross_entropy_with_logits", "huber_loss", "kl_div"),
    *("l1_loss", "mse_loss", "smooth_l1_loss", "soft_margin_loss", *_CLASS_LOSSES),
}


def reduce(trace: Trace, operation: Operation, probe: Replay) -> Operation:
    """`probe` is a replay of `operation` in whose result the rows are gone."""
    name, (first, *others) = operation.name, operation.terms
    refusal = Refusal(f"masked rows go into `{name}`, which needs to know which there are")
    if others or not probe.calls or not torch.is_tensor(probe.result):
        raise refusal
    rows: Rows = carried_by(first)
    dtype = rows.carrier.example.dtype

    def on(tensor: Term) -> Operation:
        return operation.with_terms(lambda _: tensor)

    if name in _NEUTRAL and (dtype.is_floating_point or _NEUTRAL[name] in (0, 1)):
        return on(rows.filled(_NEUTRAL[name]))
    if name in {"norm", "linalg_vector_norm", "linalg_norm"} and _is_vector_norm(probe):
        if probe.calls[-1].arguments.get("ord") == math.inf:
            _check_not_empty(trace, operation, rows)
        return on(rows.filled(0))
    if name in {"amax", "amin", "max", "min"}:
        _check_not_empty(trace, operation, rows)
        neutral = _extreme(dtype, is_low="max" in name)
        extreme = on(rows.filled(neutral))
        if not (rows.carrier.example.requires_grad and torch.is_grad_enabled()):
            return extreme
        # Ties share the gradient, and an infinite result ties with the rows that are not chosen.
        result, mean = extreme.add(), _Moments(rows, probe).mean().to(dtype)
        return Operation.call(torch.where, result == neutral, mean, result)
    if name not in {"mean", "std", "var"} or not dtype.is_floating_point:
        raise refusal
    return Operation.call("to", getattr(_Moments(rows, probe), name)(), probe.result.dtype)


class _Moments:
    """Over the dimensions that `probe` reduces. Sums and counts would overflow in 16 bits."""

    def __init__(self, rows: Rows, probe: Replay) -> None:
        example, self._given = rows.carrier.example, (probe.calls or [])[-1].arguments
        dtype = functools.reduce(torch.promote_types, (example.dtype, probe.result.dtype, _WIDE))
        self._rows = replace(rows, carrier=rows.carrier.to(dtype))
        self._dims = [dim % example.dim() for dim in self._given.get("dim") or range(example.dim())]
        sizes = (rows.carrier.size(dim) for dim in self._dims if dim != rows.axis)
        self._count = math.prod(sizes, start=rows.mask.flat.sum().to(example.device, dtype))

    def _sum(self, items: Term, keepdim: bool = False) -> Term:
        chosen = replace(self._rows, carrier=items).filled(0)
        return chosen.sum(self._dims, keepdim=keepdim or self._given.get("keepdim", False))

    def mean(self) -> Term:
        return self._sum(self._rows.carrier) / self._count

    def var(self) -> Term:
        # Measured from one of the items, so that equal items give exactly 0.
        origin = self._rows.filled(-math.inf).detach().amax(self._dims, keepdim=True)
        shifted = self._rows.carrier - origin
        deviations = shifted - self._sum(shifted, keepdim=True) / self._count
        squares = replace(self._rows, carrier=deviations).filled(0).square()
        correction = 1 if self._given.get("correction") is None else self._given["correction"]
        return self._sum(squares) / (self._count - correction).clamp(min=0)

    def std(self) -> Term:
        """As in torch, the gradient at 0 is 0."""
        variance = self.var()
        return torch.where(variance == 0, 0, variance).sqrt()


def _is_vector_norm(probe: Replay) -> bool:
    call = (probe.calls or [])[-1]
    return call.name == "linalg_vector_norm" and call.arguments.get("ord", 2) >= 0


def _extreme(dtype: torch.dtype, is_low: bool) -> float:
    if dtype.is_floating_point or dtype == torch.bool:
        return not is_low if dtype == torch.bool else -math.inf if is_low else math.inf
    return torch.iinfo(dtype).min if is_low else torch.iinfo(dtype).max


def _check_not_empty(trace: Trace, operation: Operation, rows: Rows) -> None:
    sizes = [int(dim != rows.axis) for dim in range(rows.carrier.example.dim())]
    rest = operation.with_terms(lambda _: _NO_ROWS)
    label = repr((rest.name, rest.args, rest.kwargs, sizes))
    action = functools.partial(_reduce_nothing, rest, sizes)
    runtime_checks.run_if(trace, ~rows.mask.flat.any(), action, [], label)


def _reduce_nothing(operation: Operation, sizes: list[int]) -> None:
    args, kwargs = torch.fx.node.map_aggregate(
        (operation.args, operation.kwargs),
        lambda value: torch.empty(sizes) if value is _NO_ROWS else value,
    )
    nodes.invoke(operation.target, args, kwargs)


def is_loss(operation: Operation) -> bool:
    name = operation.name
    return name in _LOSSES and operation.target is getattr(torch.nn.functional, name)


def loss(operation: Operation, mask: Mask, row_by_row: Callable[[Operation], Rows]) -> Operation:
    bound = inspect.signature(operation.target).bind(*operation.args, **operation.kwargs)
    bound.apply_defaults()
    named: dict[str, Any] = dict(bound.arguments)
    pair = [carried_by(named[name]) for name in ("input", "target")]
    are_rows = all(isinstance(rows, Rows) and not rows.axis for rows in pair)
    if not (are_rows and _is_regular(operation, named)):
        raise Refusal(f"`{operation.name}` takes masked rows in a way that is not supported")
    reduction = named["reduction"]
    if operation.name in _CLASS_LOSSES and not named["target"].example.is_floating_point():
        named["input"] = pair[0].filled(1)
        named["target"] = pair[1].filled(named["ignore_index"])
        dense = Operation(operation.target, (), named)
        is_reduced = reduction != "none"
        return dense if is_reduced else Rows(dense.add(), mask, pair[0].sites).stand_in()
    losses = row_by_row(Operation(operation.target, (), named | {"reduction": "none"}))
    if reduction == "none":
        return losses.stand_in()
    dtype = losses.carrier.example.dtype
    total = losses.filled(0).sum(dtype=torch.promote_types(dtype, _WIDE))
    count = mask.flat.sum().to(total.example.device, total.example.dtype)
    divisors = {
        "sum": count.new_ones(()),
        "batchmean": count,
        "mean": count * losses.carrier[0].numel(),
    }
    return Operation.call("to", total / divisors[reduction], dtype)


def _is_regular(operation: Operation, named: dict[str, Any]) -> bool:
    """Whether each row of the input goes with that row of the target, and with nothing else."""
    scores, target = named["input"].example, named["target"].example
    is_old_style = named.get("size_average") is not None or named.get("reduce") is not None
    weights = [named[name] for name in ("weight", "pos_weight") if named.get(name) is not None]
    if operation.name in _CLASS_LOSSES:
        return scores.dim() > 1 and not is_old_style and not any(map(carried_by, weights))
    is_weighted_mean = weights and not operation.name.startswith("binary")
    return (
        scores.dim() == target.dim()
        and not (is_old_style or is_weighted_mean)
        and all(carried_by(w) or w.example.dim() < scores.dim() for w in weights)
    )
