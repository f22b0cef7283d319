"""Arms whose tensors may differ in shape can still be selected, if only a reduction uses them."""

from __future__ import annotations

import ast

from transpile.analysis import vocabulary as known
from transpile.analysis.constructs.branches import Branch
from transpile.analysis.python.scope import Scope
from transpile.analysis.python.syntax import called_name, names_bound, walk
from transpile.rule import Code, Desugaring, Site, conditional, in_place_of

_RESHAPE = {"cat", "flatten", "index_select", "narrow", "pad", "reshape", "stack", "topk", "view"}


def moved_into_arms(site: Site[ast.If], branch: Branch) -> Desugaring | None:
    """Ends both arms with the statement that follows, if that reduces all that they give."""
    node, facts = site.node, site.facts
    match site.statements_after()[:1]:
        case [ast.Return(ast.expr() as value) as user]:
            head = "return "
        case [ast.Assign([ast.Name(name)], value) as user] if name not in branch.assigned:
            head = f"{name} = "
        case _:
            return None
    results = [arm.results.get(name) for arm in branch.arms for name in branch.outputs]
    reads = [n for n in walk(value) if isinstance(n, ast.Name) and n.id in branch.outputs]
    is_last_use = head == "return " or facts.liveness.after[user].isdisjoint(branch.outputs)
    if not (reads and is_last_use and any(result and _reshapes(result) for result in results)):
        return None
    is_harmless = not (site.runs_unseen_code([value]) or names_bound(value))
    if not is_harmless or value.lineno != value.end_lineno or site.may_be_caught():
        return None
    if not all(_is_reduced(read, facts.scope) for read in reads):
        return None
    last = Code.join("", [head, value])
    code = conditional(node.test, [node.body, last], [node.orelse, last])
    return Desugaring(changes=[in_place_of([node, user], code)], tests=[node.test])


def _reshapes(value: ast.expr) -> bool:
    return any(
        isinstance(node, ast.Slice)
        or (isinstance(node, ast.Call) and called_name(node) in _RESHAPE)
        for node in walk(value)
    )


def _is_reduced(value: ast.AST, scope: Scope) -> bool:
    """Whether a chain of methods on `value` ends in a reduction over all its dimensions."""
    method = scope.parents[value]
    call = scope.parents[method]
    if not (
        isinstance(method, ast.Attribute) and isinstance(call, ast.Call) and call.func is method
    ):
        return False
    if method.attr in known.REDUCTIONS:
        return not (call.args or call.keywords)
    return _is_reduced(call, scope)
