"""Whether an expert loop can run for every expert, rather than for those with rows."""

from __future__ import annotations

import ast
from dataclasses import dataclass

from transpile.analysis.annotations import Kind
from transpile.analysis.constructs.experts import ExpertLoop, operation, searched
from transpile.analysis.facts import FunctionFacts
from transpile.analysis.python.lift_calls import unlifted
from transpile.analysis.python.scope import Scope
from transpile.analysis.python.syntax import (
    indices_of,
    may_swallow,
    names_bound,
    names_read,
    path_of,
    walk,
)


@dataclass(frozen=True)
class Hits:
    """A list of the experts that have rows, as in `for e in counts.nonzero():`."""

    node: ast.expr
    flags: ast.expr | None
    """One item for each expert. None if the source does not show them all, as with `unique`."""
    is_flat: bool = True
    """Whether an item is `e`, and not `[e]`."""
    is_python: bool = False


def hits_of(loop: ExpertLoop, scope: Scope) -> Hits | None:
    node = _definition(loop.node.iter, scope)
    expr, is_flat, is_python = node, False, False
    while not (flags := searched(expr, scope)):
        name, operands = operation(expr, scope)
        if name == "unique":
            return Hits(node, None)
        if isinstance(expr, ast.Subscript) and ast.unparse(expr).endswith(("[0]", "[:, 0]")):
            expr, is_flat = unlifted(scope, expr.value), True
        elif name == "tolist" and operands:
            expr, is_python = operands[0], True
        elif name in {"flatten", "reshape", "squeeze", "view"} and operands:
            expr, is_flat = operands[0], True
        else:
            return None
    return Hits(node, flags, is_flat, is_python)


def _definition(expr: ast.expr, scope: Scope) -> ast.expr:
    """The value of a variable that is assigned once; else `expr`."""
    store = scope.only_assignment(path_of(expr) or "")
    return store.value if store and len(store.targets) == 1 else expr


def obstacle(loop: ExpertLoop, facts: FunctionFacts) -> str | None:
    """Why the iterations that the loop now skips might change the result."""
    scope = facts.scope
    if hits := hits_of(loop, scope):
        if hits.flags is None or not _counts_the_routing(hits.flags, loop, scope):
            return "the loop may leave out experts with rows"
        name = path_of(loop.node.iter) or ""
        if len(scope.mentions[name]) > 2 or name in scope.captured:
            return "other code reads the list of experts"
        if Numbering(loop, hits, facts).is_unclear:
            return "the expert's number is used as a tensor"
    elif not any(loop.shortcuts()):
        return None
    carried = facts.liveness.after[loop.node.body[-1]]
    for step in loop.inside:
        if isinstance(step, ast.stmt) and not (loop.writes_back(step) or _is_local(step, carried)):
            return "the loop does more than write its rows back"
    if loop.node.orelse or set(names_bound(loop.node.target)) & facts.liveness.after[loop.node]:
        return "later code sees which iteration came last"
    return None


def _is_local(step: ast.stmt, carried: frozenset[str]) -> bool:
    if isinstance(step, ast.Assign | ast.AugAssign):
        targets = step.targets if isinstance(step, ast.Assign) else [step.target]
        is_stored = any(isinstance(node, ast.Attribute | ast.Subscript) for node in walk(targets))
        return not is_stored and carried.isdisjoint(names_bound(targets))
    is_switch = isinstance(step, ast.With) and not may_swallow(step)
    return is_switch or isinstance(step, ast.If | ast.Continue)


