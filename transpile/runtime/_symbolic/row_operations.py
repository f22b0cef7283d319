"""Operations on masked rows. Those that treat each row by itself can run on all rows.

Rows that are not chosen never reach a value, and no gradient that passes them leaves them.
"""

from __future__ import annotations

import operator
from typing import Any

import torch

from transpile.runtime._graph.traced_numbers import COUNT_BITS
from transpile.runtime._operators import audit, costs, mutations, safe_operands
from transpile.runtime._private import nodes, replays, terms
from transpile.runtime._private.terms import Operation, Term
from transpile.runtime._private.trace import Trace
from transpile.runtime._refusal import Refusal
from transpile.runtime._stand_ins import Mask, Number, Rows, Shape, carried_by, example_of, sites_of
from transpile.runtime._symbolic import (
    mask_indexing,
    row_independence,
    row_reductions,
    type_promotion,
)


def rewrite(trace: Trace, operation: Operation) -> Operation:
    carried = [c for c in map(carried_by, operation.terms) if isinstance(c, Rows | Shape)]
    is_store = operation.target is operator.setitem and _is_rows(operation.args[2])
    if is_store and mask_indexing.is_masked_index(operation.args[1]):
        return mask_indexing.write_back(trace, operation, carried_by(operation.args[2]))
    if operation.target is operator.getitem and mask_indexing.is_masked_index(operation.args[1]):
        rows = mask_indexing.choose(trace, operation, frozenset(), carried[0].mask.is_dense)
        return rows.stand_in()
    if any(other.mask is not carried[0].mask for other in carried):
        raise Refusal("rows of two different masks are combined")
    return _Rewrite(trace, operation, carried[0].mask).run()


