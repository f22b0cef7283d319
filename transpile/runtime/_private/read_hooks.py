"""Hooks at the points where Dynamo would break the graph to read a tensor."""

from __future__ import annotations

import contextlib
import dis
import operator
import re
from collections.abc import Callable
from typing import Any

from torch._dynamo import variables

from transpile.runtime._private import hooks, patches, values
from transpile.runtime._private.trace import Trace
from transpile.runtime._private.values import Value

_TEST = re.compile(r"(POP_)?JUMP_(\w+_)?IF_(TRUE|FALSE)(_OR_POP)?|UNARY_NOT|TO_BOOL")


def replace_truths(trace: Trace, replace: Callable[[Trace, Value], Value | None]) -> None:
    """Offers `replace` each value in the graph whose truth a frame asks for. None leaves it."""

    def test(handle: Any, frame: Any, instruction: Any) -> None:
        value, truth = frame.stack[-1].realize(), None
        if isinstance(
            value, variables.TensorVariable | variables.SymNodeVariable
        ) and not _is_plain_assert(frame):
            at = Trace(frame, is_site=False)
            at.loses_frame = instruction.opname == "UNARY_NOT"
            truth = replace(at, value)
        depth = len(frame.stack)
        frame.stack[-1] = truth or value
        handle(frame, instruction)
        if truth and instruction.opname.endswith("OR_POP") and len(frame.stack) == depth:
            frame.stack[-1] = value

    hooks.around_opcodes(trace, list(filter(_TEST.fullmatch, dis.opmap)), test)


def replace_items(trace: Trace, replace: Callable[[Trace, Value], Value | None]) -> None:
    """Offers `replace` each tensor in two lists or tuples that are compared for equality."""

    def with_items(value: Value) -> Value:
        if type(value) not in (variables.ListVariable, variables.TupleVariable):
            return value
        at = Trace(trace.output.current_tx, is_site=False)
        items = [(values.is_made_tensor(one) and replace(at, one)) or one for one in value.items]
        is_same = all(map(operator.is_, items, value.items))
        return value if is_same else at.call(values.type_of(value), values.tuple_of(items))

    def compare(frame: Any, instruction: Any) -> None:
        pair = frame.stack[-2:]
        are_sequences = all(issubclass(type(one), variables.BaseListVariable) for one in pair)
        if are_sequences and instruction.argval in ("==", "!="):  # `<` gives an item's own answer
            frame.stack[-2:] = map(with_items, pair)

    hooks.before_opcode(trace, "COMPARE_OP", compare)


def replace_bounds(trace: Trace, replace: Callable[[Trace, Value], Value | None]) -> None:
    """Offers `replace` each scalar of NumPy that becomes a bound of a slice."""

    def build(frame: Any, instruction: Any) -> None:
        count = instruction.argval if instruction.opname == "BUILD_SLICE" else 2
        for at in range(-count, 0):
            if values.is_array(bound := frame.stack[at]) and not values.example(bound).dim():
                frame.stack[at] = replace(Trace(frame, is_site=False), bound) or bound

    for opname in dis.opmap.keys() & {"BINARY_SLICE", "BUILD_SLICE", "STORE_SLICE"}:
        hooks.before_opcode(trace, opname, build)


def _is_plain_assert(frame: Any) -> bool:
    """Dynamo takes one with no message, or a constant one, into the graph."""
    following = frame.instructions[frame.instruction_pointer :][:4]
    names = [one.opname for one in following if one.opname not in ("NOT_TAKEN", "PRECALL")]
    return frame.current_instruction.opname.endswith("IF_TRUE") and (
        names[:1] in (["LOAD_ASSERTION_ERROR"], ["LOAD_COMMON_CONSTANT"])
        and (names[1] == "RAISE_VARARGS" or names[1:3] == ["LOAD_CONST", "CALL"])
    )


def replace_methods(trace: Trace, replace: Callable[[Trace, Value, str], Value | None]) -> None:
    """Offers `replace` each `item` and `tolist`, through which Dynamo makes all conversions."""

    call = patches.TENSOR_METHOD.current

    def call_method(tensor: Value, tx: Any, name: str, args: Any, kwargs: Any) -> Value:
        is_read = name in ("item", "tolist") and not (args or kwargs)
        if is_read and tx.output is trace.output and not tx.output.should_exit:
            at = Trace(tx, is_site=False)
            at.loses_frame = tx.current_instruction.opname == "BUILD_SLICE"  # it cannot resume
            if made := replace(at, tensor, name):
                return made
        return call(tensor, tx, name, args, kwargs)

    stack = contextlib.ExitStack()
    stack.enter_context(patches.TENSOR_METHOD.replaced(call_method))
    trace.output.add_cleanup_hook(stack.close)
