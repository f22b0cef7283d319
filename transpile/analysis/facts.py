"""The analyses of one function, each run when it is first asked for."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import TypeVar

from transpile.analysis.heuristics import never_compiled
from transpile.analysis.python.liveness import Bindings, Liveness
from transpile.analysis.python.local_calls import callers_of
from transpile.analysis.python.module import ModuleFacts
from transpile.analysis.python.reaching_definitions import DefUseChains
from transpile.analysis.python.scope import Scope
from transpile.analysis.python.syntax import Definition, Function, statements_in
from transpile.analysis.tensors.inference import KindInference
from transpile.analysis.tensors.provenance import Provenance

_T = TypeVar("_T")


class FunctionFacts:
    def __init__(
        self,
        function: Function,
        module: ModuleFacts,
        owner: ast.ClassDef | None = None,
        outer: FunctionFacts | None = None,
    ) -> None:
        self.scope: Scope = Scope(function, module, owner, outer.scope if outer else None)
        self.kinds: KindInference = KindInference(self.scope, outer.kinds if outer else None)
        self.outer = outer

    @cached_property
    def liveness(self) -> Liveness:
        return Liveness(self.scope.function.body)

    @cached_property
    def bindings(self) -> Bindings:
        return Bindings(self.scope.function)

    @property
    def def_use(self) -> DefUseChains:
        return self.kinds.def_use

    @cached_property
    def provenance(self) -> Provenance:
        return Provenance(self.scope, lambda: self.kinds.def_use, self.kinds.of)

    def guess(self, heuristic: Callable[[Scope], _T]) -> _T | None:
        """What a heuristic holds against the function, of which an arm counts as a part."""
        scope = self.whole.scope
        return scope.evidence.guess(scope.once, heuristic)

    @cached_property
    def handles_tensors(self) -> bool:
        whole = self.whole
        return not whole.scope.evidence.guess(lambda: not whole.kinds.handles_tensors)

    @property
    def may_be_compiled(self) -> bool:
        """Whether it computes with tensors, and shows no sign of setup, input or output."""
        signs = never_compiled.is_excluded, never_compiled.by_name_or_code, never_compiled.as_setup
        return self.handles_tensors and not any(map(self.guess, signs))

    def callers(self) -> Iterator[tuple[FunctionFacts, ast.Call]]:
        """The calls of this function that stand in the module's own model code."""
        for scope, call in callers_of(self.whole.scope):
            facts = scope and FunctionFacts(scope.function, scope.module, scope.owner)
            if facts and facts.may_be_compiled:
                yield facts, call

    @property
    def whole(self) -> FunctionFacts:
        """The function that this one is an arm of, or else itself."""
        is_arm = self.outer and self.scope.function.name in self.outer.scope.arm_names
        return self.outer.whole if self.outer and is_arm else self


def facts_within(facts: FunctionFacts) -> Iterator[FunctionFacts]:
    """`facts`, and those of every function that is nested in its own."""
    yield facts
    for _, inner, owner in functions_in(facts.scope.function.body):
        yield from facts_within(FunctionFacts(inner, facts.scope.module, owner, facts))


def functions_in(
    block: list[ast.stmt], prefix: str = "", owner: ast.ClassDef | None = None
) -> Iterator[tuple[str, Function, ast.ClassDef | None]]:
    """The functions and methods defined in `block`, with their qualified names and classes."""
    for node in statements_in(block, Definition):
        if isinstance(node, Function):
            yield prefix + node.name, node, owner
        elif isinstance(node, ast.ClassDef):
            yield from functions_in(node.body, f"{prefix}{node.name}.", node)
