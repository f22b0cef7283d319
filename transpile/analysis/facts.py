"""The analyses of one function, each run when it is first asked for."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from functools import cached_property

from transpile.analysis.flow import Bindings, Liveness
from transpile.analysis.forms import Forms
from transpile.analysis.kinds import Kind, Kinds
from transpile.analysis.module import ModuleFacts
from transpile.analysis.scope import Scope
from transpile.analysis.syntax import Function, called_name, path_of, walk

_NEVER_COMPILED = re.compile(
    r"^_*(repr|str|extra_repr|init|reset|load|save|from_(pretrained|config|dict|file)|convert|plot|show|draw|visuali[sz]e"
    r"|post_?process|pre_?process|download|export|getitem|collate)(_|$)|state_dict$"
)
_OUTSIDE_GRAPHS = {"backward", "zero_grad"}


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
        return Forms(self.scope, self.kinds.chains, self.kinds.of)

    @property
    def is_model_code(self) -> bool:
        """Whether the function computes with tensors, rather than driving a program that does."""
        return self._host.kinds.handles_tensors and not self._host.scope.drives_program

    @cached_property
    def may_be_compiled(self) -> bool:
        """Whether it is model code, and neither a training loop nor named as set-up or output."""
        if self._host is not self:
            return self._host.may_be_compiled
        called = {called_name(node) for node in self.scope.nodes if isinstance(node, ast.Call)}
        is_aside = _NEVER_COMPILED.search(self.scope.function.name) or called & _OUTSIDE_GRAPHS
        return self.is_model_code and not is_aside

    @property
    def is_helper(self) -> bool:
        """Whether the module calls this function itself, so that tensor work may follow."""
        name = self._host.scope.function.name
        return name != "forward" and name in self.scope.module.calls

    def computes_after(self, node: ast.expr) -> bool:
        """Whether an operation on tensors stands below the statement of `node`."""
        line = self.scope.statement_of(node).end_lineno or 0
        later = (n for n in self._host.scope.nodes if isinstance(n, ast.Call | ast.BinOp))
        return any(n.lineno > line and self.kinds.of(n) is Kind.TENSOR for n in later)

    def hands_on(self, value: ast.expr) -> bool:
        """Whether the variable that gets `value` is returned, or passed to a submodule."""
        chains = self.kinds.chains
        reads = (read for target in chains.targets_of(value) for read in chains.reads_of(target))
        return any(
            isinstance(node, ast.Return)
            or (isinstance(node, ast.Call) and (path_of(node.func) or "").startswith("self."))
            for read in reads
            for node in chains.ancestors(read)
        )

    @property
    def _host(self) -> FunctionFacts:
        """The function that this one is an arm of, or else itself."""
        is_arm = self.outer and self.scope.function.name in self.outer.scope.arm_names
        return self.outer._host if self.outer and is_arm else self


def functions_in(
    block: list[ast.stmt], prefix: str = "", owner: ast.ClassDef | None = None
) -> Iterator[tuple[str, Function, ast.ClassDef | None]]:
    """The functions and methods defined in `block`, with their qualified names and classes."""
    for node in walk(block, stop=Function | ast.ClassDef | ast.expr):
        if isinstance(node, Function):
            yield prefix + node.name, node, owner
        elif isinstance(node, ast.ClassDef):
            yield from functions_in(node.body, f"{prefix}{node.name}.", node)
