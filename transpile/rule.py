"""The rule API. A rule says what to look for and what to write; the engine does the rest."""

from __future__ import annotations

import ast
import itertools
import string
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from transpile.analysis.facts import FunctionFacts
from transpile.analysis.tensors.inference import Kind

__all__ = ["Code", "Fix", "Reason", "Rule", "Site"]

Node = TypeVar("Node", bound=ast.AST, covariant=True)
_hole_numbers = itertools.count()


class Code:
    """Python source with `{holes}`, as in `Code("{x} * {x}", x=node)`.

    A hole takes an expression of the source, a run of its statements, other `Code`, or text.
    What comes from the source keeps its spelling, comments and line numbers, and gains
    parentheses where it needs them. Other `Code` and text are pasted in as they are.
    """

    def __init__(self, template: str, /, **holes: ast.expr | Sequence[ast.stmt] | Code | str):
        self._holes: dict[str, ast.expr | Sequence[ast.stmt]] = {}
        self._text = ""
        for literal, name, _, _ in string.Formatter().parse(template):
            self._text += literal
            if name is not None:
                self._fill(holes[name])

    def _fill(self, value: ast.expr | Sequence[ast.stmt] | Code | str) -> None:
        if isinstance(value, Code):
            self._holes.update(value._holes)
            text = value._text
        elif isinstance(value, str):
            text = value
        else:
            text = f"_hole{next(_hole_numbers)}_"
            self._holes[text] = value
        line = self._text.rpartition("\n")[2]
        indent = line[: len(line) - len(line.lstrip())]
        self._text += text.replace("\n", "\n" + indent)

    @classmethod
    def join(
        cls, separator: str, parts: Iterable[ast.expr | Sequence[ast.stmt] | Code | str]
    ) -> Code:
        holes = {f"part{index}": part for index, part in enumerate(parts)}
        return cls(separator.join(f"{{{name}}}" for name in holes), **holes)


@dataclass(frozen=True)
class Fix:
    """What stands in place of a site."""

    code: Code
    through: ast.stmt | None = None
    """A later statement of the same block. Everything up to it is replaced too."""
    line_of: ast.AST | None = None
    """Where tracebacks place the new code under the import hook. By default, at the site."""
    caveats: Sequence[str] = ()
    """What a plain form assumes, since no runtime checks it. The finding names these."""


@dataclass(frozen=True)
class Site(Generic[Node]):
    """A node inside a function, with what is known about it."""

    node: Node
    _facts: FunctionFacts
    _names_in_use: set[str]
    _has_comment: Callable[[ast.stmt], bool]
    _has_own_lines: Callable[[ast.stmt], bool]

    @property
    def runtime(self) -> str:
        """The name for `transpile.runtime`. The engine adds the import if a fix uses it."""
        return self._facts.scope.module.runtime_name

    def is_tensor(self, expr: ast.expr) -> bool:
        """Whether the function shows that `expr` may be a tensor."""
        return self._facts.kinds.of(expr) is Kind.TENSOR

    def resolve(self, expr: ast.expr) -> str:
        """The full name of an import or a builtin, as in `torch.relu` and `print`; else empty."""
        return self._facts.scope.resolve(expr)

    def fresh_name(self, stem: str) -> str:
        """A name that nothing else in the function uses."""
        candidates = (f"{stem}{n}" if n > 1 else stem for n in itertools.count(1))
        name = next(name for name in candidates if name not in self._names_in_use)
        self._names_in_use.add(name)
        return name


class Reason(str):
    """Why a site stays, with advice that suits it better than the rule's own."""

    advice: str

    def __new__(cls, text: str, advice: str = "") -> Reason:
        reason = super().__new__(cls, text)
        reason.advice = advice
        return reason


NodeType = type[ast.stmt] | type[ast.expr]
Condition = Callable[[Site[Any]], str | None]


def _no_replacement(site: Site[Any]) -> Fix:
    raise NotImplementedError("the rule only explains")


@dataclass(frozen=True, kw_only=True)
class Rule:
    """One repair. A rule module binds an instance to `RULE`, and its docstring describes it."""

    name: str
    message: str
    """What the finding says about a site that can be repaired or, with no `replacement`, stays."""
    node: NodeType | tuple[NodeType, ...]
    pattern: Callable[[Site[Any]], bool]
    """Whether a node of that type is a break of this kind."""
    conditions: Sequence[Condition] = ()
    """Each gives the reason to leave a site alone, or None."""
    replacement: Callable[[Site[Any]], Fix] = _no_replacement
    """Without one, the rule only explains a break that no rewrite cures."""
    plain_conditions: Sequence[Condition] = ()
    """Further conditions under `--plain`."""
    plain_replacement: Callable[[Site[Any]], Fix] | None = None
    """The form that needs nothing but torch, if there is one."""
    priority: int = 0
    """Of the rules that can repair one site, the highest does."""
    outer_first: bool = False
    """Whether the sites inside one of its own wait for it. As a rule, inner sites go first."""
    advice: str = ""
    """What to change by hand at a site that stays."""
    cost: str = ""
    """What compiled code gives up for this repair. A rule with a cost is off until enabled."""
    doc: str = field(default="", repr=False)
    """By default, the docstring of the rule's module."""

    @property
    def only_explains(self) -> bool:
        return self.replacement is _no_replacement

    @property
    def summary(self) -> str:
        return self.doc.strip().partition("\n")[0]
