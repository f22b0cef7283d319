"""Scope analysis of one function: its names, and where each of its nodes stands."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property

from transpile.analysis.evidence import Evidence, Guessed
from transpile.analysis.memo import Memo
from transpile.analysis.python.module import ClassFacts, ModuleFacts
from transpile.analysis.python.syntax import (
    TRY_STATEMENTS,
    Comprehension,
    Definition,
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
    statements_in,
    walk,
)

_ONE_ARMED = "transpile.runtime.unless", "transpile.runtime.when"
_EAGER = {"all", "any", "dict", "list", "max", "min", "set", "sorted", "sum", "tuple"}
"""These use a generator up at once."""
_SEE_THE_FRAME = {"eval", "exec", "inspect.currentframe", "locals", "sys._getframe"}
_ONLY_READ = ast.Attribute, ast.BinOp, ast.Call, ast.Compare, ast.Subscript


class Scope(Memo):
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
        self.nodes = list(walk(function.body, stop=Definition))
        self.parameters = [arg.arg for arg in parameters_of(function)]
        declarations = (n for n in self.nodes if type(n) is ast.Global or type(n) is ast.Nonlocal)
        self.shared = {name for node in declarations for name in node.names}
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

    @cached_property
    def calls(self) -> list[ast.Call]:
        return [node for node in self.nodes if type(node) is ast.Call]

    @cached_property
    def mentions(self) -> defaultdict[str, list[ast.Name]]:
        """The reads, assignments and deletions of each name."""
        found = defaultdict(list)
        for node in self.nodes:
            if type(node) is ast.Name:
                found[node.id].append(node)
        return found

    def only_assignment(self, name: str) -> ast.Assign | None:
        """The assignment of a variable that nothing else binds."""
        stores = [node for node in self.mentions[name] if not isinstance(node.ctx, ast.Load)]
        parent = self.parents[stores[0]] if len(stores) == 1 else None
        return parent if isinstance(parent, ast.Assign) and name not in self.parameters else None

    @cached_property
    def class_facts(self) -> ClassFacts:
        """The facts of the class that `self` most likely belongs to."""
        if self.owner:
            return self.module.class_facts(self.owner)
        return self.outer.class_facts if self.outer else ClassFacts()

    def home_of(self, name: str) -> Scope | None:
        """This scope or the nearest one around it in which `name` is local."""
        return self if name in self.locals else self.outer and self.outer.home_of(name)

    def binds(self, name: str) -> bool:
        """Whether `name` is a variable of this function or one around it, and no import."""
        home = self.home_of(name)
        return home is not None and name not in home._imported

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

    def called(self, node: ast.AST | None) -> str:
        """The same for the callee, if `node` is a call."""
        return self.resolve(node.func) if type(node) is ast.Call else ""

    def runtime_function(self, node: ast.AST | None) -> str:
        """The name of the `transpile.runtime` function that `node` calls; else empty.

        `when` and `unless` count as `where`, with `unchanged_by` for their other arm.
        """
        if (full_name := self.called(node)) in _ONE_ARMED:
            return "where"
        namespace, _, name = full_name.rpartition(".")
        return name if namespace == "transpile.runtime" else ""

    @cached_property
    def runtime_functions(self) -> set[str]:
        """The same, for all of its calls."""
        return set(filter(None, map(self.runtime_function, self.calls)))

    def arms_of(self, call: ast.Call) -> list[ast.expr]:
        """The arguments of a runtime call that may be functions for it to run."""
        return call.args[:2] if self.called(call) in _ONE_ARMED else call.args

    def unchanged_by(self, call: ast.Call) -> list[ast.expr]:
        """What a `when` or `unless` gives if its arm does not run. Empty for any other call."""
        state = call.args[2:] if self.called(call) in _ONE_ARMED else []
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
        statements = sorted(statements_in(self.function.body, Definition), key=end_of)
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
                isinstance(node, ast.GeneratorExp) and self.called(self.parents[node]) not in _EAGER
            ):
                found[node] = names_read(node)
        return found

    @cached_property
    def arm_names(self) -> set[str]:
        """The names that are handed to the runtime, which calls them at once or never."""
        calls = filter(self.runtime_function, self.calls)
        handed = (arg for call in calls for arg in self.arms_of(call)[1:3])
        return {arg.id for arg in handed if isinstance(arg, ast.Name)}

    @cached_property
    def inspects_itself(self) -> bool:
        """Whether the function looks at its own variables, and so would notice new ones."""
        return any(
            self.called(call) in _SEE_THE_FRAME
            or (self.called(call) in ("dir", "vars") and not call.args)
            for call in self.calls
        )
