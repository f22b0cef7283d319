"""Hooks at the opcodes that Dynamo answers from an operand's type, without adding an operation."""

from __future__ import annotations

import dis
import operator
import re
from collections.abc import Callable
from typing import Any

from transpile.runtime._private import hooks, values
from transpile.runtime._private.frames import RUNTIME_FOLDER
from transpile.runtime._private.trace import Trace
from transpile.runtime._private.values import Value

Replace = Callable[[Trace, Value], Value | None]
"""None leaves the operand to Dynamo."""

_TEST = re.compile(r"(POP_)?JUMP_(\w+_)?IF_(TRUE|FALSE)|UNARY_NOT|TO_BOOL")
_TEST_FOR_NONE = re.compile(r"POP_JUMP_(\w+_)?IF_(NOT_)?NONE")


def _opnames(pattern: str | re.Pattern[str]) -> list[str]:
    return [name for name in dis.opmap if re.fullmatch(pattern, name)]


def runtime_function(function: Value) -> str:
    """Its name, if it is one of ours."""
    code = values.code_of(function)
    return code.co_name if code and code.co_filename.startswith(RUNTIME_FOLDER) else ""


def builtin_among(function: Value, builtins: tuple[Any, ...]) -> Any:
    """Also one such as `sum`, for which Dynamo traces Python code of its own."""
    real = vars(function.realize()).get("fn")
    return values.builtin_among(function, builtins) or next(
        (b for b in builtins if b is real), None
    )


def _replace_top(trace: Trace, opnames: list[str], replace: Replace) -> None:
    def run(handle: Any, frame: Any, instruction: Any) -> None:
        frame.stack[-1] = replace(Trace(frame, is_site=False), frame.stack[-1]) or frame.stack[-1]
        handle(frame, instruction)

    hooks.around_opcodes(trace, opnames, run)


def replace_owners(trace: Trace, replace: Replace) -> None:
    """Offers `replace` each object whose attribute is loaded or stored, or that is iterated."""
    _replace_top(trace, _opnames("LOAD_(ATTR|METHOD)|STORE_ATTR|GET_ITER"), replace)


def replace_variables(trace: Trace, replace: Replace) -> None:
    """Offers `replace` each value that is loaded from a closure's cell."""

    def run(handle: Any, frame: Any, instruction: Any) -> None:
        handle(frame, instruction)
        frame.stack[-1] = replace(Trace(frame, is_site=False), frame.stack[-1]) or frame.stack[-1]

    hooks.around_opcodes(trace, ["LOAD_DEREF"], run)


def replace_tested(trace: Trace, replace: Replace) -> None:
    """Offers `replace` each object of which a frame needs only the truth."""
    _replace_top(trace, _opnames(_TEST), replace)


def replace_tests_for_none(trace: Trace, is_none: Replace) -> None:
    def compare(handle: Any, frame: Any, instruction: Any) -> None:
        at, pair = Trace(frame, is_site=False), frame.stack[-2:]
        for value, other in (pair, pair[::-1]):
            is_test = values.is_made_tensor(value) and values.type_of(other) is type(None)
            if is_test and (answer := is_none(at, value)):
                frame.stack[-2:] = [at.call(operator.not_, answer) if instruction.arg else answer]
                return
        handle(frame, instruction)

    def jump(handle: Any, frame: Any, instruction: Any) -> None:
        if (answer := is_none(Trace(frame, is_site=False), frame.stack[-1])) is None:
            handle(frame, instruction)
            return
        frame.stack[-1] = answer
        plain = instruction.opname.replace("NOT_NONE", "FALSE").replace("NONE", "TRUE")
        frame.dispatch_table[dis.opmap[plain]](frame, instruction)

    hooks.around_opcodes(trace, ["IS_OP"], compare)
    hooks.around_opcodes(trace, _opnames(_TEST_FOR_NONE), jump)


def replace_additions(trace: Trace, add: Callable[[Trace, Value, Value], bool]) -> None:
    """Offers `add` the operands of each `+=`. It says whether it has changed the first in place."""

    def run(handle: Any, frame: Any, instruction: Any) -> None:
        is_addition = instruction.opname != "BINARY_OP" or instruction.arg == _INPLACE_ADD
        if is_addition and add(Trace(frame, is_site=False), *frame.stack[-2:]):
            frame.pop()
        else:
            handle(frame, instruction)

    hooks.around_opcodes(trace, _opnames("BINARY_OP|INPLACE_ADD"), run)


_INPLACE_ADD = next(
    one.arg
    for one in dis.get_instructions(compile("a += b", "", "exec"))
    if re.match("BINARY|INPLACE", one.opname)
)
