"""Tensors that have no dimensions. As an index or a mask, torch reads their value."""

from __future__ import annotations

import ast

from transpile.analysis import marks
from transpile.analysis import vocabulary as known
from transpile.analysis.heuristics.naming import TIMESTEP_NAME
from transpile.analysis.python.lift_calls import callee_of
from transpile.analysis.python.scope import Scope
from transpile.analysis.python.syntax import is_literal_number, keyword_of, path_of, terms_of
from transpile.analysis.tensors.inference import Kind, KindInference
from transpile.analysis.tensors.provenance import Provenance

_LOSSES = ("_loss", "cross_entropy")
_KEEP_RANK = known.KEEP_SHAPE | {"int", "isfinite", "isinf", "isnan", "long", "to"}


class Ranks:
    def __init__(self, scope: Scope, kinds: KindInference, provenance: Provenance) -> None:
        self._scope, self._kinds, self._provenance = scope, kinds, provenance

    def has_no_dimensions(self, expr: ast.expr) -> bool:
        """Whether `expr` comes from nothing but whole reductions and counters."""
        if marks.has(expr, marks.Mark.POSITION):
            return True
        counters, origins = self._scope.class_facts.counters, self._kinds.def_use.origins
        sources = self._provenance.sources(expr, self._same_rank)
        tensors = [part for part in sources if self._kinds.of(part) is Kind.TENSOR]
        roots = [part for part in tensors if not (origins(part) or self._same_rank(part))]
        has_root = bool(roots) or not counters.isdisjoint(map(path_of, tensors))
        return has_root and all(path_of(e) in counters or self._reduces_all(e) for e in roots)

    def may_be_one_position(self, expr: ast.expr) -> bool:
        """`t`, `k - 1` or `lengths[i] - 1`, where the source does not show the rank."""
        if isinstance(expr, ast.Slice) or "batch" in self._scope.function.name.split("_"):
            return False
        sources = list(self._provenance.sources(expr, self._same_rank))
        roots = [e for e in sources if not (self._kinds.def_use.origins(e) or self._same_rank(e))]
        positions = [root for root in roots if self._is_one_position(root)]
        others = (self._kinds.of(root) for root in roots if root not in positions)
        # Sums of tensors, rounding and clamping are how whole grids of positions are made.
        is_grid = len(set(map(ast.dump, positions))) > 1 or any(
            isinstance(part, ast.Call) and part not in roots for part in sources
        )
        has_offset = not is_grid and any(isinstance(part, ast.BinOp) for part in sources)
        is_timestep = all(TIMESTEP_NAME.fullmatch(path_of(root) or "") for root in positions)
        is_likely = bool(positions) and (has_offset or is_timestep)
        return is_likely and all(kind <= Kind.UNKNOWN for kind in others)

    def _is_one_position(self, expr: ast.expr) -> bool:
        kind = self._kinds.of(expr)
        if isinstance(expr, ast.Subscript):
            is_item = is_literal_number(expr.slice) or (
                isinstance(expr.slice, ast.Name) and self._kinds.of(expr.slice) is Kind.STATIC
            )
            return is_item and kind is Kind.TENSOR and not self._provenance.has_varying_length(expr)
        bindings = self._kinds.def_use.bindings_of(expr)
        names = [binding.arg for binding in bindings if isinstance(binding, ast.arg)]
        if kind in (Kind.STATIC, Kind.SCALAR) or not names:
            return False
        is_plural = names[0].endswith("s")
        return bool(TIMESTEP_NAME.fullmatch(names[0])) or (kind >= Kind.LIKELY and not is_plural)

    def _reduces_all(self, expr: ast.expr) -> bool:
        if not isinstance(expr, ast.Call):
            return False
        callee = callee_of(self._scope, expr)
        reduces = callee.name in known.POSITIONS | known.FULL_REDUCTIONS
        is_loss = callee.full_name.startswith("torch.") and callee.name.endswith(_LOSSES)
        if is_loss:
            return keyword_of(expr, "reduction") is None
        return callee.is_torch and reduces and len(callee.inputs) == 1

    def _same_rank(self, expr: ast.expr) -> list[ast.expr]:
        callee = callee_of(self._scope, expr) if isinstance(expr, ast.Call) else None
        if callee and callee.is_torch and callee.name in _KEEP_RANK:
            return callee.inputs
        return [expr.left, *expr.comparators] if isinstance(expr, ast.Compare) else terms_of(expr)