class _Rewrite:
    def __init__(self, trace: Trace, operation: Operation, mask: Mask) -> None:
        self._trace, self._operation, self._mask = trace, operation, mask
        self._sites = sites_of(operation)

    def run(self) -> Operation:
        operation = self._operation
        if measure := self._measure():
            return measure
        if any(isinstance(carried_by(term), Shape) for term in operation.terms):
            raise self._refusal()
        if self._is_scatter():
            return self._scatter()
        if row_reductions.is_loss(operation):
            return row_reductions.loss(operation, self._mask, self._row_by_row)
        if operation.name == "setitem" and mask_indexing.is_masked_index(operation.args[1]):
            return self._fill()
        probe = row_independence.replay(operation)
        if probe.calls is None or (probe.result is None and operation.name != "setitem"):
            raise self._refusal()
        results = nodes.tensors_in(probe.result)
        if results and not any(map(row_independence.has_rows, results)):
            return row_reductions.reduce(self._trace, operation, probe)
        if not row_independence.keeps_rows_apart(operation, probe):
            raise self._refusal()
        if operation.name == "setitem":
            if _needs_gradient(operation.args[2]) and not _is_rows(operation.args[2]):
                raise Refusal("a tensor with gradients is stored in all masked rows")
            return self._with_numbers(operation.with_terms(_carrier))
        if (axis := row_independence.axis_of(results)) is None:
            raise self._refusal()
        return self._row_by_row(operation, axis).stand_in()

    def _refusal(self) -> Refusal:
        name = self._operation.name
        return Refusal(f"masked rows go into `{name}`, which needs to know how many there are")

    def _measure(self) -> Operation | None:
        """For `size`, `numel` and the items of a shape."""
        operation, first = self._operation, carried_by(self._operation.argument(0, "input"))
        if first is None or isinstance(first, Number):
            return None
        if operation.name == "size" and len(operation.args) == 1 and not operation.kwargs:
            return Shape(first.carrier, self._mask, self._sites, first.axis).stand_in()
        if operation.name in {"numel", "nelement"}:
            count = self._mask.flat.sum() * first.carrier.select(first.axis, 0).numel()
            return Number(count, self._sites, COUNT_BITS).stand_in()
        if operation.name == "size" or (operation.name == "getitem" and isinstance(first, Shape)):
            dim = operation.argument(1, "dim") % first.carrier.example.dim()
            if dim != first.axis:
                return Operation.call(operator.getitem, first.carrier.size(), dim)
            return Number(self._mask.flat.sum(), self._sites, COUNT_BITS).stand_in()
        return None

    def _fill(self) -> Operation:
        """For `rows[rows > limit] = value`."""
        rows, flags, value = self._operation.args
        is_scalar = not terms.is_tensor(value) or value.example.dim() == 0
        if not (_is_rows(flags) and is_scalar) or carried_by(rows).axis != carried_by(flags).axis:
            raise self._refusal()
        chosen = carried_by(flags).filled(False)
        return self._with_numbers(Operation.call(operator.setitem, _carrier(rows), chosen, value))

    def _row_by_row(self, operation: Operation, axis: int = 0) -> Rows:
        def as_rows(result: Term) -> Rows:
            return Rows(result, self._mask, self._sites, axis)

        dense = operation.with_terms(_carrier)
        replay = dense.replay(example_of)
        if not self._mask.is_dense and costs.share_of_limit([replay]) > 1:
            raise Refusal("the work on masked rows is too heavy to do on all rows")
        if torch.is_grad_enabled() and any(map(_gradient_shows_rows, replay.calls or [])):
            raise Refusal(f"the gradient of `{operation.name}` is sparse, or counts its rows")
        failing = audit.failing_calls(operation.name, replay.calls or [])
        given = nodes.tensors_in(list(map(example_of, dense.terms)))
        harmless = (
            safe_operands.remedy(operation.name, failing, given) if failing else lambda _: None
        )
        if harmless is None or replay.calls is None:
            raise Refusal(f"masked rows go into `{operation.name}`, which may fail on the others")
        shared = [term for term in operation.terms if not _is_rows(term)]
        has_gates = torch.is_grad_enabled() and any(map(_needs_gradient, shared))
        if not (has_gates or failing):
            return as_rows(self._with_numbers(dense).add())
        is_write = any(call.written for call in replay.calls)
        safe = (_out_of_place(operation) if is_write else operation).with_terms(
            lambda term: self._made_safe(term, harmless, has_gates)
        )
        result = self._with_numbers(safe).add()
        if has_gates:
            result = as_rows(result).filled(1)
        return as_rows(_carrier(operation.args[0]).copy_(result) if is_write else result)

    def _made_safe(self, term: Term, harmless: safe_operands.Harmless, has_gates: bool) -> Term:
        """An operand that the rows share gets the gradients of all, so those must be finite."""
        if _is_rows(term):
            value = harmless(_carrier(term))
            return carried_by(term).filled(1 if value is None else value)
        if not terms.is_tensor(term):
            number = carried_by(term)
            if number and (_needs_gradient(term) or harmless(number.carrier) is not None):
                raise Refusal("masked rows take a traced number that may fail or has gradients")
            return term
        is_used = self._mask.flat.any().to(term.example.device)
        if (value := harmless(term)) is not None:
            return torch.where(is_used, term, value)
        is_gated = has_gates and term.example.requires_grad
        return torch.where(is_used, term, term.detach()) if is_gated else term

    def _with_numbers(self, operation: Operation) -> Operation:
        has_numbers = any(map(carried_by, operation.terms))
        return type_promotion.rewrite(self._trace, operation) if has_numbers else operation

    def _is_scatter(self) -> bool:
        operation = self._operation
        is_write = operation.name in {"index_add", "index_add_", "setitem"}
        return is_write and not _is_rows(operation.args[0])

    def _scatter(self) -> Operation:
        """Writes by indices that are rows. The rows that are not chosen change nothing."""
        operation, mask = self._operation, self._mask
        is_first = all(carried_by(term).axis == 0 for term in operation.terms if _is_rows(term))
        if row_independence.replay(operation).calls is None or not is_first:
            raise self._refusal()
        if operation.name != "setitem":
            is_plain = operation.argument(1, "dim") == 0 and "alpha" not in operation.kwargs
            if not is_plain or sum(map(_is_rows, operation.terms)) != 2:
                raise self._refusal()
            return operation.with_terms(
                lambda term: carried_by(term).filled(0) if _is_rows(term) else term
            )
        tensor, index, value = operation.args
        first, *rest = index if isinstance(index, tuple) else [index]
        if not _is_rows(first) or first.example.dtype == torch.bool or first.example.dim() != 1:
            raise self._refusal()
        size, place = tensor.size(0), _carrier(first)
        # They go to a spare row. An index out of range must not land there too.
        place = torch.where(place < 0, place + size, torch.where(place < size, place, place + 1))
        place = torch.where(place < 0, size + 1, place)
        rest = [carried_by(p).filled(0) if _is_rows(p) else p for p in rest]
        padded = torch.cat([tensor, tensor[:1]])
        index = Rows(place, mask, self._sites).filled(size), *rest
        self._with_numbers(Operation.call(operator.setitem, padded, index, _carrier(value))).add()
        return Operation.call(operator.setitem, tensor, ..., padded[:-1])


def _gradient_shows_rows(call: replays.Call) -> bool:
    """Whether a row would leave a mark on a table's gradient, even if its own were zero."""
    table = call.arguments.get("weight", call.arguments.get("self"))
    asks = any(map(call.arguments.get, ("scale_grad_by_freq", "sparse", "sparse_grad")))
    return asks and getattr(table, "requires_grad", False)


def _is_rows(value: Any) -> bool:
    return isinstance(carried_by(value), Rows)


def _carrier(value: Any) -> Any:
    return carried_by(value).carrier if _is_rows(value) else value


def _needs_gradient(value: Any) -> bool:
    held = getattr(carried_by(value), "carrier", value)
    return terms.is_tensor(held) and held.example.requires_grad


def _out_of_place(operation: Operation) -> Operation:
    is_method = isinstance(operation.target, str)
    if not (is_method or operation.target in mutations.AUGMENTED):
        raise Refusal(f"`{operation.name}` writes to masked rows")
    target = (
        operation.name.removesuffix("_") if is_method else mutations.AUGMENTED[operation.target]
    )
    return Operation(target, operation.args, operation.kwargs)
