"""Where the rows that a mask or `unique` selects end up."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

from transpile.analysis import vocabulary as known
from transpile.analysis.constructs import scalar_reads
from transpile.analysis.constructs.uses import End, Use, follow, method_call
from transpile.analysis.facts import FunctionFacts
from transpile.analysis.python.lift_calls import Callee, callee_of
from transpile.analysis.python.syntax import counted_by, indices_of, keyword_of
from transpile.analysis.tensors.usage import ARRAY_PACKAGES

_LOSS = re.compile(r"loss|criterion|cross_entropy|kl_div", re.I)
_TO_PYTHON = {"item", "numpy", "tolist"}
_COLLECTS = {"append", "extend", "insert"}
_Found = Iterator[End | Use | ast.expr]


def uses_of(facts: FunctionFacts, rows: ast.expr) -> list[Use]:
    """A reduction and a write through a mask are both `COMPUTED`."""
    return follow(facts, rows, _step)


def reductions_and_writes(facts: FunctionFacts, rows: ast.expr) -> list[ast.AST]:
    """What is reduced, and the targets that are written."""
    return [use.node for use in uses_of(facts, rows) if use.end is End.COMPUTED]


def _step(facts: FunctionFacts, value: ast.expr, parent: ast.AST) -> _Found:
    if isinstance(value, ast.Subscript) and isinstance(value.ctx, ast.Store):
        provenance = facts.provenance
        is_masked = provenance.mask_in(value) or any(map(provenance.may_be_mask, indices_of(value)))
        yield End.COMPUTED if is_masked else End.STORED
        return
    match parent:
        case ast.BinOp(op=ast.MatMult(), right=right) if value is right:
            yield End.MULTIPLIED
        case ast.BinOp() | ast.Compare():
            yield parent
        case ast.Subscript(rows) if value is rows:
            first = indices_of(parent)[0]
            keeps_rows = ast.unparse(first) in (":", "...") and isinstance(parent.ctx, ast.Load)
            yield parent if keeps_rows else End.REARRANGED
        case ast.Subscript(ctx=context):
            yield parent if isinstance(context, ast.Load) else End.REARRANGED
        case ast.For() | ast.comprehension():
            yield End.LOOP
        case ast.FormattedValue():
            yield End.TEXT
        case ast.Attribute():
            call = method_call(facts, parent)
            yield from _call(facts, value, call) if call else _attribute(facts, parent)
        case ast.Call():
            yield from _call(facts, value, parent)


def _attribute(facts: FunctionFacts, attribute: ast.Attribute) -> _Found:
    lookup = facts.def_use.parents[attribute]
    if attribute.attr == "shape":
        if not isinstance(lookup, ast.Subscript):
            yield End.SIZE
        elif counted_by(lookup):
            yield from scalar_reads.uses_of(facts, lookup)
    elif attribute.attr not in known.METADATA_ATTRIBUTES:
        yield End.REARRANGED if attribute.attr in ("T", "mT") else attribute


def _call(facts: FunctionFacts, rows: ast.expr, call: ast.Call) -> _Found:
    callee = callee_of(facts.scope, call)
    name, full_name = callee.name, callee.full_name
    if counted_by(call):
        yield from scalar_reads.uses_of(facts, call)
    elif name in known.METADATA_METHODS or full_name == "isinstance":
        return
    elif full_name.startswith(ARRAY_PACKAGES) or name in _TO_PYTHON:
        yield End.FOREIGN if name == "numpy" or full_name else End.REARRANGED
    elif _keeps_rows_apart(callee, call, rows):
        yield call
    elif name in known.REARRANGES or full_name in ("enumerate", "list", "set", "tuple", "zip"):
        yield End.REARRANGED
    elif name in known.MATRIX_PRODUCTS:
        yield End.MULTIPLIED
    elif name in _COLLECTS:
        yield End.STORED
    elif name in known.FULL_REDUCTIONS and (callee.is_torch or name in ("all", "any")):
        yield End.COMPUTED if _reduces_rows(callee, call) else call
    elif _LOSS.search(name) and not name[:1].isupper():
        reduction = keyword_of(call, "reduction")
        is_reduced = getattr(reduction, "value", None) != "none" and "ctc" not in name
        yield End.COMPUTED if is_reduced else call
    else:
        yield call


def _keeps_rows_apart(callee: Callee, call: ast.Call, rows: ast.expr) -> bool:
    """For the operations that may also mix rows. The runtime has the last word."""
    name, (first, *others) = callee.name, callee.inputs or [call]
    if name in known.ROW_PRODUCTS:
        return first is rows
    texts = [ast.unparse(part) for part in others]
    if name in ("reshape", "view"):
        return texts[:1] == ["-1"]
    if name in ("cat", "concat", "concatenate", "flatten", "stack", "unbind"):
        return texts[:1] not in ([], ["0"])
    dimension = getattr(keyword_of(call, "dim"), "value", 0)
    return name in known.REARRANGES and isinstance(dimension, int) and dimension > 0


def _reduces_rows(callee: Callee, call: ast.Call) -> bool:
    given = callee.inputs[1 : len(callee.inputs) - len(call.keywords)]
    positional = given[callee.name == "norm" :]
    dimension = keyword_of(call, "dim", "axis") or next(iter(positional), None)
    first = dimension.elts[0] if isinstance(dimension, ast.Tuple | ast.List) else dimension
    return first is None or ast.unparse(first) in ("0", "None")
