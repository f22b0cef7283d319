"""A `while` on a tensor becomes a loop inside the graph.

Before:

    while x.norm() > 1:
        x = x / 2
    return x

After:

    (x,) = _rt.repeat(lambda x: x.norm() > 1, lambda x: (x / 2,), x)
    return x

That needs `torch.while_loop`, so it keeps its break where gradients are needed. If a Python counter
also bounds the loop, each iteration becomes a `where` instead, and gradients work.
"""

from __future__ import annotations

import ast

from transpile.rule import Arm, Branch, BreakKind, Code, Desugaring, Fix, Rule, Site, truth

from .shared import arms, branches, conditions, loops
from .shared.jumps import jumps_in, tensor_exits
from .shared.loop_counters import budget_of


def closing_test(site: Site[ast.While]) -> ast.If | None:
    """The `if ...: break` that ends the body of a `while True`."""
    match site.node:
        case ast.While(ast.Constant(True), [_, *_, ast.If(test, [ast.Break()], []) as last], []):
            return last if site.depends_on_tensor(test) else None
    return None


def pattern(site: Site[ast.While]) -> bool:
    if closing_test(site):
        return not budget_of(site)
    return conditions.tests_a_tensor(site) and not tensor_exits(site, site.node.body)


def branch_of(site: Site[ast.While]) -> Branch:
    last = closing_test(site)
    return loops.as_branch(site, last.test if last else None)


def can_repeat(site: Site[ast.While]) -> str | None:
    loop, branch = site.node, branch_of(site)
    if jumps := jumps_in(branch.then.statements):
        return f"the loop uses `{type(jumps[0]).__name__.lower()}`, and no Python counter bounds it"
    if site.may_be_caught():
        return "an exception handler could see what the loop had assigned so far"
    if stuck := loops.cannot_be_carried(branch):
        return f"a loop inside a graph cannot carry `{stuck[0]}` between iterations"
    if any(site.runtime_function(call) == "defer" for call in branch.calls()):
        return "the loop writes a message"
    if (
        not branch.outputs
        or loops.stores_attributes(branch.then)
        or site.changes_state([loop.test])
    ):
        return "the loop keeps its state outside its own variables"
    return (
        conditions.can_be_traced(site, last.test if (last := closing_test(site)) else loop.test)
        or conditions.can_be_delayed(site, [loop.test], "the condition")
        or branches.arms_can_move(branch)
        or branches.arms_can_both_run(site, branch)
    )


def repeat_after_one_pass(site: Site[ast.While], last: ast.If) -> Fix:
    """The first iteration runs ahead of the loop, and gives it its first test."""
    branch, stop, step = branch_of(site), site.fresh_name("_stop"), site.fresh_name("_body")
    names, inherited = ", ".join([stop, *branch.outputs]), branch.operands(branch.then)
    first = ", ".join(["False", *(n if n in inherited else "None" for n in branch.outputs)])
    template = (
        "def {step}({names}):\n    {body}\n    return {test}, {state}\n\n"
        "{names} = {rt}.repeat(lambda {names}: {rt}.negate({stop}), {step}, *{step}({first}))"
    )
    holes = dict(step=step, names=names, state=", ".join(branch.outputs), stop=stop, first=first)
    test = truth.of(site, last.test)
    return Fix(Code(template, body=site.node.body[:-1], test=test, rt=site.runtime, **holes))


def repeat(site: Site[ast.While]) -> Fix:
    if last := closing_test(site):
        return repeat_after_one_pass(site, last)
    loop, state = site.node, branch_of(site).outputs
    parameters = ", ".join(state)
    names = parameters if state[1:] else f"({parameters},)"
    code: list[Code | list[ast.stmt]] = []
    match loop.body:
        case [ast.Assign([ast.Name()], value) as only] if not (state[1:] or site.has_comment(only)):
            body = Code("lambda {name}: ({value},)", name=parameters, value=value)
        case _:
            name = site.fresh_name("_body")
            code.append(arms.definition(name, parameters, Arm([loop.body]), [names]))
            body = Code(name)
    test = Code("lambda {state}: {test}", state=parameters, test=truth.of(site, loop.test))
    arguments = Code.join(", ", [test, body, parameters])
    code.append(Code("{to} = {rt}.repeat({list})", to=names, rt=site.runtime, list=arguments))
    return Fix(Code.join("\n", [*code, *filter(None, [loop.orelse])]))


def obstacle(site: Site[ast.While]) -> str | None:
    return loops.LoopPlan(site).obstacle() if budget_of(site) else can_repeat(site)


def unrolled(site: Site[ast.While]) -> Desugaring | None:
    return loops.LoopPlan(site).desugaring() if budget_of(site) else None


RULE = Rule(
    name="while",
    message="a `while` on a tensor can run inside the graph",
    breaks=BreakKind.BRANCH,
    always_breaks=True,
    node=ast.While,
    pattern=pattern,
    conditions=[obstacle],
    desugaring=unrolled,
    replacement=repeat,
    advice="bound the loop with a Python counter, and keep its state in local tensors",
)
