"""Makes a refused `where` cost what the original `if` did.

A break at the call would run the arm apart from the code after it. So the graph ends just before
the call, the condition becomes a Python bool, and Dynamo resumes at that same call.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch._dynamo import variables
from torch._dynamo.bytecode_transformation import create_call_function
from torch._dynamo.symbolic_convert import ReturnValueOp

from transpile.runtime._private import patches, surroundings
from transpile.runtime._private.trace import Trace
from transpile.runtime._private.values import Value

# How many entries lie on the stack above the arguments.
_CALLS = {"CALL": 0, "CALL_KW": 1, "CALL_FUNCTION": 0, "CALL_FUNCTION_KW": 1}
_BEFORE_CALL = {"PRECALL", "KW_NAMES", "EXTENDED_ARG"}


def before_call(trace: Trace, condition_for: Callable[[Trace, Value], Value]) -> None:
    """If the site's call ends the graph, the graph is to end ahead of it.

    `condition_for` gives the tensor that stands for the call's first argument.
    """
    root, log = trace.output.root_tx, trace.tx.speculation_log
    call = root.current_instruction
    entries = [entry for entry in log.entries[: log.index] if _is_for(entry, root)]
    if surroundings.caller(trace) is not root or call.opname not in _CALLS or not entries:
        return
    entry = entries[-1]

    def failed(tx: Any) -> bool:
        if not type(entry).failed(entry, tx):
            return False
        first = -tx.current_instruction.arg - _CALLS[tx.current_instruction.opname]
        tx.stack[first] = _Truth(condition_for(Trace(tx, is_site=False), tx.stack[first].realize()))
        index = tx.instruction_pointer - 1
        while tx.instructions[index - 1].opname in _BEFORE_CALL:
            index -= 1
        layout = tx.output.compile_subgraph(tx, reason=entry.reason)
        tx.output.add_output_instructions(tx.create_call_resume_at(tx.instructions[index], layout))
        raise ReturnValueOp

    patches.HAS_FAILED.set(entry, failed)


def _is_for(entry: Any, tx: Any) -> bool:
    place = tx.f_code.co_filename, tx.lineno, tx.instruction_pointer - 1
    return (entry.filename, entry.lineno, entry.instruction_pointer) == place


class _Truth(variables.VariableTracker):
    """Leaves the graph as `bool(condition)`."""

    def __init__(self, condition: Value) -> None:
        super().__init__()
        self.condition = condition

    def python_type(self) -> type:
        return bool

    def reconstruct(self, codegen: Any) -> None:
        codegen.add_push_null(lambda: codegen.load_import_from("builtins", "bool"))
        codegen(self.condition)
        codegen.extend_output(create_call_function(1, False))
