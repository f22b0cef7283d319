"""Operations on masked rows. Those that treat each row by itself can run on all rows.

Rows that are not chosen never reach a value, and no gradient that passes them leaves them.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from transpile.runtime import _audit, _cost, _masks, _operands, _reductions, _total
from transpile.runtime._numbers import COUNT_BITS
from transpile.runtime._private import nodes, terms
from transpile.runtime._private.nodes import Call, Replay
from transpile.runtime._private.terms import Operation, Term
from transpile.runtime._private.trace import Trace
from transpile.runtime._refusal import Refusal
from transpile.runtime._stand_ins import Mask, Number, Rows, Shape, carried_by, sites_of

PROBE = 10007
"""A count of rows that shows where they go in an operation: no other size is likely to be it."""

_RESHAPES = {"reshape", "view"}
# These keep rows apart if only their first operand has rows.
_LAYERS = {"conv1d", "conv2d", "conv3d", "embedding", "layer_norm", "linear", "one_hot", "rms_norm"}
_KEEP_ROWS = {
    *(
        "_to_copy",
        "_unsafe_view",
        "alias",
        "clone",
        "copy",
        "detach",
        "elu",
        "empty_like",
        "expand",
    ),
    *("fill", "floor_divide", "full_like", "gelu", "hardtanh", "isclose", "isin", "leaky_relu"),
    *("log_sigmoid_forward", "masked_fill", "mish", "ones_like", "permute", "softplus"),
    *("transpose", "unsqueeze", "view", "zero", "zeros_like"),
}


def rewrite(trace: Trace, operation: Operation) -> Operation:
    carried = [c for c in map(carried_by, operation.terms) if isinstance(c, Rows | Shape)]
    if (
        any(getattr(each, "is_nested", False) for each in carried)
        and operation.name not in _RESHAPES
    ):
        raise Refusal(f"masked rows under a new dimension go into `{operation.name}`")
    is_store = operation.target is operator.setitem and _is_rows(operation.args[2])
    if is_store and _masks.is_masked_index(operation.args[1]):
        return _masks.write_back(trace, operation, carried_by(operation.args[2]))
    if operation.target is operator.getitem and _masks.is_masked_index(operation.args[1]):
        return _masks.choose(trace, operation, frozenset(), carried[0].mask.is_dense).stand_in()
    if any(other.mask is not carried[0].mask for other in carried):
        raise Refusal("rows of two different masks meet")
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
        match operation.args:
            case (table, (None, index)) if operation.name == "getitem" and _is_rows(index):
                lookup = rewrite(self._trace, Operation.call(operator.getitem, table, index))
                return replace(carried_by(lookup.add()), is_nested=True).stand_in()  # type: ignore[no-any-return]
        if self._is_scatter():
            return self._scatter()
        if _reductions.is_loss(operation):
            return _reductions.loss(self._trace, operation, self._mask, self._row_by_row)
        probe = operation.replay(_probe)
        if probe.calls is None or (probe.result is None and operation.name != "setitem"):
            raise self._refusal()
        results = nodes.tensors_in(probe.result)
        if results and not any(map(_has_rows, results)):
            return _reductions.reduce(self._trace, operation, self._mask, probe)
        if not (all(map(_has_rows_first, results)) and self._keeps_rows_apart(probe)):
            raise self._refusal()
        if operation.name == "setitem":
            return self._with_numbers(operation.with_terms(_carrier))
        return self._row_by_row(operation).stand_in()

    def _refusal(self) -> Refusal:
        name = self._operation.name
        return Refusal(f"masked rows go into `{name}`, which needs to know how many there are")

    def _measure(self) -> Operation | None:
        """For `size`, `numel` and the items of a shape."""
        operation, first = self._operation, carried_by(self._operation.argument(0, "input"))
        if first is None or isinstance(first, Number):
            return None
        if operation.name == "size" and len(operation.args) == 1 and not operation.kwargs:
            return Shape(first.carrier, self._mask, self._sites).stand_in()
        if operation.name in {"numel", "nelement"}:
            count = self._mask.flat.sum() * first.carrier[0].numel()
            return Number(count, self._sites, COUNT_BITS).stand_in()
        if operation.name == "size" or (operation.name == "getitem" and isinstance(first, Shape)):
            if dim := operation.argument(1, "dim") % first.carrier.example.dim():
                return Operation.call(operator.getitem, first.carrier.size(), dim)
            return Number(self._mask.flat.sum(), self._sites, COUNT_BITS).stand_in()
        return None

    def _keeps_rows_apart(self, probe: Replay) -> bool:
        operation = self._operation
        if any(map(_audit.is_random, probe.calls or ())):
            return False
        is_product = operation.name == "matmul" and operation.args[0].example.dim() > 1
        if operation.name in _LAYERS or is_product:
            return [_is_rows(term) for term in operation.terms].count(True) == _is_rows(
                operation.args[0]
            )
        return all(map(_keeps_rows_apart, probe.calls or (), probe.results))

    def _row_by_row(self, operation: Operation) -> Rows:
        mask, dense = self._mask, operation.with_terms(_carrier)
        replay = dense.replay(_dense_example)
        if not mask.is_dense and _cost.is_heavy([replay]):
            raise Refusal("the work on masked rows is too heavy to do on all rows")
        failing = _audit.failing_calls(operation.name, replay.calls or [])
        harmless = _total.remedy(operation.name, failing) if failing else lambda _: None
        if harmless is None or replay.calls is None:
            raise Refusal(f"masked rows go into `{operation.name}`, which may fail on the others")
        shared = [t for t in operation.terms if terms.is_tensor(t) and not _is_rows(t)]
        has_gates = torch.is_grad_enabled() and any(t.example.requires_grad for t in shared)
        if not (has_gates or failing):
            result = self._with_numbers(operation.with_terms(_carrier)).add()
            return Rows(result, mask, self._sites)
        is_write = any(call.written for call in replay.calls) and operation.name != "getitem"
        safe = (_out_of_place(operation) if is_write else operation).with_terms(
            lambda term: self._made_safe(term, harmless, has_gates)
        )
        result = self._with_numbers(safe).add()
        if has_gates:
            result = _masks.filled(mask, result, 1)
        return Rows(
            _carrier(operation.args[0]).copy_(result) if is_write else result, mask, self._sites
        )

    def _made_safe(self, term: Term, harmless: _total.Harmless, has_gates: bool) -> Term:
        """An operand that the rows share gets the gradients of all, so those must be finite."""
        if _is_rows(term):
            value = harmless(_carrier(term))
            return _masks.filled(self._mask, _carrier(term), 1 if value is None else value)
        if not terms.is_tensor(term):
            return term
        is_used = self._mask.flat.any().to(term.example.device)
        if (value := harmless(term)) is not None:
            return torch.where(is_used, term, value)
        is_gated = has_gates and term.example.requires_grad
        return torch.where(is_used, term, term.detach()) if is_gated else term

    def _with_numbers(self, operation: Operation) -> Operation:
        has_numbers = any(map(carried_by, operation.terms))
        return _operands.rewrite(self._trace, operation) if has_numbers else operation

    def _is_scatter(self) -> bool:
        operation = self._operation
        is_write = operation.name in {"index_add", "index_add_", "setitem"}
        return is_write and not _is_rows(operation.args[0])

    def _scatter(self) -> Operation:
        """Writes by indices that are rows. The rows that are not chosen change nothing."""
        operation, mask = self._operation, self._mask
        if operation.replay(_probe).calls is None:
            raise self._refusal()
        if operation.name != "setitem":
            is_plain = operation.argument(1, "dim") == 0 and "alpha" not in operation.kwargs
            if not is_plain or sum(map(_is_rows, operation.terms)) != 2:
                raise self._refusal()
            return operation.with_terms(
                lambda term: _masks.filled(mask, _carrier(term), 0) if _is_rows(term) else term
            )
        tensor, index, value = operation.args
        first, *rest = index if isinstance(index, tuple) else [index]
        if not _is_rows(first) or first.example.dtype == torch.bool or first.example.dim() != 1:
            raise self._refusal()
        size, place = tensor.size(0), _carrier(first)
        # They go to a spare row. An index out of range must not land there too.
        place = torch.where(place < 0, place + size, torch.where(place < size, place, place + 1))
        place = torch.where(place < 0, size + 1, place)
        rest = [_masks.filled(mask, _carrier(p), 0) if _is_rows(p) else p for p in rest]
        padded, index = torch.cat([tensor, tensor[:1]]), (_masks.filled(mask, place, size), *rest)
        self._with_numbers(Operation.call(operator.setitem, padded, index, _carrier(value))).add()
        return Operation.call(operator.setitem, tensor, ..., padded[:-1])


def _is_rows(value: Any) -> bool:
    return isinstance(carried_by(value), Rows)


def _carrier(value: Any) -> Any:
    return carried_by(value).carrier if _is_rows(value) else value


def _dense_example(term: Term) -> Any:
    number = carried_by(term)
    return number.kind(1) if isinstance(number, Number) else term.example


def _probe(term: Term) -> Any:
    def with_probe_rows(value: Any) -> Any:
        if isinstance(value, tuple | list):
            return type(value)([with_probe_rows(item) for item in value])
        return value.new_empty(PROBE, *value.shape[1:])

    with nodes.faking():
        return with_probe_rows(_carrier(term).example) if _is_rows(term) else _dense_example(term)


def _has_rows(tensor: torch.Tensor) -> bool:
    return any(
        nodes.likely_size(size) % PROBE == 0 < nodes.likely_size(size) for size in tensor.shape
    )


def _has_rows_first(tensor: torch.Tensor) -> bool:
    sizes = list(map(nodes.likely_size, tensor.shape))
    return sizes[:1] == [PROBE] and PROBE not in sizes[1:]


def _keeps_rows_apart(call: Call, result: Any) -> bool:
    name = call.name.removesuffix("_")
    tensors = [t for t in nodes.tensors_in(list(call.arguments.values())) if _has_rows(t)]
    if not tensors or call.namespace == "prim":
        return True
    if not all(map(_has_rows_first, [*tensors, *nodes.tensors_in(result)])):
        return False
    if name in {"index", "index_select"}:
        return _is_lookup_within_rows(call)
    if torch.Tag.pointwise in call.tags or name in _KEEP_ROWS:
        return name != "isin" or not _has_rows(call.arguments.get("test_elements", tensors[0][:0]))
    dims = call.arguments.get("dim", call.arguments.get("dims", _DEFAULT_DIMS.get(name)))
    dims = [dims] if isinstance(dims, int) else dims
    rank = tensors[0].dim() + (name == "stack")
    return all(dim % rank for dim in dims or [0])


_DEFAULT_DIMS = {"sort": -1, "topk": -1}


def _is_lookup_within_rows(call: Call) -> bool:
    """Either the indices are rows and the table is not, or it is the other way round."""
    table = call.arguments["self"]
    indices = call.arguments.get("indices") or [call.arguments["index"]]
    if not _has_rows(table):
        return True
    skips_rows = indices[0] is None or call.arguments.get("dim", 0) % table.dim()
    return bool(skips_rows) and not any(map(_has_rows, nodes.tensors_in(indices)))


def _out_of_place(operation: Operation) -> Operation:
    target: Callable[..., Any] | str = operation.name.removesuffix("_")
    if operation.target is getattr(operator, operation.name, None):
        target = getattr(operator, operation.name.removeprefix("i"))
    elif not isinstance(operation.target, str):
        raise Refusal(f"`{operation.name}` writes to masked rows")
    return Operation(target, operation.args, operation.kwargs)
