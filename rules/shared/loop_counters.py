"""The counter that bounds a `while` loop. It stays a Python value, outside every `where`."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import dropwhile, takewhile

from transpile.analysis.annotations import Kind
from transpile.analysis.constructs.branches import Arm
from transpile.analysis.python.syntax import names_read, shared_names, walk
from transpile.rule import Code, Site

from .jumps import jumps_in

_PLAIN = (
    *(ast.Name, ast.Constant, ast.Attribute, ast.BinOp, ast.UnaryOp, ast.Compare, ast.BoolOp),
    *(ast.operator, ast.unaryop, ast.cmpop, ast.boolop, ast.expr_context, ast.Subscript),
)
_LOOKUPS = ast.Attribute | ast.Subscript | ast.Call


@dataclass
class Stretch:
    """A part of the body that runs only until the loop stops."""

    runs: list[list[ast.stmt]] = field(default_factory=list)
    bounds: Sequence[ast.expr | Code] = ()
    """Tests on the counter. If one holds at the end of the stretch, the loop is over."""

    @property
    def statements(self) -> list[ast.stmt]:
        return [statement for run in self.runs for statement in run]


@dataclass(frozen=True)
class Budget:
    site: Site[ast.While]
    counter: str
    update: ast.stmt

    @cached_property
    def header(self) -> list[ast.expr]:
        """The leading parts of the loop's test, which stay there."""
        return list(takewhile(self._is_python, _parts(self.site.node.test, ast.And)))

    @cached_property
    def conditions(self) -> list[ast.expr]:
        """The parts that follow, up to the last that is not Python. They move into the body."""
        rest = _parts(self.site.node.test, ast.And)[len(self.header) :]
        return list(dropwhile(self._is_python, rest[::-1]))[::-1]

    @cached_property
    def _trailer(self) -> list[ast.expr]:
        """The remaining parts. They are still asked after the conditions, which may raise."""
        return _parts(self.site.node.test, ast.And)[len(self.header) + len(self.conditions) :]

    @cached_property
    def parts(self) -> list[Stretch | ast.stmt]:
        """The body, as stretches and the statements between them that run on every iteration."""
        spent = [Code("not {part}", part=part) for part in self._trailer]
        found: list[Stretch | ast.stmt] = [Stretch(bounds=spent)] if self.conditions else []
        for run in self._runs():
            is_new_run = True
            for statement in run:
                bounds = self._bounds_in(statement)
                if statement is self.update or (bounds and self._only_breaks(statement)):
                    found.append(statement)
                    continue
                if not found or not isinstance(last := found[-1], Stretch) or last.bounds:
                    found.append(last := Stretch())
                if is_new_run or not last.runs:
                    last.runs.append([])
                last.runs[-1].append(statement)
                last.bounds, is_new_run = bounds, False
        return found

    def _runs(self) -> list[list[ast.stmt]]:
        """The update goes to an end of the body if nothing can tell, which saves a stretch."""
        body = self.site.node.body
        index = body.index(self.update)
        above, below = body[:index], body[index + 1 :]
        if self._update_can_move:
            if not self._notices_update(below):
                return [above, below, [self.update]]
            if not self._notices_update(above) and not self.conditions:
                return [[self.update], above, below]
        return [body]

    @property
    def _update_can_move(self) -> bool:
        """An attribute or a length may change unseen, and `+=` on a tensor reaches its aliases."""
        facts = self.site.facts
        is_number = facts.kinds.of_variable(self.counter) is Kind.STATIC
        return (
            (is_number or isinstance(self.update, ast.Assign))
            and not any(isinstance(node, _LOOKUPS) for node in walk(self.update))
            and not facts.scope.may_catch(self.site.node)
        )

    def _notices_update(self, block: list[ast.stmt]) -> bool:
        return self.counter in names_read(block) or bool(jumps_in(block))

    def _bounds_in(self, statement: ast.stmt) -> list[ast.expr]:
        match statement:
            case ast.If(test, [*steps, ast.Break() | ast.Return()], []) if not jumps_in(steps):
                parts = _parts(test, ast.Or)
                return [p for p in parts if self._is_python(p) and self.counter in names_read(p)]
        return []

    def _only_breaks(self, statement: ast.stmt) -> bool:
        match statement:
            case ast.If(test, [ast.Break()], []):
                return self._is_python(test)
        return False

    def _is_python(self, expr: ast.expr) -> bool:
        """Whether `expr` is harmless, and made of the counter and of what the loop leaves alone."""
        for node in walk(expr):
            is_length = isinstance(node, ast.Call) and self.site.resolve(node.func) == "len"
            if not (is_length or isinstance(node, _PLAIN)):
                return False
        assigned = Arm([self.site.node.body]).assigned
        changing = {*assigned, *self._rebound_elsewhere} - {self.counter}
        return not (names_read(expr) & changing or self.site.depends_on_tensor(expr))

    @cached_property
    def _rebound_elsewhere(self) -> list[str]:
        """The names that a call may assign, through `nonlocal`."""
        return shared_names(self.site.function.body)

    @property
    def bounds_the_loop(self) -> bool:
        loop, scope = self.site.node, self.site.facts.scope
        others = [
            statement for statement in loop.body + loop.orelse if statement is not self.update
        ]
        if self.counter in {*Arm([others]).assigned, *scope.shared, *scope.captured}:
            return False
        is_tested = self.counter in names_read(self.header + self._trailer) or any(
            map(self._bounds_in, loop.body)
        )
        return is_tested and self._is_python(self.update.value)  # type: ignore[attr-defined]


def budget_of(site: Site[ast.While]) -> Budget | None:
    return next((budget for budget in _candidates(site) if budget.bounds_the_loop), None)


def _candidates(site: Site[ast.While]) -> Iterator[Budget]:
    for statement in site.node.body:
        match statement:
            case ast.AugAssign(ast.Name(name)):
                yield Budget(site, name, statement)
            case ast.Assign([ast.Name(name)], ast.BinOp() as value) if name in names_read(value):
                yield Budget(site, name, statement)


def _parts(test: ast.expr, operator: type[ast.boolop]) -> list[ast.expr]:
    if isinstance(test, ast.BoolOp) and isinstance(test.op, operator):
        return [part for value in test.values for part in _parts(value, operator)]
    return [test]
