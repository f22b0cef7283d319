"""Arms that end in the same call or store, but for one tensor, become one call with a `where`.

Before:

    if x.max() > self.limit:
        self.register_buffer("freq", self.long_freq, persistent=False)
    else:
        self.register_buffer("freq", self.short_freq, persistent=False)

After:

    self.register_buffer(
        "freq",
        _rt.where(x.max() > self.limit, lambda: self.long_freq, lambda: self.short_freq),
        persistent=False,
    )

The call itself runs once, so it may have any side effect. Statements ahead of it stay in their arm.
"""

from __future__ import annotations

import ast

from transpile.rule import Arm, Branch, BreakKind, Code, Fix, Kind, Rule, Site, call_with, syntax

from .shared import arms, branches, conditions, plain, values
from .shared.matching_calls import Twins, twins_of

_AUGMENTED = {ast.Add: "+=", ast.Sub: "-=", ast.Mult: "*=", ast.Div: "/="}


def last_statements(site: Site[ast.If]) -> Twins:
    twins = twins_of(site.node.body[-1], site.node.orelse[-1])
    assert twins
    return twins


def pattern(site: Site[ast.If]) -> bool:
    node = site.node
    twins = twins_of(node.body[-1], node.orelse[-1]) if node.orelse else None
    if not twins or not conditions.tests_a_tensor(site) or syntax.loop_jumps([node]):
        return False
    if isinstance(twins.statement, ast.AugAssign) and type(twins.statement.op) not in _AUGMENTED:
        return False
    # Torch's own operators are cheap to run twice, and their arguments may differ in shape.
    has_result = not isinstance(twins.statement, ast.Expr)
    if twins.call and not values.is_layer(site, twins.call.func):
        is_operator = has_result and site.is_tensor(twins.call)
        if is_operator or site.runtime_function(twins.call):
            return False
    kinds = [site.kind(value) for value in twins.values]
    return Kind.STATIC not in kinds and not any(map(syntax.contains_return, setup_of(node)))


def setup_of(node: ast.If) -> list[ast.stmt]:
    return node.body[:-1] + node.orelse[:-1]


def branch_of(site: Site[ast.If]) -> Branch:
    node, (then, otherwise) = site.node, last_statements(site).values
    return site.branch(node.test, Arm([node.body[:-1]], then), Arm([node.orelse[:-1]], otherwise))


def selects_first(site: Site[ast.If]) -> bool:
    """Whether the `where` needs a statement of its own, as it may change what the call looks up."""
    return bool(setup_of(site.node)) or site.runs_unseen_code([site.node.test])


def shared_part_can_move(site: Site[ast.If]) -> str | None:
    """The shared part is evaluated before the condition or after the arms, no longer between."""
    twins, branch = last_statements(site), branch_of(site)
    if changed := syntax.names_read(twins.shared).intersection(branch.assigned):
        return f"the shared statement reads `{min(changed)}`, which an arm assigns"
    if site.changes_state([site.node.test, *twins.values]):
        return "the condition or the tensors have side effects"
    if not all(map(syntax.is_plain_read, twins.read_first)):
        return "an argument ahead of the tensor is computed"
    if twins.read_first and selects_first(site) and site.runs_unseen_code(twins.values):
        return "a call in an arm could change what the shared statement reads first"
    return None


def statement_with(twins: Twins, value: Code | str) -> Code:
    statement = twins.statement
    code = call_with(twins.call, {twins.values[0]: value}) if twins.call else value
    if isinstance(statement, ast.Assign):
        return Code("{target} = {code}", target=statement.targets[0], code=code)
    if isinstance(statement, ast.AugAssign):
        return Code.join(" ", [statement.target, _AUGMENTED[type(statement.op)], code])
    return Code("return {code}" if isinstance(statement, ast.Return) else "{code}", code=code)


def replacement(site: Site[ast.If]) -> Fix:
    twins, branch = last_statements(site), branch_of(site)
    statements, call = arms.select(site, branch, branch.test)
    if selects_first(site):
        stem = twins.stored.rpartition(".")[2].strip("_")
        name = site.fresh_name(f"_{stem if stem.isidentifier() else 'value'}")
        names = ", ".join([name, *branch.outputs])
        statements += [
            Code("{names} = {call}", names=names, call=call),
            statement_with(twins, name),
        ]
    else:
        statements.append(statement_with(twins, call))
    code = Code.join("\n", statements)
    return Fix(code, line_of=twins.statement)


def plain_replacement(site: Site[ast.If]) -> Fix:
    twins = last_statements(site)
    code = statement_with(twins, plain.where(site, site.node.test, *twins.values))
    return Fix(code, caveats=plain.SELECT_CAVEATS)


RULE = Rule(
    name="fused-call",
    message="both arms make the same call, which can take its tensor from `torch.where`",
    breaks=BreakKind.BRANCH,
    node=ast.If,
    screen=conditions.may_test_a_tensor,
    priority=1,
    pattern=pattern,
    conditions=[shared_part_can_move, *branches.can_be_selected(branch_of)],
    heuristics=[branches.is_worth_selecting(branch_of)],
    replacement=replacement,
    plain_conditions=[
        plain.test_is_plain,
        plain.arms_are_plain(
            lambda site: None if selects_first(site) else last_statements(site).values
        ),
    ],
    plain_replacement=plain_replacement,
    advice=branches.ADVICE,
)
