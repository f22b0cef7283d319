"""Tensors that have no dimensions. As an index or a mask, torch reads their value."""

from __future__ import annotations

import ast

from transpile.analysis import marks
from transpile.analysis import vocabulary as known
from transpile.analysis.annotations import Kind
from transpile.analysis.facts import FunctionFacts
from transpile.analysis.heuristics.naming import TIMESTEP_NAME
from transpile.analysis.python.lift_calls import callee_of
from transpile.analysis.python.syntax import is_literal_number, keyword_of, path_of, terms_of

_Exprs = list[ast.expr]
_LOSSES = ("_loss", "cross_entropy")
_KEEP_RANK = known.KEEP_SHAPE | {"int", "isfinite", "isinf", "isnan", "long", "to"}


def has_no_dimensions(facts: FunctionFacts, expr: ast.expr) -> bool:
    """Whether `expr` comes from nothing but whole reductions and counters."""
    if marks.has(expr, marks.Mark.POSITION):
        return True
    counters = facts.scope.class_facts.counters
    sources, roots = _sources_and_roots(facts, expr)
    tensors = [part for part in sources if facts.kinds.of(part) is Kind.TENSOR]
    roots = [root for root in roots if root in tensors]
    has_root = bool(roots) or not counters.isdisjoint(map(path_of, tensors))
    return has_root and all(path_of(e) in counters or _reduces_all(facts, e) for e in roots)


def may_be_one_position(facts: FunctionFacts, expr: ast.expr) -> bool:
    """`t`, `k - 1` or `lengths[i] - 1`, where the source does not show the rank."""
    if isinstance(expr, ast.Slice) or "batch" in facts.scope.function.name.split("_"):
        return False
    sources, roots = _sources_and_roots(facts, expr)
    positions = [root for root in roots if _is_one_position(facts, root)]
    others = (facts.kinds.of(root) for root in roots if root not in positions)
    # Sums of tensors, rounding and clamping are how whole grids of positions are made.
    is_grid = len(set(map(ast.dump, positions))) > 1 or any(
        isinstance(part, ast.Call) and part not in roots for part in sources
    )
    has_offset = not is_grid and any(isinstance(part, ast.BinOp) for part in sources)
    is_timestep = all(TIMESTEP_NAME.fullmatch(path_of(root) or "") for root in positions)
    is_likely = bool(positions) and (has_offset or is_timestep)
    return is_likely and all(kind <= Kind.UNKNOWN for kind in others)


def _sources_and_roots(facts: FunctionFacts, expr: ast.expr) -> tuple[_Exprs, _Exprs]:
    """What `expr` has its rank from, and those of them that have it from nothing else."""

    def same_rank(part: ast.expr) -> _Exprs:
        if (callee := callee_of(facts.scope, part)).torch_name in _KEEP_RANK:
            return callee.inputs
        return [part.left, *part.comparators] if isinstance(part, ast.Compare) else terms_of(part)

    sources = list(facts.provenance.sources(expr, same_rank))
    return sources, [e for e in sources if not (facts.def_use.origins(e) or same_rank(e))]


def _is_one_position(facts: FunctionFacts, expr: ast.expr) -> bool:
    kind = facts.kinds.of(expr)
    if isinstance(expr, ast.Subscript):
        is_item = is_literal_number(expr.slice) or (
            isinstance(expr.slice, ast.Name) and facts.kinds.of(expr.slice) is Kind.STATIC
        )
        return is_item and kind is Kind.TENSOR and not facts.provenance.has_varying_length(expr)
    names = [arg.arg for arg in facts.def_use.bindings_of(expr) if isinstance(arg, ast.arg)]
    if kind in (Kind.STATIC, Kind.SCALAR) or not names:
        return False
    is_plural = names[0].endswith("s")
    return bool(TIMESTEP_NAME.fullmatch(names[0])) or (kind >= Kind.LIKELY and not is_plural)


def _reduces_all(facts: FunctionFacts, expr: ast.expr) -> bool:
    callee = callee_of(facts.scope, expr)
    is_loss = callee.full_name.startswith("torch.") and callee.name.endswith(_LOSSES)
    if is_loss and isinstance(expr, ast.Call):
        return keyword_of(expr, "reduction") is None
    return callee.torch_name in known.POSITIONS | known.FULL_REDUCTIONS and len(callee.inputs) == 1
