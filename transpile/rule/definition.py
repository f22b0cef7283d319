"""The declaration of a rule, and how its parts decide on a site."""

from __future__ import annotations

import ast
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from transpile.observations import BreakKind
from transpile.rule.code import Fix
from transpile.rule.desugaring import Desugaring
from transpile.rule.pattern import Pattern
from transpile.rule.site import Reason, Site
from transpile.rule.template import Template, fields_of

NodeType = type[ast.stmt] | type[ast.expr]
Condition = Callable[[Site[Any]], str | None]
"""Gives the reason to leave a site alone, or None."""
MayBeTensor = Callable[[ast.expr], bool]
"""False for an expression that is visibly no tensor, and was not read from one."""

NO_TORCH = Reason("the name `torch` is not available here", "add `import torch` to the module")
_NO_PLAIN_FORM = Reason(
    "there is no plain form: this repair needs transpile.runtime",
    "use the default style for this file, if it may depend on transpile",
)


def _no_replacement(site: Site[Any]) -> Fix:
    raise NotImplementedError("the rule only explains")


@dataclass(frozen=True, kw_only=True, eq=False)
class Rule:
    """One repair. A rule module binds an instance to `RULE`, and its docstring describes it."""

    name: str
    message: str
    """What the finding says about a site that can be repaired, or that the rule only explains."""
    breaks: BreakKind = BreakKind.OTHER
    pattern: Callable[[Site[Any]], bool]
    """A `Pattern`, or a function that tells whether a node is a break of this kind."""
    node: NodeType | tuple[NodeType, ...] = ()
    """The types of node to try. A `Pattern` gives its own."""
    calls: Collection[str] = ()
    """For the screen: the callees that matter, as in `print`, `math.*` or the method `.item`."""
    screen: Callable[[Any, MayBeTensor], bool] | None = None
    """For the screen: whether a node may be a site, going by its syntax alone."""
    conditions: Sequence[Condition] = ()
    """What makes the edit legal. They are always checked."""
    heuristics: Sequence[Condition] = ()
    """What makes it worthwhile. They are skipped where a run has broken the graph."""
    never_compiled: Sequence[Condition] = ()
    """Heuristics that give a sign, beyond the engine's own, that the site is never compiled."""
    replacement: Callable[[Site[Any]], Fix] = _no_replacement
    """A `Template` or a function. Without one, the rule only explains a break."""
    desugaring: Callable[[Site[Any]], Desugaring | None] | None = None
    """Reshapes the sites that `replacement` cannot take as they stand."""
    plain_conditions: Sequence[Condition] = ()
    """Further conditions under `--plain`."""
    plain_replacement: Callable[[Site[Any]], Fix] | None = None
    """The form that needs nothing but torch, if there is one."""
    priority: int = 0
    """Of the rules that can repair one site, the highest does."""
    outer_first: bool | Callable[[Site[Any]], bool] = False
    """Whether the sites inside one of its own wait for it. As a rule, inner sites go first."""
    always_breaks: bool = False
    """Whether a site that is not repaired is sure to break the graph."""
    last_resort: bool = False
    """Whether it takes only what the other rules leave, with one edit for all that follows."""
    advice: str = ""
    """What to change by hand at a site that is not repaired."""
    cost: str = ""
    """What compiled code gives up for this repair. A rule with a cost is off until enabled."""
    is_free_in_export: bool = False
    """Whether export avoids that cost, and so turns the rule on for a loop that needs it."""
    doc: str = field(default="", repr=False)
    """By default, the docstring of the rule's module."""

    def __post_init__(self) -> None:
        if isinstance(self.pattern, Pattern):
            object.__setattr__(self, "node", tuple({a.node for a in self.pattern.alternatives}))
        if not self.node:
            raise ValueError("a rule whose pattern is a function must give `node`")
        for template in (self.replacement, self.plain_replacement):
            if isinstance(template, Template):
                _check_holes(self.pattern, template)

    @property
    def only_explains(self) -> bool:
        return self.replacement is _no_replacement

    @property
    def summary(self) -> str:
        return self.doc.strip().partition("\n")[0]

    def match(self, site: Site[Any]) -> Site[Any] | None:
        """`site` with the holes of the pattern, if it is one of this rule's."""
        if isinstance(self.pattern, Pattern):
            return self.pattern.match(site)
        return site if self.pattern(site) else None

    def refusals(self, site: Site[Any], plain: bool) -> Iterator[str]:
        """The reasons to leave a matched site alone. Each is worked out only when asked for."""
        replacement = self.plain_replacement if plain else self.replacement
        if replacement is None and not self.only_explains:
            yield _NO_PLAIN_FORM
            return
        yield from _reasons(self.conditions, site)
        evidence = site.facts.scope.evidence.within(site.statement)
        yield from evidence.guess(_reasons, self.heuristics, site) or ()
        yield from _reasons(self.plain_conditions if plain else (), site)
        needs_torch = isinstance(replacement, Template) and "{torch}" in str(replacement.sources)
        if needs_torch and not site.torch:
            yield NO_TORCH
        if self.only_explains:
            yield self.message

    def fix(self, site: Site[Any], plain: bool) -> Fix:
        if plain and self.plain_replacement:
            return self.plain_replacement(site)
        return (self.desugaring(site) if self.desugaring else None) or self.replacement(site)


def _reasons(conditions: Sequence[Condition], site: Site[Any]) -> Iterator[str]:
    return filter(None, (condition(site) for condition in conditions))


def _check_holes(pattern: object, template: Template) -> None:
    if not isinstance(pattern, Pattern):
        raise ValueError("a Template takes its holes from a Pattern, and the rule has none")
    if len(template.sources) not in (1, len(pattern.alternatives)):
        raise ValueError("a Template needs one source, or one for each source of the Pattern")
    for index, alternative in enumerate(pattern.alternatives):
        source = template.source_for(index)
        if unknown := {name for name, _ in fields_of(source)} - {"rt", "torch", *alternative.paths}:
            raise ValueError(f"the pattern has no hole {{{min(unknown)}}} for {source!r}")
