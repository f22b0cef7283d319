"""Lets an arm be the first to bind a variable. Dynamo calls no closure that has an empty cell."""

from __future__ import annotations

import contextlib
import dis
import types
from collections.abc import Iterator

from torch._dynamo import variables

from transpile.runtime._private import values
from transpile.runtime._private.trace import Trace
from transpile.runtime._private.values import Value


class _Unbound(variables.VariableTracker):
    """Any use of it is a graph break."""


def is_empty(trace: Trace, cell: Value) -> bool:
    stored = trace.output.side_effects.store_attr_mutations.get(cell, {}).get("cell_contents")
    return type(stored) is _Unbound or (stored is None and cell.pre_existing_contents is None)


@contextlib.contextmanager
def filled(trace: Trace) -> Iterator[None]:
    """For the site's arms."""
    stores, added = trace.output.side_effects.store_attr_mutations, []
    arms = (trace.tx.symbolic_locals.get(name) for name in ("then", "otherwise") if trace.entry)
    for code, cells in filter(None, (_closure_of(arm) for arm in arms if arm is not None)):
        for name, cell in zip(code.co_freevars, cells, strict=True):
            if cell not in stores and is_empty(trace, cell) and _binds(code, name):
                stores[cell] = {"cell_contents": _Unbound()}
                added.append(cell)
    yield
    for cell in added:
        del stores[cell]


def _closure_of(arm: Value) -> tuple[types.CodeType, list[Value]] | None:
    code, closure = values.code_of(arm), vars(arm.realize()).get("closure")
    return (code, closure.items) if code and closure else None


def _binds(code: types.CodeType, name: str) -> bool:
    inner = (one for one in code.co_consts if isinstance(one, types.CodeType))
    return any(_binds(one, name) for one in inner) or any(
        (step.opname, step.argval) == ("STORE_DEREF", name) for step in dis.get_instructions(code)
    )
