"""A `raise` under a test on a tensor moves into the graph, with its class and message.

Before:

    if (x < 0).any():
        raise ValueError(f"negative input: {x.min().item()}")

After:

    _rt.guard((x < 0).any(), lambda: ValueError(f"negative input: {x.min().item()}"))

The message is built only if the check fails. Assignments and log lines may precede the `raise`.
"""

from __future__ import annotations

import ast
from collections.abc import Sequence

from transpile.rule import Arm, Branch, BreakKind, Code, Fix, Reason, Rule, Site, truth

from .shared import arms, branches, conditions, guards, plain


def raises_when_true(node: ast.If) -> bool:
    return isinstance(node.body[-1], ast.Raise)


def parts_of(site: Site[ast.If]) -> tuple[list[ast.stmt], ast.Raise, list[ast.stmt]]:
    """What leads up to the `raise`, the `raise`, and the other arm."""
    node, (*setup, statement) = site.node, guards.failing_arm(site)
    assert isinstance(statement, ast.Raise)
    return setup, statement, node.orelse if raises_when_true(node) else node.body


def fix_for(site: Site[ast.If], check: list[Code], caveats: Sequence[str] = ()) -> Fix:
    _, statement, passing = parts_of(site)
    is_inside = statement in site.node.body + site.node.orelse
    code = Code.join("\n", [*check, passing] if passing else check)
    return Fix(code, None if is_inside else statement, line_of=statement, caveats=caveats)


def branch_of(site: Site[ast.If]) -> Branch:
    setup, statement, _ = parts_of(site)
    failure = Arm([setup], statement.exc)
    return site.branch(site.node.test, failure, Arm(), is_final=True)


def hides_context(statement: ast.Raise) -> bool:
    """Whether it is `raise E(...) from None`."""
    cause = statement.cause
    is_none = isinstance(cause, ast.Constant) and cause.value is None
    return is_none and isinstance(statement.exc, ast.Call)


def without_context(site: Site[ast.If], name: str) -> Code:
    """Defines the function that builds such an exception."""
    setup, statement, _ = parts_of(site)
    assert statement.exc
    ending = Code(
        "{error} = {value}\n{error}.__suppress_context__ = True\nreturn {error}",
        error=site.fresh_name("error"),
        value=statement.exc,
    )
    body = Code.join("\n", [setup, ending] if setup else [ending])
    return Code("def {name}():\n    {body}\n", name=name, body=body)


def only_builds_an_exception(site: Site[ast.If]) -> str | None:
    setup, statement, _ = parts_of(site)
    branch = branch_of(site)
    if statement.exc is None or (statement.cause and not hides_context(statement)):
        return "the `raise` passes on another exception"
    if not setup:
        return guards.message_can_wait(site, [statement.exc])
    for step in setup:
        match step:
            case ast.Assign([ast.Name()]):
                pass
            case ast.Expr(ast.Call(func=callee)) if site.runtime_function(callee) == "defer":
                pass
            case _:
                return Reason(
                    "more than assignments and log lines lead up to the `raise`",
                    guards.HAS_SIDE_EFFECTS.advice,
                )
    if site.changes_state([*setup, statement.exc]) or branch.operands(branch.then):
        return guards.HAS_SIDE_EFFECTS
    return branches.arms_can_move(branch)


def replacement(site: Site[ast.If]) -> Fix:
    setup, statement, passing = parts_of(site)
    assert statement.exc
    as_failure = truth.of if raises_when_true(site.node) else truth.negated
    definitions = []
    error: Code | str = Code("lambda: {error}", error=statement.exc)
    if statement.cause:
        error = site.fresh_name("_error")
        definitions.append(without_context(site, error))
    elif setup:
        error = site.fresh_name("_error")
        definitions.append(arms.definition(error, "", branch_of(site).then))
    is_lambda = not (definitions or passing) and raises_when_true(site.node)
    static, test = conditions.split_narrowing(site.node.test, [statement] if is_lambda else [])
    failed = as_failure(site, test)
    check = Code("{rt}.guard({failed}, {error})", rt=site.runtime, failed=failed, error=error)
    return fix_for(site, [*definitions, conditions.under(static, check)])


def plain_test(site: Site[ast.If]) -> tuple[list[ast.expr], ast.expr]:
    test = site.node.test
    return conditions.split_static(site, test) if raises_when_true(site.node) else ([], test)


def plain_replacement(site: Site[ast.If]) -> Fix:
    _, statement, _ = parts_of(site)
    static, test = plain_test(site)
    message = next(iter(getattr(statement.exc, "args", ())), None)
    check = plain.assert_async(site, test, not raises_when_true(site.node), message)
    return fix_for(site, [conditions.under(static, check)], plain.GUARD_CAVEATS)


RULE = Rule(
    name="guard",
    message="this check on a tensor can run inside the graph",
    breaks=BreakKind.BRANCH,
    always_breaks=True,
    node=ast.If,
    screen=conditions.may_test_a_tensor,
    pattern=lambda site: conditions.tests_a_tensor(site) and bool(guards.failing_arm(site)),
    conditions=[conditions.test_can_be_traced, guards.nothing_catches_it, only_builds_an_exception],
    replacement=replacement,
    advice=guards.ADVICE,
    plain_conditions=[
        lambda site: "the plain form takes a bare `raise`" if parts_of(site)[0] else None,
        lambda site: plain.test_is_plain(site, plain_test(site)[1]),
    ],
    plain_replacement=plain_replacement,
)
