"""The analyses of one function, each run when it is first asked for."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from functools import cached_property

from transpile.analysis.heuristics.never_compiled import (
    ENTRY_POINTS,
    is_named_for_host,
    is_set_up,
    runs_in_forward,
    serves_host,
)
from transpile.analysis.python.liveness import Bindings, Liveness
from transpile.analysis.python.local_calls import callers_of
from transpile.analysis.python.module import ModuleFacts
from transpile.analysis.python.reaching_definitions import results_of
from transpile.analysis.python.scope import Scope
from transpile.analysis.python.syntax import Function, called_name, names_read, parameters_of, walk
from transpile.analysis.tensors.inference import Kind, Kinds
from transpile.analysis.tensors.masks import Forms
from transpile.analysis.tensors.ranks import Ranks

_TENSORS = Kind.LIKELY, Kind.TENSOR
_MOVES = {"cpu", "cuda", "to"}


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
        return self.is_model_code and not (self.serves_host or is_set_up(self.host.scope))

    @cached_property
    def serves_host(self) -> bool:
        """Whether it loads, saves, reports or drives a model, so that no break in it matters."""
        return serves_host(self.host.scope)

    @property
    def is_plainly_for_host(self) -> bool:
        """Whether its names say so too. Then no break in it is even worth explaining."""
        return is_named_for_host(self.host.scope) and self.serves_host

    @cached_property
    def writes_from_graph(self) -> bool:
        """Whether its messages would cut a graph: it takes tensors, or computes one to return."""
        scope, kinds = self.host.scope, self.host.kinds
        if not self.may_be_compiled:
            return False
        if scope.was_traced or scope.function.name in ENTRY_POINTS or runs_in_forward(scope):
            return True
        given = [arg for arg in parameters_of(scope.function) if arg.arg not in ("cls", "self")]
        if not given or scope.function.name == "__init__":
            return False
        bare = {arg.arg for arg in given if not arg.annotation}
        results = walk(results_of(scope.function), stop=ast.Call | ast.Attribute | ast.Subscript)
        # Whole models are moved and cast too.
        nodes = (node for node in walk(scope.function.body) if isinstance(node, ast.expr))
        expressions = (
            e for e in nodes if not (isinstance(e, ast.Call) and called_name(e) in _MOVES)
        )
        return (
            any(kinds.of_variable(arg.arg) is Kind.TENSOR for arg in given)
            or any(kinds.of(e) in _TENSORS for e in results if isinstance(e, ast.expr))
            or any(kinds.of(e) is Kind.TENSOR and bare & names_read(e) for e in expressions)
        )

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
