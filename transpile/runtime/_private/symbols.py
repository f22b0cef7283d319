"""Mends where Dynamo treats a symbolic number otherwise than Python treats a number."""

from __future__ import annotations

import contextlib
import enum
import functools
import operator
from typing import Any, NoReturn

import torch
from torch._dynamo import variables
from torch._dynamo.variables.lazy import LazySymNodeFormatString
from torch.fx.experimental.symbolic_shapes import (
    guard_int,
    guard_or_false,
    guard_or_true,
    has_free_unbacked_symbols,
)

from transpile.runtime._private import hooks, patches, values
from transpile.runtime._private.terms import Operation
from transpile.runtime._private.trace import Trace
from transpile.runtime._private.values import Value

_POWERS = operator.pow, operator.ipow, pow
_DIVISIONS = operator.floordiv, operator.ifloordiv, operator.mod, operator.imod
_MUTABLE = variables.ListVariable, variables.ConstDictVariable, variables.SetVariable


class _PendingText(variables.StringFormatVariable):
    def hash_impl(self, tx: Any) -> NoReturn:
        """Dynamo would hash it by identity, so that no lookup would find an equal key."""
        hooks.break_graph("text that is made from a value in the graph is used as a key")

    tp_hash_impl = hash_impl  # its name in newer releases


def _pending(trace: Trace, template: str, args: Any, kwargs: Any) -> Value:
    if trace.is_first("pending text"):
        for opname in ("COMPARE_OP", "CONTAINS_OP"):
            hooks.rewrite_operands(trace, opname, _without_pending_text)
    return _PendingText(template, args, kwargs)


def _without_pending_text(pair: list[Value]) -> list[Value]:
    """Dynamo takes it to differ from every string."""
    inside = list[Value]()
    variables.VariableTracker.visit(inside.append, pair)
    if any(type(value) is _PendingText for value in inside):
        hooks.break_graph("text that is made from a value in the graph is compared")
    return pair


def watch_formatting(trace: Trace) -> None:
    """Dynamo formats a number from a tensor only after the graph, which some code could tell."""
    create = patches.FORMAT.current

    def checked(*given: Any) -> Value:
        template, args, kwargs = given[-3:]  # Newer releases pass the frame first.
        text, inside = create(*given), list[Value]()
        if not isinstance(text, variables.StringFormatVariable):
            return text
        parts = [part for part in (*args, *kwargs.values()) if not values.is_made_symbol(part)]
        variables.VariableTracker.visit(inside.append, parts)
        symbols = [value.sym_num for value in inside if values.is_made_symbol(value)]
        may_change = any(type(value) in _MUTABLE for value in inside)
        if has_free_unbacked_symbols(symbols) or (symbols and may_change):
            hooks.break_graph(
                "a container of numbers from a tensor becomes text, and may change afterwards"
            )
        return _pending(trace, template, text.sym_args, text.sym_kwargs)

    if trace.is_first("formatting"):
        stack = contextlib.ExitStack()
        stack.enter_context(patches.FORMAT.replaced(staticmethod(checked)))
        trace.output.add_cleanup_hook(stack.close)


def watch_backed(trace: Trace) -> None:
    """For a trace with SymInts where the original may have had plain ints, in eager mode."""
    if trace.is_first("backed symbols"):
        watch_formatting(trace)
        hooks.replace_calls(trace, _call)
        hooks.before_opcode(trace, "BUILD_STRING", _build_string)
        hooks.rewrite_operands(trace, "CONTAINS_OP", _contained)
        hooks.rewrite_operands(trace, "COMPARE_OP", _compared)
        hooks.rewrite_operands(trace, "IS_OP", _identified)
        hooks.rewrite_operations(trace, _guard_operands, in_subgraphs=True)


def _guard_operands(_: Trace, operation: Operation) -> Operation:
    """Inductor would not raise for a divisor of 0, and sympy takes `(-1) ** n` to be negative."""
    is_division = operation.target in _DIVISIONS
    if not (is_division or operation.target in _POWERS) or len(operation.args) != 2:
        return operation
    left, right = (getattr(one, "example", one) for one in operation.args)
    if isinstance(right, torch.SymInt) and not has_free_unbacked_symbols(right):
        if is_division:
            guard_or_true(right != 0)
        elif isinstance(left, int | float | torch.SymInt) and guard_or_false(left < 0):
            return Operation.call(operation.target, operation.args[0], guard_int(right))
    return operation


