"""Where a call of the runtime is sure to have run earlier in the same trace."""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterable

from transpile.analysis.facts import FunctionFacts
from transpile.analysis.python.syntax import (
    Comprehension,
    Definition,
    always_leaves,
    is_negation,
    may_swallow,
)


def out_of_reach(
    facts: FunctionFacts, values: Collection[ast.AST], breaks: Collection[ast.AST]
) -> list[ast.AST]:
    """The fewest of `values` to pass through the runtime, so that a call precedes the use of each.

    A new trace begins after each of `breaks`, and ahead of each statement among them.
    """
    flow = _Flow(facts, values, breaks)
    flow.block(facts.scope.function.body, facts.whole is not facts)
    return flow.chosen


class _Flow:
    """Each method takes whether a call has surely run, and gives the same for afterwards."""

    def __init__(
        self, facts: FunctionFacts, values: Collection[ast.AST], breaks: Collection[ast.AST]
    ) -> None:
        self._facts, self._values, self._breaks = facts, values, breaks
        self.chosen: list[ast.AST] = []

    def block(self, nodes: Iterable[ast.AST], has_run: bool) -> bool:
        for node in nodes:
            has_run = self._visit(node, has_run)
        return has_run

    def _maybe(self, nodes: Iterable[ast.AST], has_run: bool) -> bool:
        return self.block(nodes, has_run) and has_run

    def _visit(self, node: ast.AST, has_run: bool) -> bool:
        is_statement = isinstance(node, ast.stmt)
        has_run = self._inside(node, has_run and not (is_statement and node in self._breaks))
        if node in self._values and not has_run:
            self.chosen.append(node)
            return True
        return has_run and (is_statement or node not in self._breaks)

    def _inside(self, node: ast.AST, has_run: bool) -> bool:
        match node:
            case ast.If(test, body, orelse):
                starts = zip((body, orelse), self._test(test, has_run), strict=True)
                return all([self.block(arm, on) or always_leaves(arm) for arm, on in starts])
            case ast.IfExp(test, then, otherwise):
                if_true, if_false = self._test(test, has_run)
                return self._visit(then, if_true) & self._visit(otherwise, if_false)
            case ast.BoolOp():
                return all(self._operands(node, has_run))
            case ast.While(test, body, orelse):
                if_true, if_false = self._test(test, has_run)
                return self._maybe(orelse, self._maybe(body, if_true) and if_false)
            case ast.For(target, items, body, orelse) | ast.AsyncFor(target, items, body, orelse):
                has_run = self._maybe([target, *body], self._visit(items, has_run))
                return self._maybe(orelse, has_run)
            case ast.Assign(targets, value):
                return self.block([value, *targets], has_run)
            case ast.AnnAssign(target, _, value):
                return self.block(filter(None, [value, target]), has_run)
            case ast.Compare(left, _, [right, *rest]):
                return self._maybe(rest, self.block([left, right], has_run))
            case ast.Dict(keys, items):
                pairs = zip(keys, items, strict=True)
                return self.block((part for pair in pairs for part in pair if part), has_run)
            case ast.Lambda(_, result):
                self._visit(result, node in self._facts.def_use.arms)
                return has_run
            case ast.Call() if self._facts.scope.runtime_function(node):
                self.block(ast.iter_child_nodes(node), has_run)
                return True
            case ast.With(managers, body) if not may_swallow(node):
                return self.block([*managers, *body], has_run)
            case ast.Assert():  # `python -O` leaves it out
                return self._maybe(ast.iter_child_nodes(node), has_run)
        if isinstance(node, Comprehension):
            return self._comprehension(node, has_run)
        if isinstance(node, Definition):
            return has_run
        if hasattr(node, "body") or isinstance(node, ast.Match):
            return self._parts_may_not_run(node, has_run)
        return self.block(ast.iter_child_nodes(node), has_run)

    def _parts_may_not_run(self, node: ast.AST, has_run: bool) -> bool:
        """For `try`, `match` and their clauses, and a `with` that may swallow an error."""
        fields = (value for _, value in ast.iter_fields(node))
        parts = [value if isinstance(value, list) else [value] for value in fields]
        blocks = ([each for each in part if isinstance(each, ast.AST)] for part in parts)
        return all([self._maybe(block, has_run) for block in blocks])

    def _comprehension(self, node: Comprehension, has_run: bool) -> bool:
        first, *others = node.generators
        rest = [*first.ifs, *(part for loop in others for part in (loop.iter, *loop.ifs))]
        items = [child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr)]
        return self._maybe([*rest, *items], self._visit(first.iter, has_run))

    def _test(self, test: ast.expr, has_run: bool) -> tuple[bool, bool]:
        """The answers for a test that passes, and for one that fails."""
        if isinstance(test, ast.BoolOp):
            if_true, if_false = self._operands(test, has_run)
        elif isinstance(test, ast.UnaryOp) and is_negation(test):
            if_false, if_true = self._test(test.operand, has_run)
        else:
            if_true = if_false = self._visit(test, has_run)
        return (False, False) if test in self._breaks else (if_true, if_false)

    def _operands(self, node: ast.BoolOp, has_run: bool) -> tuple[bool, bool]:
        is_and, if_cut_short = isinstance(node.op, ast.And), True
        for value in node.values:
            if_true, if_false = self._test(value, has_run)
            has_run, at_exit = (if_true, if_false) if is_and else (if_false, if_true)
            if_cut_short &= at_exit
        return (has_run, if_cut_short) if is_and else (if_cut_short, has_run)
