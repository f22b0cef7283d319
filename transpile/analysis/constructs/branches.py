"""What flows into and out of the two arms of a branch, and what stops them from moving."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from transpile.analysis.annotations import Kind
from transpile.analysis.facts import FunctionFacts
from transpile.analysis.memo import Memo
from transpile.analysis.python import side_effects
from transpile.analysis.python.liveness import Liveness, bound_by_test
from transpile.analysis.python.scope import Scope
from transpile.analysis.python.syntax import (
    Loop,
    called_name,
    loop_jumps,
    names_bound,
    names_read,
    shared_names,
    walk,
    walk_frame,
)


@dataclass(frozen=True)
class Arm(Memo):
    """Runs of statements, and then an expression that gives the arm's value, if it has one."""

    blocks: Sequence[Sequence[ast.stmt]] = ()
    value: ast.expr | None = None

    @cached_property
    def statements(self) -> list[ast.stmt]:
        return [statement for block in self.blocks for statement in block]

    @property
    def parts(self) -> list[ast.AST]:
        return [*self.statements, *filter(None, [self.value])]

    @cached_property
    def nodes(self) -> list[ast.AST]:
        return list(walk_frame(self.parts))

    @cached_property
    def assigned(self) -> list[str]:
        """The names that it binds, itself or through the `nonlocal` of a function in it."""
        return list(dict.fromkeys(names_bound(self.statements) + shared_names(self.statements)))

    def needs(self, outputs: Sequence[str]) -> frozenset[str]:
        """The names whose values from before the arm it may read or pass on."""
        return self.once(Arm._live_at_entry, frozenset(outputs))

    def _live_at_entry(self, outputs: frozenset[str]) -> frozenset[str]:
        return Liveness(self.statements, outputs | names_read(self.value or ())).at_entry

    @cached_property
    def results(self) -> dict[str, ast.expr]:
        """The last value of each variable that the arm sets. Its own value is called `return`."""
        found = dict(side_effects.assigned_values(self.nodes))
        returned = [node for node in self.nodes if isinstance(node, ast.Return)]
        value = returned[-1].value if returned else self.value
        if isinstance(value, ast.Tuple):
            return found | {f"return {i}": item for i, item in enumerate(value.elts)}
        return found | ({"return": value} if value else {})


