"""Brings a `return` under a test on a tensor to where the rest of the function follows it.

Each desugaring takes it out of one block, and the rule then looks at it again.
"""

from __future__ import annotations

import ast

from transpile.analysis.constructs.branches import Arm, Branch
from transpile.analysis.python.scope import Scope
from transpile.analysis.python.syntax import (
    always_leaves,
    called_name,
    contains_return,
    loop_jumps,
    names_read,
)
from transpile.rule import Code, Desugaring, Site, around, conditional, in_place_of, truth
from transpile.rule.desugaring import Change

from . import arms, branches

_GOES_ON = "the other path goes on past the end of this block"
_GRADIENT_MODES = {"enable_grad", "inference_mode", "no_grad", "set_grad_enabled"}


def ends_function(statement: ast.stmt, scope: Scope) -> bool:
    """Whether no path gets past the end of the block that holds `statement`."""
    rest = scope.statements_after(statement)
    is_last_block = scope.parents[statement] is scope.function
    return is_last_block or always_leaves([statement]) or always_leaves(rest)


def is_in_place(site: Site[ast.If]) -> bool:
    node = site.node
    one_returns = always_leaves(node.body) or always_leaves(node.orelse)
    return one_returns and ends_function(node, site.facts.scope)


def desugaring(site: Site[ast.If]) -> Desugaring | str:
    """The next step for a site that is not in place, or the reason why there is none."""
    changes = _changes(site)
    return (
        changes if isinstance(changes, str) else Desugaring(changes=changes, tests=[site.node.test])
    )


def _changes(site: Site[ast.If]) -> list[Change] | str:
    node, scope = site.node, site.facts.scope
    parent = scope.parents[node]
    if ends_function(node, scope):
        return _continued(
            site, node, node.body if any(map(contains_return, node.body)) else node.orelse
        )
    if isinstance(parent, ast.With) and _can_enter_again(parent):
        return _out_of_with(site, parent)
    if not isinstance(parent, ast.If) or site.depends_on_tensor(parent.test):
        return _GOES_ON  # a test on a tensor has its own round, which brings the rest here
    if node in parent.orelse and always_leaves(parent.body):
        code = Code.join("\n", [conditional(parent.test, [parent.body]), parent.orelse])
        return [in_place_of([parent], code)]
    if not node.orelse and parent.body == [node] and not parent.orelse:
        test = Code.join(" and ", [parent.test, node.test])
        return [in_place_of([parent], conditional(test, [node.body]))]
    inner: ast.stmt = node
    for outer in scope.ancestors(node):
        if not isinstance(outer, ast.If):
            break
        if ends_function(outer, scope):
            changes = _continued(site, outer, scope.block_of(inner))
            is_long = len(changes) != 1
            return (_out_of_if(site, parent) if is_long else None) or changes
        inner = outer
    return _out_of_if(site, parent) or _GOES_ON


def _out_of_if(site: Site[ast.If], parent: ast.If) -> list[Change] | None:
    """The last statement of a block can as well follow the block, under a flag."""
    node, facts = site.node, site.facts
    needed = Arm([node.body]).needs([]) & facts.scope.locals
    if node.orelse or facts.scope.statements_after(node) or needed - facts.bindings.before[parent]:
        return None
    flag = site.fresh_name("_returns")
    asked = Code("{flag} = {test}", flag=flag, test=truth.of(site, node.test))
    outside = around(parent, [f"{flag} = False"], [conditional(flag, [node.body])])
    return [outside, in_place_of([node], asked)]


def _can_enter_again(statement: ast.With) -> bool:
    """Whether two such blocks in a row are the same as one."""
    return all(
        isinstance(call := item.context_expr, ast.Call)
        and called_name(call) in _GRADIENT_MODES
        and not (item.optional_vars or names_read([*call.args, *call.keywords]))
        for item in statement.items
    )


def _out_of_with(site: Site[ast.If], parent: ast.With) -> list[Change]:
    node, managers = site.node, Code.join(", ", [item.context_expr for item in parent.items])

    def under_mode(*parts: list[ast.stmt] | Code) -> list[list[ast.stmt] | Code]:
        match [*filter(None, parts)]:
            case [] | [[ast.Return(None | ast.Name() | ast.Constant())]] as plain:
                return plain
        body = Code.join("\n", filter(None, parts))
        return [Code("with {managers}:\n    {body}", managers=managers, body=body)]

    flag, index = site.fresh_name("_returns"), parent.body.index(node)
    asked = Code("{flag} = {test}", flag=flag, test=truth.of(site, node.test))
    code = [
        *under_mode(parent.body[:index], asked),
        conditional(flag, under_mode(node.body), under_mode(node.orelse)),
        *under_mode(parent.body[index + 1 :]),
    ]
    return [in_place_of([parent], Code.join("\n", code))]


def _continued(site: Site[ast.If], outer: ast.If, arm: list[ast.stmt]) -> list[Change] | str:
    """Ends one `arm` of `outer` with what follows `outer`: a copy if it is short, else a call."""
    facts = site.facts
    match rest := facts.scope.statements_after(outer):
        case [] | [ast.Return(None)]:
            return [around(arm[-1], after=["return"])]
        case [ast.Return(ast.expr() as value)] if value.lineno == value.end_lineno:
            return [around(arm[-1], after=[Code("return {value}", value=value)])]
    moved = Arm([rest])
    branch = Branch(facts, rest[0], ast.Constant(True), moved, Arm(), is_final=True)
    if reason := branches.arms_can_move(branch) or branches.arms_can_both_run(site, branch):
        return reason
    if loop_jumps([outer]) or any(_needs_its_frame(call, facts.scope) for call in branch.calls()):
        return "the rest of the function would not be the same as a function of its own"
    changed = moved.needs([]).intersection(Arm([[outer]]).assigned)
    changed -= facts.scope.shared | facts.scope.captured_at(rest[0])
    parameters = ", ".join(dict.fromkeys([*branch.operands(moved), *sorted(changed)]))
    name = site.fresh_name("_rest")
    function = arms.definition(name, parameters, moved, nonlocals=branch.nonlocals)
    call = f"return {name}({parameters})"
    return [
        in_place_of([outer, *rest], Code.join("\n", [function, [outer], call])),
        around(arm[-1], after=[call]),
    ]


def _needs_its_frame(call: ast.Call, scope: Scope) -> bool:
    is_bare_super = scope.resolve(call.func) == "super" and not call.args
    return is_bare_super or scope.runtime_function(call) == "defer"
