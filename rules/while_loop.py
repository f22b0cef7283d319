"""A `while` on a tensor becomes a loop inside the graph.

Before:

    while x.norm() > 1:
        x = x / 2
    return x

After:

    (x,) = _rt.repeat(lambda x: x.norm() > 1, lambda x: (x / 2,), x)
    return x

That needs `torch.while_loop`, so it keeps its break where gradients are needed. If a Python counter
also bounds the loop, each turn becomes a select instead, and gradients work.
"""

from __future__ import annotations

import ast

from transpile.analysis.constructs.branches import Arm, Branch
from transpile.analysis.python import side_effects
from transpile.analysis.tensors.inference import Kind
from transpile.rule import Code, Fix, Rule, Site

from . import _arms, _select, _tests
from ._budget import budget_of
from ._jumps import jumps_in, tensor_exits
from ._loops import LoopPlan

_NO_TENSORS = Kind.STATIC, Kind.SCALAR


def closing_test(site: Site[ast.While]) -> ast.If | None:
    """The `if ...: break` that ends the body of a `while True`."""
    match site.node:
        case ast.While(ast.Constant(True), [_, *_, ast.If(test, [ast.Break()], []) as last], []):
            return last if _tests.depends_on_tensor(site, test) else None
    return None


def pattern(site: Site[ast.While]) -> bool:
    if closing_test(site):
        return not budget_of(site)
    return _tests.tests_a_tensor(site) and not tensor_exits(site, site.node.body)


def branch_of(site: Site[ast.While]) -> Branch:
    """One turn, followed by the loop itself. Unless the test closes it, there may be none."""
    loop, facts = site.node, site._facts
    if last := closing_test(site):
        turn = Arm([loop.body[:-1]], last.test)
        live = facts.liveness.after[loop] | turn.needs([])
        return Branch(facts, loop, loop.test, turn, turn, live=live)
    return Branch(facts, loop, loop.test, Arm([loop.body]), Arm(), live=facts.liveness.before[loop])


def can_repeat(site: Site[ast.While]) -> str | None:
    loop, scope, branch = site.node, site._facts.scope, branch_of(site)
    if jumps := jumps_in(branch.then.statements):
        return f"the loop uses `{type(jumps[0]).__name__.lower()}`, and no Python counter bounds it"
    if scope.may_catch(loop):
        return "an exception handler could see what the loop had assigned so far"
    kinds = site._facts.kinds
    numbers = [name for name in branch.outputs if kinds.of_variable(name) in _NO_TENSORS]
    if stuck := branch.nonlocals + numbers:
        return f"a loop inside a graph cannot carry `{stuck[0]}` from one turn to the next"
    if any(scope.runtime_function(call) == "defer" for call in branch.calls()):
        return "the loop writes a message"
    stores = (path for path, _ in side_effects.assigned_values(branch.then.nodes) if "." in path)
    if not branch.outputs or any(stores) or side_effects.changes_state([loop.test], scope):
        return "the loop keeps its state outside its own variables"
    return (
        _tests.can_be_traced(site, last.test if (last := closing_test(site)) else loop.test)
        or _tests.can_be_delayed(site, [loop.test], "the condition")
        or _select.arms_can_move(branch)
        or _select.arms_can_both_run(branch)
    )


def repeat_after_a_turn(site: Site[ast.While], last: ast.If) -> Fix:
    """The first turn runs ahead of the loop, and gives it the result of the test to start with."""
    branch, stop, turn = branch_of(site), site.fresh_name("_stop"), site.fresh_name("_turn")
    names, inherited = ", ".join([stop, *branch.outputs]), branch.operands(branch.then)
    first = ", ".join(["False", *(n if n in inherited else "None" for n in branch.outputs)])
    template = (
        "def {turn}({names}):\n    {body}\n    return {test}, {state}\n\n"
        "{names} = {rt}.repeat(lambda {names}: {rt}.negate({stop}), {turn}, *{turn}({first}))"
    )
    holes = dict(turn=turn, names=names, state=", ".join(branch.outputs), stop=stop, first=first)
    test = _tests.traceable(site, last.test)
    return Fix(Code(template, body=site.node.body[:-1], test=test, rt=site.runtime, **holes))


def repeat(site: Site[ast.While]) -> Fix:
    if last := closing_test(site):
        return repeat_after_a_turn(site, last)
    loop, state = site.node, branch_of(site).outputs
    parameters = ", ".join(state)
    names = parameters if state[1:] else f"({parameters},)"
    code: list[Code | list[ast.stmt]] = []
    match loop.body:
        case [ast.Assign([ast.Name()], value) as only] if not (
            state[1:] or site._has_comment(only)
        ):
            body = Code("lambda {name}: ({value},)", name=parameters, value=value)
        case _:
            name = site.fresh_name("_turn")
            code.append(_arms.definition(name, parameters, Arm([loop.body]), [names]))
            body = Code(name)
    test = Code("lambda {state}: {test}", state=parameters, test=_tests.traceable(site, loop.test))
    arguments = Code.join(", ", [test, body, parameters])
    code.append(Code("{to} = {rt}.repeat({list})", to=names, rt=site.runtime, list=arguments))
    return Fix(Code.join("\n", [*code, *filter(None, [loop.orelse])]))


RULE = Rule(
    name="while",
    message="a `while` on a tensor can run inside the graph",
    node=ast.While,
    pattern=pattern,
    conditions=[lambda site: LoopPlan(site).obstacle() if budget_of(site) else can_repeat(site)],
    replacement=lambda site: LoopPlan(site).lowering() if budget_of(site) else repeat(site),
    advice="bound the loop with a Python counter, and keep its state in local tensors",
)