def _counts_the_routing(flags: ast.expr, loop: ExpertLoop, scope: Scope) -> bool:
    """Whether `flags` says which experts appear in the very tensor that picks their rows."""
    count = _definition(flags, scope)
    match count, operation(count, scope):
        case ast.Compare(inner, [ast.Gt() | ast.NotEq()], [ast.Constant(0)]), _:
            count = _definition(inner, scope)
        case _, ("greater" | "gt" | "ne", [inner, ast.Constant(0)]):
            count = _definition(inner, scope)
    name, operands = operation(count, scope)
    if name not in {"any", "count_nonzero", "sum"} or not operands:
        return False
    while (inner_operation := operation(operands[0], scope))[0] in {"any", "flatten", "sum"}:
        operands = inner_operation[1]
    masks = filter(None, map(loop.mask_of, loop.selections))
    counted = path_of(operands[0])
    return bool(counted) and all(path_of(loop.routing_of(m) or m) == counted for m in masks)


class Numbering:
    """The uses of the loop's variable. Traced, it holds `[e]` or `e` and no longer a tensor."""

    def __init__(self, loop: ExpertLoop, hits: Hits, facts: FunctionFacts) -> None:
        self._loop, self._facts = loop, facts
        self.changes: dict[ast.expr, tuple[str, ast.expr]] = {}
        """Uses to respell so that they suit both: a template, and what fills its `{e}`."""
        self.is_unclear = not isinstance(loop.node.target, ast.Name)
        if hits.is_python:
            return
        is_flat = dict.fromkeys(names_bound(loop.node.target), hits.is_flat)
        for step in loop.node.body:
            self._aliases: set[str] = set()
            for node in walk(step):
                if type(node) is ast.Name and type(node.ctx) is ast.Load and node.id in is_flat:
                    is_clear = self._number if is_flat[node.id] else self._row
                    self.is_unclear |= not is_clear(node)
            for name in is_flat.keys() & names_bound(step):
                self.is_unclear |= not isinstance(step, ast.Assign)
                del is_flat[name]
            is_flat.update(dict.fromkeys(self._aliases, True))

    def _row(self, use: ast.expr) -> bool:
        scope = self._facts.scope
        match parent := scope.parents[use]:
            case ast.Subscript(value, ast.Constant(0)) if value is use:
                return self._number(parent)
            case ast.Attribute(_, "item"):
                return self._respell(scope.parents[parent], "int({e}[0])", use)
            case ast.Call(callee) if scope.resolve(callee) == "int":
                return self._respell(use, "{e}[0]", use)
            case ast.Subscript(value, index) if index is use:
                if self._is_called(parent):
                    return self._respell(use, "{e}[0]", use)
                masks = filter(None, map(self._loop.mask_of, self._loop.selections))
                is_routing = any(self._loop.routing_of(mask) is value for mask in masks)
                return is_routing or self._facts.kinds.of(value) is Kind.TENSOR
        return False

    def _number(self, use: ast.expr) -> bool:
        scope = self._facts.scope
        match parent := scope.parents[use]:
            case ast.Attribute(_, "item"):
                return self._respell(scope.parents[parent], "int({e})", use)
            case ast.Call(callee):
                return scope.resolve(callee) == "int"
            case ast.Assign([ast.Name(name)]):
                self._aliases.add(name)
                return parent in self._loop.node.body
            case ast.Compare():
                return isinstance(scope.parents[parent], ast.If | ast.BoolOp)
        owner = scope.parents[parent] if isinstance(parent, ast.Tuple) else parent
        is_index = isinstance(owner, ast.Subscript) and use in indices_of(owner)
        return is_index or isinstance(parent, ast.FormattedValue)

    def _respell(self, node: ast.AST, template: str, use: ast.expr) -> bool:
        around = self._facts.scope.ancestors(node)
        if not isinstance(node, ast.expr) or any(isinstance(n, ast.JoinedStr) for n in around):
            return False
        self.changes[node] = template, use
        return self._facts.scope.resolve(ast.Name("int")) == "int"

    def _is_called(self, expert: ast.expr) -> bool:
        callees = [node.func for node in self._loop.inside if isinstance(node, ast.Call)]
        parent = self._facts.scope.parents[expert]
        names = set(names_bound(parent)) if isinstance(parent, ast.Assign) else set()
        called = names_read(callee for callee in callees if isinstance(callee, ast.Name))
        return expert in callees or bool(names & called)
