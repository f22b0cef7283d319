"""Reductions over masked rows. The other rows are filled with a value that changes nothing."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import torch

from transpile.runtime import _checks, _masks
from transpile.runtime._private import nodes
from transpile.runtime._private.nodes import Replay
from transpile.runtime._private.terms import Operation, Term
from transpile.runtime._private.trace import Trace
from transpile.runtime._refusal import Refusal
from transpile.runtime._stand_ins import Mask, Rows, carried_by

_NEUTRAL = {
    **dict.fromkeys(("any", "count_nonzero", "nansum", "sum"), 0),
    **{"all": 1, "prod": 1, "logsumexp": -math.inf, "nanmean": math.nan},
}
_CLASS_LOSSES = {"cross_entropy", "nll_loss"}
_LOSSES = {
    *("binary_cross_entropy", "binary_cross_entropy_with_logits", "huber_loss", "kl_div"),
    *("l1_loss", "mse_loss", "smooth_l1_loss", "soft_margin_loss", *_CLASS_LOSSES),
}


def reduce(trace: Trace, operation: Operation, mask: Mask, probe: Replay) -> Operation:
    """`probe` is a replay of `operation` in whose result the rows are gone."""
    name, (first, *others) = operation.name, operation.terms
    refusal = Refusal(f"masked rows go into `{name}`, which needs to know which there are")
    if others or not probe.calls or not torch.is_tensor(probe.result):
        raise refusal
    rows, arguments = carried_by(first).carrier, probe.calls[-1].arguments

    def on(tensor: Term) -> Operation:
        return operation.with_terms(lambda _: tensor)

    if name in _NEUTRAL and (rows.example.is_floating_point() or _NEUTRAL[name] in (0, 1)):
        return on(_masks.filled(mask, rows, _NEUTRAL[name]))
    if name in {"norm", "linalg_vector_norm", "linalg_norm"} and _is_vector_norm(probe):
        return on(_masks.filled(mask, rows, 0))
    if name in {"amax", "amin", "max", "min"}:
        _check_not_empty(trace, operation, mask)
        return on(_masks.filled(mask, rows, _extreme(rows.example.dtype, is_low="max" in name)))
    if name not in {"mean", "std", "var"} or not rows.example.is_floating_point():
        raise refusal
    # The result on all rows is scaled up, so half precision would lose digits.
    wide = rows.to(torch.promote_types(rows.example.dtype, torch.float32))
    if name == "mean":
        return _scaled(on(_masks.filled(mask, wide, 0)).add(), 1 / _share(mask), probe.result.dtype)
    dims = arguments.get("dim") or list(range(rows.example.dim()))
    mean = _masks.filled(mask, wide, 0).mean(dims, keepdim=True) / _share(mask).to(
        wide.example.dtype
    )
    spread = getattr(_masks.filled(mask, wide, mean), name)(
        dims, correction=0, keepdim=arguments.get("keepdim", False)
    )
    items = math.prod((rows.size(dim) for dim in dims), start=1)
    correction = 1 if arguments.get("correction") is None else arguments["correction"]
    count = (_share(mask) * items).round()
    factor = items / (count - correction).clamp(min=0)
    return _scaled(spread, factor if name == "var" else factor.sqrt(), probe.result.dtype)


def _share(mask: Mask) -> Term:
    return mask.flat.sum().to(torch.float64) / mask.flat.numel()


def _scaled(tensor: Term, factor: Term, dtype: torch.dtype) -> Operation:
    return Operation.call("to", tensor * factor.to(tensor.example.device), dtype)


def _is_vector_norm(probe: Replay) -> bool:
    call = (probe.calls or [])[-1]
    return call.name == "linalg_vector_norm" and call.arguments.get("ord", 2) >= 0


def _extreme(dtype: torch.dtype, is_low: bool) -> float:
    if dtype.is_floating_point or dtype == torch.bool:
        return not is_low if dtype == torch.bool else -math.inf if is_low else math.inf
    return torch.iinfo(dtype).min if is_low else torch.iinfo(dtype).max


def _check_not_empty(trace: Trace, operation: Operation, mask: Mask) -> None:
    rank = carried_by(operation.terms[0]).carrier.example.dim()
    rest = operation.with_terms(lambda _: _NO_ROWS)
    action = functools.partial(_reduce_nothing, rest, rank)
    _checks.run_if(
        trace, ~mask.flat.any(), action, [], repr((rest.name, rest.args, rest.kwargs, rank))
    )


_NO_ROWS = "no rows"


def _reduce_nothing(operation: Operation, rank: int) -> None:
    empty = torch.empty(0, *[1] * (rank - 1))
    args, kwargs = torch.fx.node.map_aggregate(
        (operation.args, operation.kwargs), lambda value: empty if value is _NO_ROWS else value
    )
    nodes.invoke(operation.target, args, kwargs)


def is_loss(operation: Operation) -> bool:
    name = operation.name
    return name in _LOSSES and operation.target is getattr(torch.nn.functional, name)


def loss(
    trace: Trace, operation: Operation, mask: Mask, row_by_row: Callable[[Operation], Rows]
) -> Operation:
    bound = inspect.signature(operation.target).bind(*operation.args, **operation.kwargs)
    bound.apply_defaults()
    named: dict[str, Any] = dict(bound.arguments)
    pair = [carried_by(named[name]) for name in ("input", "target")]
    if not all(isinstance(rows, Rows) for rows in pair) or not _is_regular(operation, named):
        raise Refusal(f"`{operation.name}` takes masked rows in a way that is not supported")
    reduction = named["reduction"]
    if operation.name in _CLASS_LOSSES and not named["target"].example.is_floating_point():
        named["input"] = _masks.filled(mask, pair[0].carrier, 1)
        named["target"] = _masks.filled(mask, pair[1].carrier, named["ignore_index"])
        dense = Operation(operation.target, (), named)
        is_reduced = reduction != "none"
        return dense if is_reduced else Rows(dense.add(), mask, pair[0].sites).stand_in()
    losses = row_by_row(Operation(operation.target, (), named | {"reduction": "none"}))
    if reduction == "none":
        return losses.stand_in()
    dtype = losses.carrier.example.dtype
    total = _masks.filled(mask, losses.carrier, 0).sum(
        dtype=torch.promote_types(dtype, torch.float32)
    )
    count = mask.flat.sum().to(torch.float64)
    divisors = {
        "sum": count.new_ones(()),
        "batchmean": count,
        "mean": count * losses.carrier[0].numel(),
    }
    return _scaled(total, 1 / divisors[reduction], dtype)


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
