"""A quick look at the syntax, which spares the analysis the code that no rule can match.

It is derived from the rules: from a `Pattern`, or from `node`, `calls` and `screen`.
`python tests/reformatted/sweep.py FOLDER` checks on real code that it hides no finding.
"""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from transpile.analysis.python.module import ModuleFacts
from transpile.analysis.python.syntax import path_of
from transpile.engine.nodes import Nodes
from transpile.engine.static_values import Settings, may_be_tensor
from transpile.rule import MayBeTensor, Pattern, Rule
from transpile.rule.names import Names
from transpile.rule.pattern import Path, follow


@dataclass(frozen=True)
class _Filter:
    """What one rule, or one alternative of its pattern, asks of a node."""

    rule: Rule
    node: Any
    calls: Names | None = None
    tensor: Path | None = None

    def passes(self, node: ast.AST, test: MayBeTensor) -> bool:
        if self.tensor is not None:
            hole = follow(node, self.tensor)
            if not (isinstance(hole, ast.expr) and test(hole)):
                return False
        return self.rule.screen is None or self.rule.screen(node, test)


class Screen:
    def __init__(self, rules: Sequence[Rule]) -> None:
        self._filters = [each for rule in rules for each in _filters_of(rule)]
        self._for_type: Callable[[type], list[_Filter]] = functools.cache(self._find_for_type)
        self._for_call: Callable[..., list[_Filter]] = functools.cache(self._find_for_call)

    def has_no_site(self, nodes: Nodes, module: ModuleFacts, owner: ast.ClassDef | None) -> bool:
        """For the nodes of an outermost function."""
        test = functools.partial(may_be_tensor, settings=Settings(nodes, module, owner))
        candidates = (node for kind in filter(self._for_type, [*nodes]) for node in nodes[kind])
        return not any(self.rules_for(node, module, test) for node in candidates)

    def rules_for(
        self, node: ast.AST, module: ModuleFacts, test: MayBeTensor = may_be_tensor
    ) -> list[Rule]:
        """The rules that may match `node`, in their order. It is asked about nearly every node."""
        kind = type(node)
        if kind is ast.Call or kind is ast.Expr:
            filters = self._for_call(kind, *_names_of(getattr(node, "value", node), module))
        else:
            filters = self._for_type(kind)
        rules: list[Rule] = []
        for each in filters:
            if each.rule not in rules and each.passes(node, test):
                rules.append(each.rule)
        return rules

    def unscreened(self, node: ast.AST) -> list[Rule]:
        """For code in which a run may have seen what the syntax does not show."""
        return list(dict.fromkeys(each.rule for each in self._for_type(type(node))))

    def _find_for_type(self, kind: type) -> list[_Filter]:
        return [each for each in self._filters if issubclass(kind, each.node)]

    def _find_for_call(self, kind: type, *names: str) -> list[_Filter]:
        filters = self._for_type(kind)
        return [f for f in filters if f.calls is None or any(name in f.calls for name in names)]


def _filters_of(rule: Rule) -> list[_Filter]:
    calls = Names(rule.calls) if rule.calls else None
    if not isinstance(rule.pattern, Pattern):
        return [_Filter(rule, rule.node, calls)]
    return [_Filter(rule, a.node, a.calls or calls, a.tensor) for a in rule.pattern.alternatives]


def _names_of(call: ast.AST, module: ModuleFacts) -> list[str]:
    """All that a callee may go by, since a variable may hide an import."""
    if type(call) is not ast.Call:
        return []
    method = [f".{call.func.attr}"] if type(call.func) is ast.Attribute else []
    return [*method, module.resolve(path_of(call.func) or "")]


@functools.lru_cache(maxsize=16)
def screen_for(*rules: Rule) -> Screen:
    return Screen(rules)
