"""The mixture-of-experts loop: an iteration picks rows, runs an expert and writes them back."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from transpile.analysis.facts import FunctionFacts
from transpile.analysis.python.lift_calls import unlifted
from transpile.analysis.python.scope import Scope
from transpile.analysis.python.syntax import (
    Function,
    called_name,
    indices_of,
    names_bound,
    names_read,
    path_of,
    walk,
)
from transpile.analysis.vocabulary import METADATA_METHODS, TENSOR_METHODS

_PRODUCTS = {"addmm", "bmm", "einsum", "linear", "matmul", "mm"}
_SCATTERS = {"index_add", "index_copy", "index_put", "scatter_add"}
_COUNTS = {"any", "count_nonzero", "len", "nelement", "numel", "size", "sum"}


def expert_loops(facts: FunctionFacts) -> list[ExpertLoop]:
    return facts.scope.once(_find_loops)


def _find_loops(scope: Scope) -> list[ExpertLoop]:
    loops = (ExpertLoop(node, scope) for node in scope.nodes if isinstance(node, ast.For))
    return list(filter(ExpertLoop.is_one, loops))


def operation(expr: ast.AST, scope: Scope) -> tuple[str, list[ast.expr]]:
    """The name and positional operands of `x.f(y)`, `torch.f(x, y)` or a builtin, lifted or not."""
    if not isinstance(expr, ast.Call):
        return "", []
    callee = unlifted(scope, expr.func)
    if full_name := scope.resolve(callee):
        is_known = full_name.startswith("torch.") or "." not in full_name
        return full_name.rpartition(".")[2] if is_known else "", expr.args
    if isinstance(callee, ast.Attribute):
        return callee.attr, [unlifted(scope, callee.value), *expr.args]
    return "", []


def searched(expr: ast.AST, scope: Scope) -> ast.expr | None:
    """The `m` of `m.nonzero()` or `torch.where(m)`."""
    match operation(expr, scope), expr:
        case ("nonzero" | "argwhere", [mask]), _:
            return mask
        case ("where", [mask]), ast.Call(keywords=[]):
            return mask
    return None


class ExpertLoop:
    """What a `for` loop would be as an expert loop. `is_one` says whether it is."""

    def __init__(self, node: ast.For, scope: Scope) -> None:
        self.node, self._scope = node, scope
        self.inside = list(walk(node.body, stop=ast.For | ast.While | Function | ast.Lambda))
        loops = [node, *(n for n in scope.ancestors(node) if isinstance(n, ast.For))]
        self._varying = set(names_bound(loop.target for loop in loops))
        self._masks: dict[str, ast.expr] = {}
        self._rows: set[str] = set()
        self.selections: list[ast.Call | ast.Subscript] = []
        """Each `torch.where(m)`, `m.nonzero()` and `x[m]` that picks an expert's rows."""
        for inner in self.inside:
            if isinstance(inner, ast.Assign):
                self._follow(inner)
            elif isinstance(inner, ast.Call | ast.Subscript) and self._selects(inner):
                self.selections.append(inner)

    def is_one(self) -> bool:
        return (
            bool(self.selections)
            and any(map(self._runs_expert, self.inside))
            and any(map(self.writes_back, self.inside))
        )

    def _follow(self, assignment: ast.Assign) -> None:
        names, value = names_bound(assignment.targets), assignment.value
        if self._holds_rows(value):
            self._rows.update(names)
        elif self.routing_of(value):
            self._masks.update(dict.fromkeys(set(names) - names_read(value), value))
        if names_read(value) & self._varying:
            self._varying.update(names)

    def _holds_rows(self, expr: ast.expr) -> bool:
        return bool(names_read(expr) & self._rows) or any(map(self._selects, walk(expr)))

    def routing_of(self, mask: ast.expr) -> ast.expr | None:
        """The `choice` of `choice == e`, or the `masks` of `masks[e]`."""
        match mask:
            case ast.Name(name) if name in self._masks:
                # A mask may be refined in steps, and must not be followed in a circle.
                value = self._masks.pop(name)
                routing, self._masks[name] = self.routing_of(value), value
                return routing
            case ast.Compare(left, [ast.Eq()], [right]) if self._varies(right):
                return left
            case ast.Compare(left, [ast.Eq()], [right]) if not isinstance(right, ast.Constant):
                return right if self._varies(left) else None
            case ast.Compare(inner, [ast.Gt() | ast.NotEq()], [ast.Constant(0)]):
                return self.routing_of(inner)
            case ast.BinOp(left, ast.BitAnd(), right):
                return self.routing_of(left) or self.routing_of(right)
            case ast.Subscript(value, index) if self._varies(index) and not self._varies(value):
                return None if names_read(index) & self._rows else value
        name, operands = operation(mask, self._scope)
        if name == "eq" and len(operands) == 2 and self._varies(operands[1]):
            return operands[0]
        keeps_choice = name in {"any", "bool", "flatten", "reshape", "squeeze", "to", "view"}
        return self.routing_of(operands[0]) if keeps_choice and operands else None

    def _varies(self, expr: ast.expr) -> bool:
        return bool(names_read(expr) & self._varying)

    def mask_of(self, selection: ast.AST) -> ast.expr | None:
        if isinstance(selection, ast.Subscript):
            return next(filter(self._is_boolean_mask, indices_of(selection)), None)
        mask = searched(selection, self._scope)
        return mask if mask and self.routing_of(mask) else None

    def _is_boolean_mask(self, index: ast.expr) -> bool:
        shows_it = any(
            isinstance(node, ast.Compare)
            or (isinstance(node, ast.Name) and "mask" in node.id)
            or operation(node, self._scope)[0] in {"any", "bool", "eq"}
            for node in walk([index, self._masks.get(path_of(index) or "", index)])
        )
        return shows_it and self.routing_of(index) is not None

    def _selects(self, node: ast.AST) -> bool:
        if isinstance(node, ast.Subscript) and not isinstance(node.ctx, ast.Load):
            is_read = isinstance(self._scope.parents[node], ast.AugAssign)
            return is_read and self.mask_of(node) is not None
        return self.mask_of(node) is not None

    def _runs_expert(self, node: ast.AST) -> bool:
        if isinstance(node, ast.BinOp):
            return isinstance(node.op, ast.MatMult) and self._holds_rows(node)
        if not isinstance(node, ast.Call) or not any(map(self._holds_rows, node.args)):
            return False
        name = called_name(node)
        if name in _PRODUCTS:
            return True
        if name in TENSOR_METHODS | METADATA_METHODS or self._holds_rows(node.func):
            return False
        is_told_which = any(self._varies(arg) and not self._holds_rows(arg) for arg in node.args)
        return self._varies(node.func) or (is_told_which and not self._scope.resolve(node.func))

    def writes_back(self, node: ast.AST) -> bool:
        """Whether `node` is a statement that writes the picked rows, and no others."""
        match node:
            case ast.Assign([ast.Subscript() as target]) | ast.AugAssign(ast.Subscript() as target):
                return self._holds_rows(target.slice) or self.mask_of(target) is not None
            case ast.Expr(value) | ast.Assign([ast.Name()], value):
                name, operands = operation(value, self._scope)
                if name.rstrip("_") in _SCATTERS and any(map(self._holds_rows, operands[1:])):
                    return isinstance(node, ast.Expr) or path_of(operands[0]) in names_bound(node)
        return False

    def shortcuts(self) -> Iterator[tuple[ast.If, bool]]:
        """Each `if` that spares an expert without rows, and whether its test means "no rows"."""
        for node in self.inside:
            if isinstance(node, ast.If) and not node.orelse:
                means_none = self._means_no_rows(node.test)
                is_skip = all(isinstance(step, ast.Continue) for step in node.body)
                if means_none is is_skip:
                    yield node, is_skip

    def _means_no_rows(self, test: ast.expr) -> bool | None:
        match test:
            case ast.UnaryOp(ast.Not(), operand):
                meaning = self._means_no_rows(operand)
                return None if meaning is None else not meaning
            case ast.Compare(count, [ast.Eq() | ast.NotEq() | ast.Gt() as op], [ast.Constant(0)]):
                return isinstance(op, ast.Eq) if self._counts_rows(count) else None
        return False if self._counts_rows(test) else None

    def _counts_rows(self, expr: ast.expr) -> bool:
        if isinstance(expr, ast.Subscript) and isinstance(shape := expr.value, ast.Attribute):
            return shape.attr == "shape" and self._holds_rows(shape.value)
        if isinstance(expr, ast.Subscript):
            return self._is_own_bin(expr)
        name, operands = operation(expr, self._scope)
        if name in {"bool", "int", "item"} and operands:
            return self._counts_rows(operands[0])
        if name not in _COUNTS or not operands:
            return False
        if name in {"any", "count_nonzero", "sum"}:  # of rows, these would ask about their values
            return not self._holds_rows(operands[0]) and self.routing_of(operands[0]) is not None
        return self._holds_rows(operands[0])

    def _is_own_bin(self, count: ast.Subscript) -> bool:
        """As `counts[e]`, where `counts` is the `bincount` of `choice`, and `choice == e` picks."""
        name = path_of(count.value) or ""
        store = self._scope.only_assignment(name)
        if not store or len(self._scope.mentions[name]) > 2:
            return False
        call, operands = operation(self._without(store.value, "cpu", "tolist"), self._scope)
        if call != "bincount" or len(operands) != 1:
            return False
        counted = path_of(self._without(operands[0], "flatten", "reshape", "view"))
        masks = filter(None, map(self.mask_of, self.selections))
        spelled = {ast.unparse(self._masks.get(path_of(mask) or "", mask)) for mask in masks}
        return spelled == {f"{counted} == {ast.unparse(count.slice)}"}

    def _without(self, expr: ast.expr, *calls: str) -> ast.expr:
        name, operands = operation(expr, self._scope)
        return self._without(operands[0], *calls) if name in calls and operands else expr
