"""Says what one module does with a function's name, for the search of its callers.

No types are known, so a namesake counts too. That can only make a function look compiled.
"""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto

from transpile.analysis.annotations import Kind, annotated
from transpile.analysis.facts import functions_in
from transpile.analysis.heuristics.never_compiled import (
    ENTRY_POINTS,
    is_entry_by_name,
    is_step_by_name,
    is_test,
    runs_in_forward,
    serves_host,
)
from transpile.analysis.python.imports import Imports
from transpile.analysis.python.module import ModuleFacts
from transpile.analysis.python.scope import Scope
from transpile.analysis.python.syntax import Function, path_of, walk

# Any other decorator may hand the function to a caller that never names it.
_KEEP_CALLERS = {"classmethod", "staticmethod", "torch.inference_mode", "torch.no_grad"}
_RUNTIME = "transpile.runtime", "_transpile_runtime"


class Role(Enum):
    HOST = auto()
    """It is never compiled."""
    HELPER = auto()
    """It is compiled if a caller is."""
    ENTRY = auto()
    """It may be compiled whoever calls it."""
    TRACED = auto()
    """It is a model's own code, or is marked for compilation."""


@dataclass(frozen=True)
class Definition:
    role: Role
    name: str = ""
    is_method: bool = False
    owner: str = field(default="", compare=False)

    def __str__(self) -> str:
        return f"{self.owner}.{self.name}" if self.owner else self.name


UNKNOWN = Definition(Role.ENTRY)


class Mentions:
    def __init__(self, tree: ast.Module, is_package: bool) -> None:
        """What the module of a package imports, it exports."""
        self._tree, self._is_package = tree, is_package
        names = Imports(tree).names
        self._runtime = next((name for name in names if names[name].endswith(_RUNTIME)), "")
        self._module = ModuleFacts(tree, self._runtime, None)
        self._functions = list(functions_in(tree.body))

    def definitions(self, qualified_name: str) -> list[Definition]:
        return [self._describe(f, of) for name, f, of in self._functions if name == qualified_name]

    def star_gives(self, callee: Definition) -> bool:
        """Whether `import *` takes it from here. A name in `__all__` is a use in any case."""
        module, name = self._module, callee.name
        is_bound = name in module.functions or name in module.imports.names
        is_public = not (callee.is_method or name.startswith("_"))
        return is_bound and is_public and "__all__" not in module.globals

    def callers(self, callee: Definition, lines: Iterable[int]) -> Iterator[Definition]:
        """A use that is no call counts as an entry, since the function may travel from there.

        `lines` are those whose text holds the name. They spare a walk of the whole module.
        """
        if not self._tree.body:  # It could not be parsed.
            yield UNKNOWN
        holders: dict[Function, ast.ClassDef | None] = {}
        is_outside = False
        for line in lines:
            around = [(f, owner) for _, f, owner in self._functions if _spans(f, line)]
            holders.update(around)
            is_outside |= not around
        if is_outside and any(self._mentions(walk(self._tree, stop=Function), callee)):
            yield UNKNOWN
        for function, owner in holders.items():
            if is_test(function.name) and not _sets_up_compilation(function):
                continue
            calls = [node for node in walk(function) if isinstance(node, ast.Call)]
            probes = (part for c in calls if path_of(c.func) == "hasattr" for part in c.args)
            mentions = set(self._mentions(walk(function), callee)).difference(probes)
            direct = {call.func for call in calls}.difference(self._in_closures(function, calls))
            if not mentions <= direct:
                yield UNKNOWN
            elif mentions:
                yield self._describe(function, owner)

    def _in_closures(self, function: Function, calls: list[ast.Call]) -> Iterator[ast.AST]:
        """The code that anyone may call later. An arm of a repair runs at once."""
        given = [part for call in calls if self._is_runtime(call.func) for part in call.args]
        arms = {*given, *filter(None, map(path_of, given))}
        nested = (node for node in walk(function.body) if isinstance(node, Function | ast.Lambda))
        return walk(node for node in nested if getattr(node, "name", node) not in arms)

    def _is_runtime(self, node: ast.AST) -> bool:
        return isinstance(node, ast.Attribute) and path_of(node.value) == self._runtime

    def _mentions(self, nodes: Iterable[ast.AST], callee: Definition) -> Iterator[ast.AST]:
        for node in nodes:
            match node:
                case ast.Attribute(attr=callee.name) | ast.Constant(value=callee.name):
                    yield from [] if self._is_runtime(node) else [node]
                case ast.Name(id=callee.name) if self._may_name(callee):
                    yield node
                case ast.alias(name=callee.name) if node.asname or self._is_package:
                    yield node

    def _may_name(self, callee: Definition) -> bool:
        """Whether a bare name can stand for it here. A method has one only in its class."""
        imports = self._module.imports
        if any(function.name == callee.name for _, function, _ in self._functions):
            return True
        return not callee.is_method and (callee.name in imports.names or bool(imports.starred))

    def _describe(self, function: Function, owner: ast.ClassDef | None) -> Definition:
        role = self._role(Scope(function, self._module, owner))
        return Definition(role, function.name, owner is not None, owner.name if owner else "")

    def _role(self, scope: Scope) -> Role:
        name = scope.function.name
        if name in ENTRY_POINTS or runs_in_forward(scope):
            return Role.TRACED
        if _sets_up_compilation(scope.function):
            return Role.ENTRY
        if serves_host(scope) or (name == "__init__" and scope.class_facts.is_nn_module):
            return Role.HOST
        is_entry = (
            is_entry_by_name(name)
            or not scope.decorators <= _KEEP_CALLERS
            or (self._is_package and not name.startswith("_"))
            or _is_offered_by_model(scope)
        )
        return Role.ENTRY if is_entry else Role.HELPER


def _is_offered_by_model(scope: Scope) -> bool:
    """People compile `model.decode` from their own code, whoever else calls it."""
    function, facts = scope.function, scope.class_facts
    is_model = facts.is_nn_module or any(map(facts.defines, ENTRY_POINTS))
    gives_no_tensor = function.returns is not None and annotated(function.returns) is Kind.STATIC
    return is_model and not (function.name.startswith("_") or gives_no_tensor)


def _spans(function: Function, line: int) -> bool:
    top = min(node.lineno for node in (function, *function.decorator_list))
    return top <= line <= (function.end_lineno or top)


def _sets_up_compilation(function: Function) -> bool:
    """Even a host may compile a function that is nested in it, or define a model."""
    for node in walk([*function.decorator_list, *function.body]):
        match node:
            case ast.FunctionDef(name) if is_step_by_name(name):
                return True
            case ast.Name("compile") | ast.Attribute(attr="compile" | "optimize"):
                if path_of(node) != "re.compile":
                    return True
    return False
