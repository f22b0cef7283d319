"""What a rule sees: one node of a function, and the questions that it may ask there."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeVar

from transpile.analysis.annotations import Kind
from transpile.analysis.constructs.branches import Arm, Branch
from transpile.analysis.facts import FunctionFacts
from transpile.analysis.python import side_effects
from transpile.analysis.python.eager_only import truth_when_compiled
from transpile.analysis.python.lift_calls import Callee, callee_of
from transpile.analysis.python.syntax import Function, is_negation
from transpile.analysis.python.text import Text
from transpile.analysis.tensors import ranks

Node = TypeVar("Node", bound=ast.AST, covariant=True)
_T = TypeVar("_T")
_Other = TypeVar("_Other", bound=ast.AST)


class Reason(str):
    """Why a site is not repaired, with advice that suits it better than the rule's own."""

    advice: str

    def __new__(cls, text: str, advice: str = "") -> Reason:
        reason = super().__new__(cls, text)
        reason.advice = advice
        return reason


@dataclass(frozen=True)
class Site(Generic[Node]):
    """A node inside a function, with what is known about it."""

    node: Node
    facts: FunctionFacts
    """The analyses behind the methods. They are for `rules/shared/`, and may change."""
    _text: Text
    _names_in_use: set[str]
    _branch_refusal: Callable[[Site[Any], str | None], str | None]
    holes: Mapping[str, Any] = field(default_factory=dict)
    """What the holes of the rule's `Pattern` stand for."""
    _alternative: int = 0

    def at(self, node: _Other) -> Site[_Other]:
        """The site of another node of the same function."""
        return Site(node, self.facts, self._text, self._names_in_use, self._branch_refusal)

    def on_trial(self) -> Site[Node]:
        """The same site, on which `fresh_name` uses up no name."""
        return replace(self, _names_in_use=set())

    def guess(self, heuristic: Callable[[Site[Node]], _T]) -> _T | None:
        """For a heuristic inside a pattern. None where a run has broken the graph."""
        return self.facts.scope.evidence.guess(heuristic, self)

    # Where it stands

    @property
    def function(self) -> Function:
        return self.facts.scope.function

    @property
    def parent(self) -> ast.AST:
        return self.facts.scope.parents[self.node]

    @property
    def statement(self) -> ast.stmt:
        return self.facts.scope.statement_of(self.node)

    def ancestors(self) -> Iterator[ast.AST]:
        """From the parent outwards, short of the function."""
        return self.facts.scope.ancestors(self.node)

    def statements_after(self) -> list[ast.stmt]:
        """Those that follow its statement in the same block."""
        return self.facts.scope.statements_after(self.statement)

    def may_be_caught(self) -> bool:
        """Whether a `try`, or a context manager that is not torch's, sees what it raises."""
        return self.facts.scope.may_catch(self.node)

    def has_comment(self, statement: ast.stmt) -> bool:
        return self._text.has_comment(statement)

    def starts_line(self, statement: ast.stmt) -> bool:
        return self._text.starts_line(statement)

    # Names

    @property
    def runtime(self) -> str:
        """The name for `transpile.runtime`. The engine adds the import if a fix uses it."""
        return self.facts.scope.module.runtime_name

    @property
    def torch(self) -> str:
        """The name for `torch`. Empty if the module has none, or a variable hides it."""
        scope = self.facts.scope
        return next((name for name in scope.module.torch_names if not scope.binds(name)), "")

    def resolve(self, expr: ast.expr) -> str:
        """The full name of an import or a builtin, as in `torch.relu` and `print`; else empty."""
        return self.facts.scope.resolve(expr)

    def callee(self, call: ast.Call) -> Callee:
        """Reads `x.sum()`, `torch.sum(x)` and `lift(x).sum()` alike."""
        return callee_of(self.facts.scope, call)

    def runtime_function(self, node: ast.AST | None) -> str:
        """The name of the `transpile.runtime` function that `node` calls; else empty."""
        return self.facts.scope.runtime_function(node)

    def fresh_name(self, stem: str) -> str:
        """A name that nothing else in the function uses."""
        candidates = (f"{stem}{n}" if n > 1 else stem for n in itertools.count(1))
        name = next(name for name in candidates if name not in self._names_in_use)
        self._names_in_use.add(name)
        return name

    # Values

    def kind(self, expr: ast.expr) -> Kind:
        return self.facts.kinds.of(expr)

    def is_tensor(self, expr: ast.expr) -> bool:
        """Whether the function shows that `expr` may be a tensor."""
        return self.kind(expr) is Kind.TENSOR

    def depends_on_tensor(self, test: ast.expr) -> bool:
        """Whether to ask for the truth of `test` is to read a tensor."""
        if truth_when_compiled(test, self.facts.scope) is not None:
            return False
        if isinstance(test, ast.BoolOp):
            return any(map(self.depends_on_tensor, test.values))
        if isinstance(test, ast.UnaryOp) and is_negation(test):
            return self.depends_on_tensor(test.operand)
        return self.kind(test) >= Kind.SCALAR

    def is_mask(self, expr: ast.expr) -> bool:
        return self.facts.provenance.is_mask(expr)

    def selects_rows(self, expr: ast.expr) -> bool:
        """Whether `expr` is `x[mask]`, `masked_select` or `unique`, on a tensor."""
        return self.facts.provenance.selects_rows(expr)

    def has_no_dimensions(self, expr: ast.expr) -> bool:
        return ranks.has_no_dimensions(self.facts, expr)

    def sources(
        self, expr: ast.expr, through: Callable[[ast.expr], list[ast.expr]] = lambda expr: []
    ) -> Iterator[ast.expr]:
        """`expr` and what it came from, by way of variables and the operands from `through`."""
        return self.facts.provenance.sources(expr, through)

    # Effects and control flow

    def changes_state(self, nodes: Iterable[ast.AST]) -> bool:
        """Whether running `nodes` visibly does more than compute a value."""
        return side_effects.changes_state(nodes, self.facts.scope)

    def runs_unseen_code(self, nodes: Iterable[ast.AST]) -> bool:
        """Whether `nodes` call anything but torch's functions and tensor methods."""
        return side_effects.runs_unseen_code(nodes, self.facts.scope)

    def branch(self, test: ast.expr, then: Arm, otherwise: Arm, is_final: bool = False) -> Branch:
        """What flows into and out of two arms that stand here. Nothing follows final ones."""
        return Branch(self.facts, self.node, test, then, otherwise, is_final)

    def branch_refusal(self, but: str | None = None) -> str | None:
        """Why no rule for branches and checks can repair this node, other than the reason `but`."""
        return self._branch_refusal(self, but)
