"""What sort of tensor an expression gives: a mask, selected rows or a constant."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Iterator

from transpile.analysis import marks
from transpile.analysis import vocabulary as known
from transpile.analysis.annotations import Kind
from transpile.analysis.heuristics.naming import COUNTER_NAME, INDEX_NAME, MASK_NAME, is_mask_name
from transpile.analysis.python.lift_calls import callee_of, items_of, unlifted
from transpile.analysis.python.reaching_definitions import DefUseChains
from transpile.analysis.python.scope import Scope
from transpile.analysis.python.syntax import (
    indices_of,
    is_literal_number,
    keyword_of,
    path_of,
    terms_of,
    walk,
)

_SEQUENCES = ast.List | ast.Tuple | ast.ListComp
_CONSTANT_MAKERS = {"arange", "as_tensor", "linspace", "tensor"}
_KEEP_DTYPE = known.VIEW_METHODS - {"double", "float", "half", "int", "long"} | {"clone", "repeat"}
_KEEP_ROWS = known.KEEP_SHAPE | known.VIEW_METHODS
Parts = Callable[[ast.expr], list[ast.expr]]


class Provenance:
    """Looks back from an expression, through the assignments that it may see."""

    def __init__(
        self, scope: Scope, def_use: Callable[[], DefUseChains], kind_of: Callable[[ast.expr], Kind]
    ) -> None:
        self._scope, self._get_def_use, self._kind_of = scope, def_use, kind_of

    @property
    def _def_use(self) -> DefUseChains:
        """Most functions never need them."""
        return self._get_def_use()

    def sources(self, expr: ast.expr, parts: Parts = lambda expr: []) -> Iterator[ast.expr]:
        """`expr` and all that it came from, by way of variables, `where` calls and `parts`."""
        seen, stack = set(), [expr]
        while stack:
            if (expr := unlifted(self._scope, stack.pop())) not in seen:
                seen.add(expr)
                yield expr
                stack += self._def_use.origins(expr) or parts(expr)

    # Masks

    def mask_in(self, lookup: ast.Subscript) -> ast.expr | None:
        """The mask of `x[mask]`, `x[mask, :]` or `x[:, mask]`."""
        if self._kind_of(lookup.value) in (Kind.STATIC, Kind.SCALAR):
            return None
        return next(filter(self.is_mask, indices_of(lookup)), None)

    def is_mask(self, expr: ast.expr) -> bool:
        if isinstance(expr, ast.Slice) or self._kind_of(expr) in (Kind.STATIC, Kind.SCALAR):
            return False
        return any(map(self._shows_mask, self.sources(expr, self._same_dtype)))

    def may_be_mask(self, expr: ast.expr) -> bool:
        """Whether `expr` is an argument of which nothing shows that it holds positions."""
        expr = unlifted(self._scope, expr)
        if not isinstance(expr, ast.Name) or INDEX_NAME.search(expr.id):
            return False
        bindings = self._def_use.bindings_of(expr) if self._kind_of(expr) is not Kind.STATIC else ()
        allowed = [isinstance(arg, ast.arg) and _allows_mask(arg.annotation) for arg in bindings]
        return bool(allowed) and all(allowed)

    def _same_dtype(self, expr: ast.expr) -> list[ast.expr]:
        match expr:
            case ast.BinOp(left, ast.BitAnd() | ast.BitOr() | ast.BitXor(), right):
                return [left, right]
            case ast.Subscript(value):
                return [value]
        callee = callee_of(self._scope, expr)
        return callee.inputs[:1] if callee.name in _KEEP_DTYPE else []

    def _shows_mask(self, expr: ast.expr) -> bool:
        if marks.has(expr, marks.Mark.MASK):
            return True
        match expr:
            case ast.Subscript(_, ast.Constant(str(key))):
                return is_mask_name(key)
            case ast.Compare() | ast.UnaryOp(ast.Invert()):
                return self._kind_of(expr) not in (Kind.STATIC, Kind.SCALAR)
            case ast.Call():
                callee = callee_of(self._scope, expr)
                dtypes = map(self._scope.resolve, callee.inputs)
                is_test = callee.torch_name in known.TRUTH_METHODS
                is_named_so = not callee.is_torch and MASK_NAME.search(callee.name)
                return bool(is_test or is_named_so or "torch.bool" in dtypes)
        arguments = [b for b in self._def_use.bindings_of(expr) if isinstance(b, ast.arg)]
        if any(arg.annotation and "Bool" in ast.unparse(arg.annotation) for arg in arguments):
            return True
        name = (path_of(expr) or "").rpartition(".")[2]
        comes_from_outside = arguments or not self._def_use.origins(expr)
        return bool(comes_from_outside and is_mask_name(name))

    # Rows

    def selects_rows(self, expr: ast.expr) -> bool:
        if isinstance(expr, ast.Subscript):
            return self.mask_in(expr) is not None
        callee = callee_of(self._scope, expr)
        is_tensor = any(self._kind_of(first) is not Kind.STATIC for first in callee.inputs[:1])
        return is_tensor and callee.torch_name in known.ROW_SELECTORS

    def selections_in(self, expr: ast.expr) -> list[ast.expr]:
        """The selections that decide how many rows `expr` has."""
        return list(filter(self.selects_rows, self.sources(expr, self._same_rows)))

    def has_varying_length(self, expr: ast.expr) -> bool:
        """Whether `expr` is a selection or a list of positions, or an item of one."""

        def parts(part: ast.expr) -> list[ast.expr]:
            return [part.value] if isinstance(part, ast.Subscript) else self._same_rows(part)

        return any(self.selects_rows(e) or self._finds(e) for e in self.sources(expr, parts))

    def _finds(self, expr: ast.expr) -> bool:
        callee = callee_of(self._scope, expr)
        name = callee.torch_name
        return name == "nonzero" or (name == "where" and len(callee.inputs) == 1)

    def _same_rows(self, expr: ast.expr) -> list[ast.expr]:
        if isinstance(expr, ast.Compare) and len(expr.comparators) == 1:
            return [expr.left, *expr.comparators]
        callee = callee_of(self._scope, expr)
        return callee.inputs[:1] if callee.torch_name in _KEEP_ROWS else terms_of(expr)

    # Positions

    def is_from_argument(self, index: ast.expr) -> bool:
        """Whether `index` is an argument, or arithmetic on one, that is not named as a size."""
        sources = self.sources(index, terms_of)
        found = (binding for expr in sources for binding in self._def_use.bindings_of(expr))
        return any(isinstance(b, ast.arg) and not COUNTER_NAME.search(b.arg) for b in found)

    # Constants

    def is_constant_tensor(self, expr: ast.expr) -> bool:
        """Whether `expr` is a tensor that was computed from Python numbers alone."""
        sources = list(self.sources(expr, self._constant_inputs))
        makers = {callee_of(self._scope, source).torch_name for source in sources}
        return bool(makers & _CONSTANT_MAKERS) and all(map(self._is_fixed, sources))

    def holds_sizes(self, expr: ast.expr) -> bool:
        """Whether `expr` is a list or tuple of Python integers, of which some are sizes."""
        sources = list(self.sources(expr, self._constant_inputs))
        names = {node.attr for node in walk(sources) if isinstance(node, ast.Attribute)}
        is_sequence = any(isinstance(e, _SEQUENCES) or _is_shape(e) for e in sources)
        return is_sequence and bool(names & {"shape", "size"}) and all(map(self._is_fixed, sources))

    def _constant_inputs(self, expr: ast.expr) -> list[ast.expr]:
        match expr:
            case ast.Call() if self._kind_of(expr) is Kind.TENSOR:
                callee, device = callee_of(self._scope, expr), keyword_of(expr, "device")
                is_blank = callee.name == "empty" or callee.name.endswith("_like")
                is_pure = callee.is_torch and not is_blank
                is_pure &= callee.name not in known.RANDOM_FUNCTIONS
                return [part for part in callee.inputs if part is not device] if is_pure else []
            case ast.List(items) | ast.Tuple(items):
                return [*items, *self.appended_to(expr)]
            case ast.Subscript(whole, index) if self._kind_of(expr) is Kind.TENSOR:
                return [whole] if is_literal_number(index) else []
            case ast.ListComp(item):
                return [item]
        return terms_of(expr)

    def items_in(self, sequence: ast.expr) -> list[ast.expr]:
        """What a list, a tuple or a generator holds, also by way of a variable."""
        if not isinstance(sequence, ast.Name):
            return items_of(sequence)
        made = [expr for expr in self.sources(sequence) if isinstance(expr, _SEQUENCES)]
        return [item for expr in made for item in (*items_of(expr), *self.appended_to(expr))]

    def appended_to(self, sequence: ast.expr) -> Iterator[ast.expr]:
        for target in self._def_use.targets_of(sequence):
            for read in self._def_use.reads_of(target):
                match self._def_use.parents[self._def_use.parents[read]]:
                    case ast.Call(ast.Attribute(receiver, "append"), [item]) if receiver is read:
                        yield item

    def _is_fixed(self, expr: ast.expr) -> bool:
        """Whether `expr` adds nothing that could differ from call to call to what it came from."""
        if self._def_use.origins(expr) or self._constant_inputs(expr):
            return self._kind_of(expr) is not Kind.SCALAR
        is_setting = isinstance(expr, ast.Attribute) and self._kind_of(expr) is Kind.UNKNOWN
        return is_setting or self._kind_of(expr) is Kind.STATIC


def _is_shape(expr: ast.expr) -> bool:
    match expr:
        case ast.Subscript(whole, ast.Slice()):
            return _is_shape(whole)
        case ast.Attribute(attr="shape") | ast.Call(ast.Attribute(attr="size"), [], []):
            return True
    return False


def _allows_mask(annotation: ast.expr | None) -> bool:
    return annotation is None or bool(re.search(r"\bTensor\b", ast.unparse(annotation)))
