"""Liveness and definite assignment: the names needed after a statement, and bound before it."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from dataclasses import dataclass, replace

from transpile.analysis.python.syntax import (
    TRY_STATEMENTS,
    Definition,
    Function,
    Loop,
    evaluated_on_definition,
    free_names,
    may_swallow,
    names_bound,
    names_read,
    parameters_of,
    shared_names,
    statements_in,
)

Names = frozenset[str]
NOTHING: Names = frozenset()


def _surely_binds(statement: ast.stmt) -> Names:
    """A walrus may be skipped by `and` or `or`, and a bare annotation binds nothing."""
    if isinstance(statement, ast.Assign):
        return frozenset(names_bound(statement.targets))
    if isinstance(statement, ast.AnnAssign | ast.AugAssign):
        return frozenset(names_bound(statement.target)) if statement.value else NOTHING
    if isinstance(statement, Definition | ast.Import | ast.ImportFrom):
        return frozenset(names_bound(statement))
    return NOTHING


def _with_targets(statement: ast.With | ast.AsyncWith) -> Names:
    return frozenset(names_bound(filter(None, (item.optional_vars for item in statement.items))))


@dataclass(frozen=True)
class _Exits:
    """What is live where each kind of jump lands."""

    after_break: Names = NOTHING
    after_continue: Names = NOTHING
    after_raise: Names = NOTHING


class Liveness:
    """A name is live if its current value may still be read. Errs towards live."""

    def __init__(self, block: Sequence[ast.stmt], needed: Names = NOTHING) -> None:
        self.before: dict[ast.stmt, Names] = {}
        self.after: dict[ast.stmt, Names] = {}
        self.at_entry = self._block(block, needed, _Exits())

    def _block(self, block: Sequence[ast.stmt], live: Names, exits: _Exits) -> Names:
        for statement in reversed(block):
            self.after[statement] = live = live | exits.after_raise
            live = self._statement(statement, live, exits)
            self.before[statement] = live | exits.after_raise
        return live | exits.after_raise

    def _statement(self, node: ast.stmt, live: Names, exits: _Exits) -> Names:
        if isinstance(node, ast.If):
            arms = self._block(node.body, live, exits) | self._block(node.orelse, live, exits)
            return _ahead_of(node.test, arms | names_read(node.test))
        if isinstance(node, Loop):
            return self._loop(node, live, exits)
        if isinstance(node, ast.With | ast.AsyncWith):
            if may_swallow(node):
                exits = replace(exits, after_raise=exits.after_raise | live)
            body = self._block(node.body, live, exits)
            return (body - _with_targets(node)) | names_read(node.items)
        if isinstance(node, TRY_STATEMENTS):
            return self._try(node, live, exits)
        if isinstance(node, ast.Match):
            tests = [part for case in node.cases for part in (case.pattern, case.guard) if part]
            cases = [self._block(case.body, live, exits) for case in node.cases]
            return live.union(*cases, names_read([node.subject, *tests]))
        if isinstance(node, ast.Break):
            return exits.after_break
        if isinstance(node, ast.Continue):
            return exits.after_continue
        if isinstance(node, ast.Return | ast.Raise):
            return _ahead_of(getattr(node, "value", None), frozenset(names_read(node)))
        if isinstance(node, Function) and (shared := shared_names([node])):
            only_written = frozenset(shared) - Liveness(node.body).at_entry
            reads = (free_names(node) - only_written) | names_read(evaluated_on_definition(node))
            return (live - _surely_binds(node)) | reads
        value = node.value if isinstance(node, ast.Assign | ast.Expr) else None
        return _ahead_of(value, (live - _surely_binds(node)) | names_read(node))

    def _try(self, node: ast.Try, live: Names, exits: _Exits) -> Names:
        if node.finalbody:  # runs on every way out, and then goes on that way
            onwards = live | exits.after_break | exits.after_continue
            live = self._block(node.finalbody, onwards, exits) | onwards
            exits = replace(exits, after_raise=exits.after_raise | names_read(node.finalbody))
        handlers = [self._block(handler.body, live, exits) for handler in node.handlers]
        types = names_read(filter(None, (handler.type for handler in node.handlers)))
        inner = replace(exits, after_raise=exits.after_raise.union(*handlers, types))
        return self._block(node.body, self._block(node.orelse, live, exits), inner)

    def _loop(self, node: Loop, live: Names, exits: _Exits) -> Names:
        header = node.test if isinstance(node, ast.While) else node.iter
        target = [] if isinstance(node, ast.While) else [node.target]
        head = self._block(node.orelse, live, exits) | names_read([header, *target])
        for _ in range(2):  # the second iteration sees what the first one reads
            inner = replace(exits, after_break=live, after_continue=head)
            head |= self._block(node.body, head, inner).difference(names_bound(target))
        return head


class Bindings:
    """The names that are bound on every path to a statement. Errs towards unbound."""

    def __init__(self, function: Function) -> None:
        self.before: dict[ast.stmt, Names] = {}
        self._block(function.body, frozenset(arg.arg for arg in parameters_of(function)))

    def _block(self, block: Sequence[ast.stmt], bound: Names) -> Names | None:
        """The names bound at the end of `block`, or None if that is never reached."""
        reached = True
        for statement in block:
            self.before[statement] = bound
            after = self._statement(statement, bound)
            reached &= after is not None
            bound = bound if after is None else after
        return bound if reached else None

    def _statement(self, node: ast.stmt, bound: Names) -> Names | None:
        if isinstance(node, ast.Return | ast.Raise | ast.Break | ast.Continue):
            return None
        if isinstance(node, ast.If):
            bound |= bound_by_test(node.test)
            return _common([self._block(node.body, bound), self._block(node.orelse, bound)])
        if isinstance(node, ast.With | ast.AsyncWith):
            end = self._block(node.body, bound | _with_targets(node))
            return (bound | _with_targets(node)) - _deleted(node) if may_swallow(node) else end
        bound -= (deleted := _deleted(node))
        if isinstance(node, TRY_STATEMENTS):
            ends = [self._block([*node.body, *node.orelse], bound)]
            ends += [self._block(handler.body, bound) for handler in node.handlers]
            final, end = self._block(node.finalbody, bound), _common(ends)
            return None if end is None or final is None else (end - deleted) | final
        if isinstance(node, ast.Match):
            for case in node.cases:
                self._block(case.body, bound.union(names_bound(case.pattern)))
        elif isinstance(node, Loop):
            self._block(node.body, bound.union(names_bound(getattr(node, "target", []))))
            self._block(node.orelse, bound)
        walrus = bound_by_test(node.value) if isinstance(node, ast.Assign) else NOTHING
        return bound | walrus | _surely_binds(node)


def _common(ends: list[Names | None]) -> Names | None:
    reached = [end for end in ends if end is not None]
    return frozenset.intersection(*reached) if reached else None


def _deleted(statement: ast.stmt) -> Names:
    found: list[str] = []
    for node in statements_in([statement], Definition):
        if isinstance(node, ast.Delete):
            found += names_bound(node.targets)
        found += [handler.name for handler in getattr(node, "handlers", ()) if handler.name]
    return frozenset(found)


def _leading_walrus(expr: ast.expr | None) -> ast.NamedExpr | None:
    """The `:=` that `expr` evaluates ahead of all else but the lookup of a method."""
    match expr:
        case ast.NamedExpr():
            return expr
        case ast.Compare(first) | ast.BoolOp(_, [first, *_]) | ast.UnaryOp(_, first):
            return _leading_walrus(first)
        case ast.Call(ast.Attribute(ast.Name(owner)), [first, *_]):
            walrus = _leading_walrus(first)
            return walrus if walrus and walrus.target.id != owner else None
    return None


def bound_by_test(test: ast.expr) -> Names:
    """The name in `if (name := ...) > 0`, which is bound whatever the outcome."""
    walrus = _leading_walrus(test)
    return frozenset([walrus.target.id]) if walrus else NOTHING


def _ahead_of(expr: ast.expr | None, live: Names) -> Names:
    """What is live ahead of `expr`, where `live` holds all that it and later code read."""
    walrus = _leading_walrus(expr)
    return (live - {walrus.target.id}) | names_read(walrus.value) if walrus else live
