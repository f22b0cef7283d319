"""Scope analysis of one function: its names, and where each of its nodes stands."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, TypeVar, cast

from transpile.analysis.evidence import Evidence, Guessed
from transpile.analysis.python.module import ClassFacts, ModuleFacts
from transpile.analysis.python.syntax import (
    TRY_STATEMENTS,
    Comprehension,
    Function,
    Loop,
    end_of,
    free_names,
    may_swallow,
    names_bound,
    names_read,
    parameters_of,
    parents_in,
    path_of,
    start_of,
    walk,
)

_T = TypeVar("_T")
_ONE_ARMED = "transpile.runtime.unless", "transpile.runtime.when"
_ONLY_READ = ast.Attribute, ast.BinOp, ast.Call, ast.Compare, ast.Subscript


class Scope:
    """A `def`, with the lambdas and comprehensions in it."""

    def __init__(
        self,
        function: Function,
        module: ModuleFacts,
        owner: ast.ClassDef | None = None,
        outer: Scope | None = None,
    ) -> None:
        self.function, self.module, self.owner, self.outer = function, module, owner, outer
        self.evidence: Evidence = (outer.evidence if outer else Guessed()).within(function)
        self.nodes = list(walk(function.body, stop=Function | ast.ClassDef))
        self.parameters = [arg.arg for arg in parameters_of(function)]
        self.shared = {
            name
            for node in self.nodes
            if type(node) is ast.Global or type(node) is ast.Nonlocal
            for name in node.names
        }
        self._answers: dict[object, Any] = {}
        self._resolved: dict[str | None, str] = {}

    @cached_property
    def locals(self) -> set[str]:
        # Without `:=`, no name is bound inside an expression, and those are most of the nodes.
        has_walrus = ast.NamedExpr in map(type, self.nodes)
        bound = names_bound(self.function.body, () if has_walrus else _ONLY_READ)
        return {*self.parameters, *bound} - self.shared

    @cached_property
    def parents(self) -> dict[ast.AST, ast.AST]:
        return parents_in([self.function, *self.nodes])

    def once(self, question: Callable[[Scope], _T]) -> _T:
        """For a search of the whole function, which each of its sites would otherwise repeat."""
        if question not in self._answers:
            self._answers[question] = question(self)
        return cast(_T, self._answers[question])

    @cached_property
    def class_facts(self) -> ClassFacts:
        """The facts of the class that `self` most likely belongs to."""
        if self.owner:
            return self.module.class_facts(self.owner)
        return self.outer.class_facts if self.outer else ClassFacts()

    def binds(self, name: str) -> bool:
        """Whether `name` is a variable of this function or one around it, and no import."""
        if name in self.locals:
            return name not in self._imported
        return self.outer is not None and self.outer.binds(name)

    @cached_property
    def _imported(self) -> list[str]:
        return names_bound(node for node in self.nodes if isinstance(node, ast.alias))

    def locals_at(self, node: ast.AST) -> set[str]:
        """The function's locals, less those that a comprehension or lambda around `node` hides."""
        hidden: set[str] = set()
        for ancestor in self.ancestors(node):
            if isinstance(ancestor, Comprehension):
                hidden.update(names_bound(loop.target for loop in ancestor.generators))
            elif isinstance(ancestor, ast.Lambda):
                hidden.update(arg.arg for arg in parameters_of(ancestor))
        return self.locals - hidden

    @cached_property
    def decorators(self) -> set[str]:
        return {self.resolve(getattr(node, "func", node)) for node in self.function.decorator_list}

    def is_recursive_call(self, call: ast.Call) -> bool:
        return path_of(call.func) in (self.function.name, f"self.{self.function.name}")

    def resolve(self, expr: ast.expr) -> str:
        """The full name of an import or a builtin, as in `torch.relu` and `print`; else empty."""
        path = path_of(expr)
        if path not in self._resolved:
            is_global = path and not self.binds(path.partition(".")[0])
            self._resolved[path] = self.module.resolve(path) if path and is_global else ""
        return self._resolved[path]

    def runtime_function(self, node: ast.AST | None) -> str:
        """The name of the `transpile.runtime` function that `node` calls; else empty.

        `when` and `unless` count as `where`, with `unchanged_by` for their other arm.
        """
        full_name = self.resolve(node.func) if isinstance(node, ast.Call) else ""
        if full_name in _ONE_ARMED:
            return "where"
        namespace, _, name = full_name.rpartition(".")
        return name if namespace == "transpile.runtime" else ""

    def arms_of(self, call: ast.Call) -> list[ast.expr]:
        """The arguments of a runtime call that may be functions for it to run."""
        return call.args[:2] if self.resolve(call.func) in _ONE_ARMED else call.args

    def unchanged_by(self, call: ast.Call) -> list[ast.expr]:
        """What a `when` or `unless` gives if its arm does not run. Empty for any other call."""
        state = call.args[2:] if self.resolve(call.func) in _ONE_ARMED else []
        return [ast.Tuple(state, ast.Load())] if state[1:] else state

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        while (node := self.parents[node]) is not self.function:
            yield node

    def statement_of(self, node: ast.AST) -> ast.stmt:
        return next(n for n in (node, *self.ancestors(node)) if isinstance(n, ast.stmt))

    def block_of(self, statement: ast.stmt) -> list[ast.stmt]:
        fields = (value for _, value in ast.iter_fields(self.parents[statement]))
        return next(value for value in fields if isinstance(value, list) and statement in value)

    def statements_after(self, statement: ast.stmt) -> list[ast.stmt]:
        block = self.block_of(statement)
        return block[block.index(statement) + 1 :]

    def may_catch(self, node: ast.AST) -> bool:
        """Whether a `try`, or a context manager that is not torch's, sees what `node` raises."""
        return any(
            isinstance(ancestor, TRY_STATEMENTS)
            or (isinstance(ancestor, ast.With | ast.AsyncWith) and may_swallow(ancestor))
            for ancestor in self.ancestors(node)
        )

    @cached_property
    def captured(self) -> set[str]:
        """The names seen by closures that may run at any later time."""
        return set().union(*self._closures.values())

    def captured_at(self, site: ast.AST) -> set[str]:
        """The same, less the closures that are made only after `site` is done with."""
        loops = [node for node in self.ancestors(site) if isinstance(node, Loop)]
        last = loops[-1] if loops else self.statement_of(site)
        return set().union(
            *(names for n, names in self._closures.items() if start_of(n) < end_of(last))
        )

    def named_before(self, site: ast.AST) -> set[str]:
        """The names that code above `site` binds or annotates, on any path."""
        start = start_of(site)
        return {*self.parameters, *(name for name, end in self._first_ends.items() if end <= start)}

    @cached_property
    def _first_ends(self) -> dict[str, tuple[int, int]]:
        """For each name, the earliest end of a statement that binds it."""
        statements = sorted((n for n in self.nodes if isinstance(n, ast.stmt)), key=end_of)
        return {name: end_of(node) for node in statements[::-1] for name in names_bound(node)}

    @cached_property
    def _closures(self) -> dict[ast.AST, set[str]]:
        found: dict[ast.AST, set[str]] = {}
        for node in self.nodes:
            if isinstance(node, Function) and node.name in self.arm_names:
                found[node] = Scope(node, self.module, outer=self).captured & free_names(node)
            elif isinstance(node, Function | ast.Lambda):
                if not self.runtime_function(self.parents[node]):
                    found[node] = set(free_names(node))
            elif isinstance(node, ast.ClassDef) or (
                isinstance(node, ast.GeneratorExp) and not self._is_consumed_at_once(node)
            ):
                found[node] = names_read(node)
        return found

    @cached_property
    def arm_names(self) -> set[str]:
        """The names that are handed to the runtime, which calls them at once or never."""
        calls = (n for n in self.nodes if isinstance(n, ast.Call) and self.runtime_function(n))
        handed = (arg for call in calls for arg in self.arms_of(call)[1:3])
        return {arg.id for arg in handed if isinstance(arg, ast.Name)}

    def _is_consumed_at_once(self, generator: ast.GeneratorExp) -> bool:
        parent = self.parents[generator]
        consumers = {"all", "any", "dict", "list", "max", "min", "set", "sorted", "sum", "tuple"}
        return isinstance(parent, ast.Call) and self.resolve(parent.func) in consumers

    @cached_property
    def inspects_itself(self) -> bool:
        """Whether the function looks at its own variables, and so would notice new ones."""
        return any(
            isinstance(node, ast.Call)
            and (
                self.resolve(node.func) in {"locals", "eval", "exec", "inspect.currentframe"}
                or (self.resolve(node.func) in {"vars", "dir"} and not node.args)
                or self.resolve(node.func) == "sys._getframe"
            )
            for node in self.nodes
        )
