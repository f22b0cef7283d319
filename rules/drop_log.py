"""Compiled code skips its messages, and with them the host-device syncs for their values.

Before:

    logger.warning("peak %.1f", x.max().item())

After:

    if not torch.compiler.is_dynamo_compiling():
        logger.warning("peak %.1f", x.max().item())

An `if` that holds only messages is skipped with its test. Messages that an earlier run deferred are
covered too. Eager code writes them all.
"""

from __future__ import annotations

import ast
from typing import Any

from transpile.rule import BreakKind, Code, Fix, Reason, Rule, Site, call_with, syntax

from .shared import messages, names


def is_deferred(site: Site[Any], node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and site.runtime_function(node.func) == "defer"


def is_message(site: Site[Any], node: ast.AST) -> bool:
    if not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Call)):
        return False
    return messages.is_compiled_message(site, node.value) or is_deferred(site, node.value)


def is_pure(site: Site[Any], node: ast.AST) -> bool:
    call = node.value if isinstance(node, ast.Expr) else node
    return not (isinstance(call, ast.Call) and site.changes_state(syntax.arguments_of(call)))


def leads_to_raise(site: Site[Any]) -> bool:
    """Such a message is written only as a check fails, so it costs nothing until then."""
    last = [site.statement, *site.statements_after()][-1]
    return isinstance(last, ast.Raise) or messages.is_in_guard(site)


def only_reports(site: Site[Any], step: ast.stmt) -> bool:
    if not isinstance(step, ast.If):
        return is_message(site, step) and is_pure(site, step)
    has_effects = site.changes_state([step.test])
    return not has_effects and all(only_reports(site, inner) for inner in step.body + step.orelse)


def pattern(site: Site[Any]) -> bool:
    node = site.node
    if isinstance(node, ast.If):
        is_whole = only_reports(site, node) and not may_move_into_an_arm(site)
        return is_whole and site.depends_on_tensor(node.test)
    if isinstance(node, ast.Call):  # the arm of a `where` that an earlier run wrote
        return is_deferred(site, node) and isinstance(site.parent, ast.Lambda)
    return is_message(site, node) and not leads_to_raise(site)


def can_be_skipped(site: Site[Any]) -> str | None:
    node = site.node
    if isinstance(node, ast.If):
        return None
    if not is_pure(site, node):
        return messages.HAS_SIDE_EFFECTS
    if isinstance(node, ast.Expr) and not has_own_lines(site, node):
        return Reason("the message shares its line with other code", "give it a line of its own")
    return None


def has_own_lines(site: Site[Any], statement: ast.stmt) -> bool:
    following = site.at(statement).statements_after()[:1]
    return all(map(site.starts_line, [statement, *following]))


def run_from(site: Site[ast.Expr]) -> list[ast.Expr]:
    """The message, and those right below it that can share its `if`."""
    run = [site.node]
    for step in site.statements_after():
        if not (isinstance(step, ast.Expr) and is_message(site, step) and is_pure(site, step)):
            break
        is_adjacent = step.lineno - 1 == run[-1].end_lineno and has_own_lines(site, step)
        if not is_adjacent or site.has_comment(step) or site.has_comment(run[-1]):
            break
        run.append(step)
    return run


def may_move_into_an_arm(site: Site[Any]) -> bool:
    """There, only a deferred message still names this function as its origin."""
    statements = syntax.statements_in(site.function.body, stop=syntax.Function | ast.ClassDef)
    tests = (node for node in statements if isinstance(node, ast.If | ast.While))
    around = set(site.ancestors())
    leaves = ast.Return | ast.Break | ast.Continue
    return any(
        site.depends_on_tensor(test.test)
        and (test in around or any(isinstance(node, leaves) for node in syntax.walk(test)))
        and test.lineno <= site.node.lineno
        for test in tests
    )


def skipped(site: Site[Any], may_defer: bool) -> Fix:
    node, compiling = site.node, names.is_compiling(site)
    if isinstance(node, ast.Call):
        call = written(site, node, defers=False)
        return Fix(Code("None if {compiling} else {call}", compiling=compiling, call=call))
    if isinstance(node, ast.If):
        return Fix(Code("if not {compiling}:\n    {body}", compiling=compiling, body=chain(node)))
    run = run_from(site)
    defers = may_defer and may_move_into_an_arm(site)
    body = Code.join("\n", [written(site, step.value, defers) for step in run])
    code = Code("if not {compiling}:\n    {body}", compiling=compiling, body=body)
    return Fix(code, through=run[-1] if run[1:] else None)


def chain(node: ast.If) -> Code:
    """The same `if`. As one hole it would bring along the comments above it, which stay."""
    code = Code("if {test}:\n    {body}", test=node.test, body=node.body)
    match node.orelse:
        case []:
            return code
        case [ast.If() as link] if link.col_offset == node.col_offset:
            return Code("{code}\nel{link}", code=code, link=chain(link))
    return Code("{code}\nelse:\n    {body}", code=code, body=node.orelse)


def written(site: Site[Any], call: ast.expr, defers: bool) -> Code | ast.expr:
    assert isinstance(call, ast.Call)
    if defers and not is_deferred(site, call):
        callee = Code("{rt}.defer({callee})", rt=site.runtime, callee=call.func)
        return call_with(call, {call.func: callee})
    # As one hole, a call of several lines would gain parentheses.
    return call if call.lineno == call.end_lineno else call_with(call, {})


RULE = Rule(
    name="drop-log",
    message="this print or log call can be left out of compiled code",
    breaks=BreakKind.MESSAGE,
    node=(ast.Expr, ast.If, ast.Call),
    pattern=pattern,
    conditions=[names.hidden_torch, can_be_skipped],
    replacement=lambda site: skipped(site, may_defer=True),
    plain_replacement=lambda site: skipped(site, may_defer=False),
    advice=messages.ADVICE,
    priority=100,
    outer_first=True,
    cost="compiled, the message is not written and its arguments are not evaluated",
)
