"""Clears dead closure cells: variables that only arms have captured, after their last use.

Dynamo keeps every captured variable alive past the end of a graph. Such an output is sent a zero
gradient, which can turn into NaN where the original, with a plain local, had no output at all.
"""

from __future__ import annotations

import types
from typing import Any

from torch._dynamo import variables
from torch.utils.weak import WeakIdKeyDictionary

from transpile.runtime._private import patches, releases, surroundings, values
from transpile.runtime._private.trace import Trace
from transpile.runtime._private.values import Value

_RUN_AT_ONCE = {"<dictcomp>", "<listcomp>", "<setcomp>"}
_arms = WeakIdKeyDictionary()
"""The code of functions that were handed to the runtime, which calls them at once or never."""


def note_arm(trace: Trace, function: Value) -> None:
    if (code := values.code_of(function)) is None:
        return
    _arms[code] = True

    def end_graph(end: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
        if tx is trace.output.root_tx:
            _clear_dead_cells(trace, tx)
        return end(tx, *args, **kwargs)

    if trace.is_first("cells"):
        patches.END_GRAPH.wrap(trace.output, end_graph)


def _clear_dead_cells(trace: Trace, tx: Any) -> None:
    function, effects = surroundings.root_code(trace), trace.output.side_effects
    rest = tx.instructions[tx.indexof[tx.current_instruction] :]
    has_ended = tx.current_instruction.opname.startswith("RETURN_")
    if not has_ended and tx.maybe_has_backedge():
        return
    needed = set() if has_ended else {name for step in rest for name in _names_in(step)}

    def note_captures(value: Value) -> None:
        if isinstance(value, variables.functions.BaseUserFunctionVariable):
            needed.update(getattr(values.code_of(value), "co_freevars", ()))

    held = [value for name, value in tx.symbolic_locals.items() if name in needed]
    releases.visit(note_captures, [tx.stack, held], effects)
    for name in set(function.co_cellvars) - needed:
        cell = tx.symbolic_locals.get(name)
        if cell in effects.store_attr_mutations and _only_arms_capture(function, name):
            effects.store_cell(cell, values.constant(None))


def _names_in(instruction: Any) -> tuple[object, ...]:
    """From Python 3.13, one instruction may name two variables."""
    named = instruction.argval
    return named if isinstance(named, tuple) and "FAST" in instruction.opname else (str(named),)


def _only_arms_capture(code: types.CodeType, name: str) -> bool:
    inner = (c for c in code.co_consts if isinstance(c, types.CodeType) and name in c.co_freevars)
    return all(
        (nested in _arms or nested.co_name in _RUN_AT_ONCE) and _only_arms_capture(nested, name)
        for nested in inner
    )