def _is_backed(value: Value) -> bool:
    """For an operand that Dynamo is about to look at."""
    is_symbol = values.type_of(value) in (int, float, bool) and values.is_symbol(value)
    return is_symbol and not has_free_unbacked_symbols(value.sym_num)


def _specialized(value: Value) -> Value:
    return values.constant(value.evaluate_expr()) if _is_backed(value) else value


def _call(trace: Trace, function: Value, args: list[Value], kwargs: object) -> Value | None:
    """Dynamo breaks at `str`, which `ModuleList` calls, and errs at `max(n, 1.5)` and `round`."""
    callee = values.builtin_among(function, (max, min, round, str))
    if kwargs or not (callee and any(map(_is_backed, args))):
        return None
    kinds = set(map(values.type_of, args))
    if callee is str or (callee is round and kinds == {int}):
        return trace.call(function, *map(_specialized, args))
    if callee in (max, min) and kinds == {int, float}:
        beats = operator.gt if callee is max else operator.lt
        numbers = [values.example(v) if _is_backed(v) else values.as_immutable(v) for v in args]
        if not any(number is values.ABSENT for number in numbers):
            pairs = zip(numbers, args, strict=True)
            return functools.reduce(
                lambda best, new: new if beats(new[0], best[0]) else best, pairs
            )[1]
    return None


def _build_string(frame: Any, instruction: Any) -> None:
    """Dynamo specializes on a number in an f-string. A key needs that, but a sentence can wait."""

    def delayed(part: Value) -> Value:
        is_waiting = type(part) is variables.LazyVariableTracker and not part.is_realized()
        text = part.peek_value() if is_waiting else None
        if isinstance(text, LazySymNodeFormatString) and _is_backed(text.sym_node_var):
            return _pending(
                Trace(frame, is_site=False), text.fmt_var.value, [text.sym_node_var], {}
            )
        return part

    parts = frame.popn(instruction.arg)
    words = (part.value for part in parts if type(part) is variables.ConstantVariable)
    frame.push_many(list(map(delayed, parts)) if any(" " in word for word in words) else parts)


def _contained(pair: list[Value]) -> list[Value]:
    """For a constant, Dynamo looks only at the items that are constants too."""
    sought, box = (value.realize() for value in pair)
    if not issubclass(type(box), variables.BaseListVariable):
        return pair
    if type(box) is variables.RangeVariable:  # Dynamo would answer with 0 or 1.
        if not (type(values.as_immutable(sought)) is int and box.is_python_constant()):
            return pair
        is_inside = sought.as_python_constant() in box.as_python_constant()
        return [sought, values.tuple_of([sought] * is_inside)]
    if not sought.is_python_constant():
        return [_specialized(sought), box] if any(map(_is_member, box.items)) else pair
    inside, number = list[Value](), sought.as_python_constant()
    if isinstance(number, list | tuple):
        variables.VariableTracker.visit(inside.append, box.items)
    if any(map(_is_backed, inside)):
        hooks.break_graph("a list is searched for a sequence of numbers that change")
    symbols = [item.sym_num for item in box.items if _is_backed(item)]
    if symbols and isinstance(number, int | float):
        plain = int(number) if isinstance(number, int) else number
        if functools.reduce(operator.or_, (symbol == plain for symbol in symbols)):  # one guard
            return [sought, values.tuple_of([sought])]
    return pair


def _compared(pair: list[Value]) -> list[Value]:
    """Dynamo takes a SymInt to differ from every member of an `IntEnum`."""

    def as_int(value: Value) -> Value:
        is_member = _is_member(value)
        return values.constant(int(value.realize().as_python_constant())) if is_member else value

    is_mixed = any(map(_is_member, pair)) and any(map(_is_backed, pair))
    return list(map(as_int, pair)) if is_mixed else pair


def _is_member(value: Value) -> bool:
    return issubclass(values.type_of(value) or object, enum.IntEnum)


def _identified(pair: list[Value]) -> list[Value]:
    """Dynamo takes `flag is True` to be false, whatever a SymBool holds."""
    are_numbers = all(values.type_of(v) in (bool, int) for v in pair) and any(map(_is_backed, pair))
    return list(map(_specialized, pair)) if are_numbers else pair