@dataclass(frozen=True)
class Branch:
    """Two arms that are to become functions, of which `test` picks one."""

    facts: FunctionFacts
    node: ast.AST
    test: ast.expr
    then: Arm
    otherwise: Arm
    is_final: bool = False
    """Whether the function ends with the arms, so that no variable is needed afterwards."""
    live: frozenset[str] | None = None
    """The names needed afterwards, if those are not the ones needed after the statement."""

    @property
    def arms(self) -> tuple[Arm, Arm]:
        return self.then, self.otherwise

    @cached_property
    def statement(self) -> ast.stmt:
        return self.facts.scope.statement_of(self.node)

    @cached_property
    def assigned(self) -> list[str]:
        """If one arm assigns them all, in its order, so that its `return` reads as it does."""
        then, otherwise = self.then.assigned, self.otherwise.assigned
        return otherwise if set(then) < set(otherwise) else list(dict.fromkeys(then + otherwise))

    @cached_property
    def needed_later(self) -> list[str]:
        """The names that an arm assigns and later code reads."""
        if self.is_final or not self.assigned:
            return []
        live = self.facts.liveness.after[self.statement] if self.live is None else self.live
        return [name for name in self.assigned if name in live]

    @cached_property
    def outputs(self) -> list[str]:
        """The names that the arms return."""
        return [name for name in self.needed_later if name not in self.nonlocals]

    @cached_property
    def nonlocals(self) -> list[str]:
        """The names that the arms must assign where they are.

        Other code sees them while an arm runs, or they may have no value for an arm to pass on.
        """
        scope = self.facts.scope
        seen = scope.shared | scope.captured_at(self.node)
        passed_on = self._needs(self.needed_later) - self._needs([]) - self._bound
        return [
            name
            for name in self.assigned
            if name in seen or (name in passed_on and self.is_declared(name))
        ]

    def operands(self, arm: Arm) -> list[str]:
        """The names that `arm` both inherits and assigns. As a function, it must be passed them."""
        needed = arm.needs(self.outputs).difference(self.nonlocals, self._private)
        return [name for name in arm.assigned if name in needed]

    def possibly_unbound(self) -> str | None:
        needed = self._needs(self.outputs) & self.facts.scope.locals_at(self.node)
        return min((needed - self._bound - self._private) | self._orphans(), default=None)

    def undeclared(self) -> str | None:
        """A name that later code reads, and that one arm is the first to bind, on some paths."""
        passed_on = self._needs(self.needed_later) - self._needs([])
        names = passed_on.intersection(self.needed_later) & self.facts.scope.locals
        return min((name for name in names if not self.is_declared(name)), default=None)

    def _orphans(self) -> set[str]:
        """Names that other code reads in vain. Once the arms move, it would find a global."""
        scope, leaving = self.facts.scope, set(self.assigned).difference(self.needed_later)
        if not (leaving := {name for name in leaving if not self.is_declared(name)}):
            return set()
        inside = set(walk(part for arm in self.arms for part in arm.parts))
        names = [node for name in leaving for node in scope.mentions[name] if node not in inside]
        hidden = (n.arg for n in scope.once(_lambda_parameters) if n not in inside)
        return (leaving & names_read(names)).difference(names_bound(names), hidden)

    def is_declared(self, name: str) -> bool:
        """Whether the function has `name` ahead of the arms, so that `nonlocal` will find it."""
        scope = self.facts.scope
        return name in scope.shared or name in self._bound or name in scope.named_before(self.node)

    def _needs(self, outputs: Sequence[str]) -> frozenset[str]:
        return self.then.needs(outputs) | self.otherwise.needs(outputs)

    @cached_property
    def _bound(self) -> frozenset[str]:
        return self.facts.bindings.before[self.statement] | bound_by_test(self.test)

    @cached_property
    def _private(self) -> set[str]:
        """Names with no value ahead of the arms and no reader after. They fail alike as locals."""
        loops = [n for n in self.facts.scope.ancestors(self.node) if isinstance(n, Loop)]
        excluded = {*self.needed_later, *self.nonlocals, *names_bound([self.test, *loops])}
        for arm in self.arms:
            excluded |= arm.needs([]).difference(names_bound(arm.statements))
        return {name for name in self.assigned if not (name in excluded or self.is_declared(name))}

    def jump(self) -> str | None:
        """The keyword of something in an arm that would not work from inside a function."""
        for arm in self.arms:
            if jumps := loop_jumps(arm.statements):
                return type(jumps[0]).__name__.lower()
            if arm.value and names_bound(arm.value):
                return ":="
            for node in arm.nodes:
                if type(node) in _IMMOVABLE:
                    return _IMMOVABLE[type(node)]
                if isinstance(node, ast.comprehension) and node.is_async:
                    return "async for"
        return None

    def calls(self) -> list[ast.Call]:
        return [node for arm in self.arms for node in arm.nodes if isinstance(node, ast.Call)]

    def object_freed_early(self) -> str | None:
        """A local that keeps an object alive, such as a temporary directory, and is not read."""
        for arm in () if self.is_final else self.arms:
            for name, value in arm.results.items():
                is_object = called_name(value)[:1].isupper()
                is_dropped = name in arm.assigned and name not in self.outputs + self.nonlocals
                if is_object and is_dropped and self.facts.kinds.of(value) is not Kind.TENSOR:
                    return name
        return None

    def aliases(self, receivers: Sequence[str] = ()) -> set[str]:
        """The results that may share memory with something else, and those other things.

        `receivers` are the variables that take the arms' own values.
        """
        shared: set[str] = set()
        for arm in self.arms:
            inherited = arm.needs(self.outputs)
            passed_on = inherited.intersection(self.outputs).difference(arm.assigned)
            shared.update(filter(self._is_replaced, passed_on))
            for name, value in arm.results.items():
                sources = side_effects.may_alias(value)
                if sources and name.startswith("return"):
                    shared |= sources | set(receivers)
                elif sources and (name in self.outputs or "." in name):
                    shared |= sources | {name}
        return shared

    def _is_replaced(self, name: str) -> bool:
        """Whether an arm gives `name` a new tensor. `+=` does not, and an inner `where` may not."""
        values = side_effects.values_of(name, self.then.nodes + self.otherwise.nodes)
        return not all(map(self.facts.scope.runtime_function, values))


_IMMOVABLE: dict[type[ast.AST], str] = {
    ast.Yield: "yield",
    ast.YieldFrom: "yield from",
    ast.Await: "await",
    ast.AsyncFor: "async for",
    ast.AsyncWith: "async with",
    ast.Delete: "del",
    ast.Global: "global",
    ast.Nonlocal: "nonlocal",
}


def _lambda_parameters(scope: Scope) -> list[ast.arg]:
    return [node for node in scope.nodes if isinstance(node, ast.arg)]
