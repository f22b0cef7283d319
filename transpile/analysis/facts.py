"""The analyses of one function, each run when it is first asked for."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from functools import cached_property

from transpile.analysis.flow import Bindings, Liveness
from transpile.analysis.forms import Forms
from transpile.analysis.helpers import callers_of
from transpile.analysis.kinds import Kinds
from transpile.analysis.module import ModuleFacts
from transpile.analysis.purpose import is_never_compiled
from transpile.analysis.ranks import Ranks
from transpile.analysis.scope import Scope
from transpile.analysis.syntax import Function, walk


class FunctionFacts:
    def __init__(
        self,
        function: Function,
        module: ModuleFacts,
        owner: ast.ClassDef | None = None,
        outer: FunctionFacts | None = None,
    ) -> None:
        self.scope: Scope = Scope(function, module, owner, outer.scope if outer else None)
        self.kinds: Kinds = Kinds(self.scope, outer.kinds if outer else None)
        self.outer = outer

    @cached_property
    def liveness(self) -> Liveness:
        return Liveness(self.scope.function.body)

    @cached_property
    def bindings(self) -> Bindings:
        return Bindings(self.scope.function)

    @cached_property
    def forms(self) -> Forms:
        return Forms(self.scope, lambda: self.kinds.chains, self.kinds.of)

    @cached_property
    def ranks(self) -> Ranks:
        return Ranks(self.scope, self.kinds, self.forms)

    @property
    def is_model_code(self) -> bool:
        """Whether the function computes with tensors, rather than driving a program that does."""
        host = self.host
        return host.scope.was_traced or (
            host.kinds.handles_tensors and not host.scope.drives_program
        )

    @cached_property
    def may_be_compiled(self) -> bool:
        """Whether it is model code, and nothing shows that it serves set-up, input or output."""
        return self.is_model_code and not is_never_compiled(self.host.scope)

    def callers(self) -> Iterator[tuple[FunctionFacts, ast.Call]]:
        """The calls of this function that stand in the module's own model code."""
        for scope, call in callers_of(self.host.scope):
            facts = scope and FunctionFacts(scope.function, scope.module, scope.owner)
            if facts and facts.may_be_compiled:
                yield facts, call

    @property
    def host(self) -> FunctionFacts:
        """The function that this one is an arm of, or else itself."""
        is_arm = self.outer and self.scope.function.name in self.outer.scope.arm_names
        return self.outer.host if self.outer and is_arm else self


def facts_within(facts: FunctionFacts) -> Iterator[FunctionFacts]:
    """`facts`, and those of every function that is nested in its own."""
    yield facts
    for _, inner, owner in functions_in(facts.scope.function.body):
        yield from facts_within(FunctionFacts(inner, facts.scope.module, owner, facts))


def functions_in(
    block: list[ast.stmt], prefix: str = "", owner: ast.ClassDef | None = None
) -> Iterator[tuple[str, Function, ast.ClassDef | None]]:
    """The functions and methods defined in `block`, with their qualified names and classes."""
    for node in walk(block, stop=Function | ast.ClassDef | ast.expr):
        if isinstance(node, Function):
            yield prefix + node.name, node, owner
        elif isinstance(node, ast.ClassDef):
            yield from functions_in(node.body, f"{prefix}{node.name}.", node)
