"""Where a break is worth explaining."""

from __future__ import annotations

import ast
from typing import Any

from transpile.analysis.facts import FunctionFacts
from transpile.analysis.syntax import Function, path_of, walk
from transpile.rule import Site

_DISABLERS = {"torch._dynamo.disable", "torch.compiler.disable"}
_MESSAGE_TAKERS = {"guard", "holds", "late"}


def is_traced(site: Site[Any]) -> bool:
    """Whether the site is in model code, and not merely in the text of a message or an error."""
    scope = site._facts.scope
    if not site._facts.is_model_code or _decorators(site._facts) & _DISABLERS:
        return False
    for node in (site.node, *scope.ancestors(site.node)):
        parent = scope.parents[node]
        if isinstance(node, ast.Raise) or (isinstance(parent, ast.Assert) and node is parent.msg):
            return False
        if isinstance(node, ast.Lambda) and scope.runtime_function(parent) in _MESSAGE_TAKERS:
            return False
    return True


def runs_in_forward(facts: FunctionFacts) -> bool:
    """Whether the function is compiled by a decorator, or is `forward` or a method that it uses."""
    if "torch.compile" in _decorators(facts):
        return True
    if facts.outer and not facts.scope.owner:
        return runs_in_forward(facts.outer)
    members = (member for node in facts.scope.class_facts.nodes for member in node.body)
    methods = [member for member in members if isinstance(member, Function)]
    reached, count = {"self.forward"}, 0
    while count != len(reached):
        count = len(reached)
        for node in walk(method for method in methods if f"self.{method.name}" in reached):
            if isinstance(node, ast.Attribute):
                reached.add(path_of(node) or "")
    return f"self.{facts.scope.function.name}" in reached


def _decorators(facts: FunctionFacts) -> set[str]:
    decorators = facts.scope.function.decorator_list
    return {facts.scope.resolve(getattr(node, "func", node)) for node in decorators}
