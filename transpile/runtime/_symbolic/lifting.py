"""What `lift` does with the operation that follows it."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

import torch

from transpile.runtime._devices import syncs
from transpile.runtime._effects import guards, markers
from transpile.runtime._graph import traced_numbers, truth_values
from transpile.runtime._private import breaks, hooks, terms, values
from transpile.runtime._private.operators import EFFECT
from transpile.runtime._private.terms import Operation, Term
from transpile.runtime._private.trace import Trace
from transpile.runtime._private.values import Value
from transpile.runtime._prologue import slicing
from transpile.runtime._refusal import Refusal
from transpile.runtime._stand_ins import Number, Rows, carried_by, carried_in
from transpile.runtime._symbolic import arithmetic, dispatch, mask_indexing

MOST_LISTED = 64
"""How many numbers `tolist` may give. Each costs a few nodes."""


def prepare(trace: Trace) -> None:
    hooks.allow_buffer_assignment(trace)
    if issubclass(values.type_of(trace.argument("value")) or object, torch.nn.Module):
        breaks.serve(trace)


def apply(trace: Trace) -> Value | None:
    """Returns None where there is nothing to repair."""
    function, method = trace.argument("function"), values.as_immutable(trace.argument("method"))
    args = trace.items(trace.argument("args"))
    kwargs = {values.as_immutable(k): v for k, v in trace.entries(trace.argument("kwargs"))}
    if method:
        call = _Call(trace, method, [function, *args], kwargs)
        return call.run() if values.is_tensor(function) else None
    real = values.as_object(function)
    home = str(getattr(real, "__module__", None)).partition(".")[0]
    if home not in {"_operator", "builtins", "math", "torch"} or not callable(real):
        return None
    return _Call(trace, real, args, kwargs, function).run()


class _Call:
    def __init__(
        self,
        trace: Trace,
        target: Any,
        args: list[Value],
        kwargs: dict[str, Value],
        function: Value | None = None,
    ) -> None:
        self._trace, self._target, self._args, self._kwargs = trace, target, args, kwargs
        self._function, self._sites = function, frozenset([breaks.site_of(trace)])
        self._name = getattr(target, "__name__", target)
        self._is_dense = values.as_immutable(trace.argument("dense"))

    def run(self) -> Value | None:
        trace, target, given = self._trace, self._target, [*self._args, *self._kwargs.values()]
        is_quantifier = target in (any, all) and len(given) == 1
        if not (is_quantifier or any(map(values.holds_node, given))):
            return None
        dispatch.check_surroundings(trace)
        dispatch.begin(trace)
        if any(values.is_tensor(value) and not values.is_plain_tensor(value) for value in given):
            raise Refusal("an operand is of a tensor subclass")
        if is_quantifier:
            return self._quantified(given[0])
        if self._name in {"_check_tensor_all", "_check_tensor_all_with"} and not self._kwargs:
            return self._checked(self._args[self._name.endswith("with")])
        if target is pow and len(given) == 2 and not self._kwargs:
            return trace.call(operator.pow, *self._args)
        if target in (bool, float, int, round) or target is getattr(math, self._name, None):
            return self._on_numbers()
        return self._on_tensor() or self._as_written()

    def _as_written(self) -> Value:
        trace, args = self._trace, self._args
        function = self._function or trace.attribute(args[0], self._target)
        with dispatch.reading_operands(trace):
            return trace.call(function, *args[self._function is None :], **self._kwargs)

    def _checked(self, condition: Value) -> Value | None:
        if not values.is_tensor(condition) or values.example(condition).dtype != torch.bool:
            return None
        syncs.note_read(self._trace, values.node_of(condition))
        return guards.check_all(self._trace, self._function, self._args, condition)

    def _read(self, tensor: Term) -> Any:
        """A Python constant, or the term of a traced number."""
        if carried_by(tensor) or tensor.example.numel() != 1:
            raise Refusal("a tensor that is read as a number may not have exactly one element")
        constant = slicing.constant_value(self._trace, tensor.node)
        if constant is not None:
            return constant.item()
        return traced_numbers.read(self._trace, tensor, self._sites).stand_in().add()

    def _value(self, read: Any) -> Value:
        if isinstance(read, list):
            return self._trace.call(list, values.tuple_of(list(map(self._value, read))))
        if terms.is_term(read):
            return self._trace.run(carried_by(read).stand_in())
        return values.constant(read)

    def _on_numbers(self) -> Value | None:
        trace, target, args = self._trace, self._target, self._args
        has_tensor = any(map(values.is_tensor, args))
        if not (has_tensor or any(map(carried_in, args))) or self._kwargs:
            return None
        if has_tensor and target in (round, math.trunc):
            return None  # a tensor has no such method
        operands = [self._read(t) if terms.is_tensor(t) else t for t in map(trace.term, args)]
        operation = Operation(target, tuple(operands), {})
        if not any(map(carried_by, operands)):
            return values.constant(target(*operands))
        return trace.run(arithmetic.compute(trace, operation).stand_in())

    def _on_tensor(self) -> Value | None:
        trace, name, args = self._trace, self._name, self._args
        if not args or not values.is_tensor(args[0]):
            return None
        tensor = trace.term(args[0])
        if name in {"item", "is_nonzero"}:
            return self._value(self._read(tensor if name == "item" else tensor != 0))
        if name == "tolist":
            return self._value(self._listed(tensor))
        if name in {"allclose", "contains", "equal"}:
            return self._compared()
        rows = self._rows(tensor)
        return rows and trace.run(rows.stand_in())

    def _listed(self, tensor: Term) -> Any:
        if (constant := slicing.constant_value(self._trace, tensor.node)) is not None:
            return constant.tolist()
        count = tensor.example.numel()
        if type(count) is not int or count > MOST_LISTED:
            raise Refusal("`tolist` gives many numbers, or a dynamic count of them")
        if tensor.example.dim() == 0:
            return self._read(tensor)
        return [self._listed(tensor[index]) for index in range(tensor.example.shape[0])]

    def _compared(self) -> Value:
        trace, name, args = self._trace, self._name, self._args
        if name == "allclose":
            same = trace.emit("all", trace.call(torch.isclose, *args, **self._kwargs))
        elif name == "contains":
            trace.loses_frame = True
            same = trace.emit("any", trace.emit(operator.eq, *args))
        else:
            (other,) = [*args[1:], *self._kwargs.values()]
            masks = [getattr(carried_in(side), "mask", None) for side in (args[0], other)]
            if masks[0] is not masks[1]:
                raise Refusal("masked rows are compared with a tensor that may be of any length")
            if values.example(args[0]).shape != values.example(other).shape:
                return values.constant(False)
            same = trace.emit("all", trace.emit(torch.eq, args[0], other))
        return self._value(self._read(trace.term(same)))

    def _rows(self, tensor: Term) -> Rows | None:
        trace, name, sites = self._trace, self._name, self._sites
        if name == "getitem" and mask_indexing.is_masked_index(index := trace.term(self._args[1])):
            lookup = Operation.call(operator.getitem, tensor, index)
            return mask_indexing.choose(trace, lookup, sites, self._is_dense)
        if name not in {"masked_select", "nonzero", "unique", "unique_consecutive", "where"}:
            return None
        others = list(map(trace.term, self._args[1:]))
        named = {key: trace.term(value) for key, value in self._kwargs.items()}
        if name == "masked_select":
            (mask,) = [*others, *named.values()]
            pair = torch.broadcast_tensors(tensor, mask)
            whole = mask if mask.example.shape == tensor.example.shape else pair[1]
            lookup = Operation.call(operator.getitem, pair[0], whole)
            return mask_indexing.choose(trace, lookup, sites, False)
        if name == "where" and (others or named):
            return None
        if carried_by(tensor) or others:
            raise Refusal(f"`{name}` takes masked rows, or further arguments")
        if name in {"nonzero", "where"}:
            as_tuple = name == "where" or named.get("as_tuple", False)
            return mask_indexing.places(trace, tensor, sites, as_tuple) if self._is_dense else None
        options = [named.get(key) for key in ("return_inverse", "return_counts")]
        if any(options) or named.get("dim") is not None:
            raise Refusal(f"`{name}` gives more than the distinct items")
        return mask_indexing.distinct(trace, tensor.detach(), sites, is_sorted=name == "unique")

    def _quantified(self, iterable: Value) -> Value | None:
        """Python's `any` and `all`."""
        trace, is_any = self._trace, self._target is any
        if values.is_tensor(iterable):
            shape = values.example(iterable).shape
            if not shape or math.prod(shape[1:]) != 1:
                return None  # iterating it, or asking an item for its truth, raises
            return self._value(self._read(trace.term(trace.emit(self._name, iterable)).bool()))
        if values.type_of(iterable) not in (list, tuple) and not values.is_generator(iterable):
            return None
        reason = f"an item that `{self._name}` may not reach has side effects"
        with markers.harmlessly(trace, reason, may_advance=iterable) as arm:
            items = trace.items(iterable)
        if any(node.target is EFFECT for node in arm.nodes):
            raise Refusal(reason)
        truths = []
        for item in items:
            if truth_values.depends_on_tensor(item):
                trace.loses_frame |= values.is_generator(iterable)
                truths.append(trace.term(truth_values.truth_of(trace, item)))
            elif truth_values.static_truth(trace, item) is is_any:
                return values.constant(is_any)
        if not truths:
            return values.constant(not is_any)
        joined = functools.reduce(operator.or_ if is_any else operator.and_, truths)
        return trace.run(Number(joined, self._sites).stand_in())
