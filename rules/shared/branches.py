"""When two arms can become one `where`."""

from __future__ import annotations

import ast
from collections.abc import Callable
from typing import Any

from transpile.analysis.annotations import Kind
from transpile.analysis.constructs.branches import Arm, Branch
from transpile.analysis.constructs.messages import writes_message
from transpile.analysis.heuristics import mismatches, remaining_breaks
from transpile.analysis.python import side_effects, uneven_values
from transpile.analysis.python.aliasing import has_one_name, later_inspection, later_write
from transpile.analysis.python.scope import Scope
from transpile.analysis.python.syntax import operands_of, path_of, statements_in, walk
from transpile.rule import Condition, Reason, Site

from .arms import inner_arms
from .conditions import test_can_be_traced

ADVICE = (
    "compute both sides as tensors of one shape and pick with `torch.where`, "
    "or make the decision before the compiled code"
)
_MOST_STATEMENTS = 20
_TOO_LONG = Reason(
    f"an arm has more than {_MOST_STATEMENTS} statements, and would read badly as a local function",
    "move the arm into a function of its own, or let `transpile.compile` repair it in memory",
)
BranchOf = Callable[[Site[Any]], Branch | None]


def can_be_selected(branch_of: BranchOf) -> list[Condition]:
    """The conditions of a rule whose sites `branch_of` splits into arms, or gives None for."""

    def arms_allow_it(site: Site[Any]) -> str | None:
        if (branch := branch_of(site)) is None:
            return None
        return arms_can_move(branch) or no_arm_raises(branch) or _is_same_later(branch)

    return [test_can_be_traced, arms_allow_it]


def is_worth_selecting(branch_of: BranchOf) -> Condition:
    """The heuristic of such a rule."""
    return lambda site: runtime_may_accept(branch) if (branch := branch_of(site)) else None


def arms_can_both_run(site: Site[Any], branch: Branch) -> str | None:
    """For arms that a desugaring or a loop makes."""
    evidence = site.facts.scope.evidence.within(site.statement)
    return no_arm_raises(branch) or evidence.guess(runtime_may_accept, branch)


def arms_can_move(branch: Branch) -> str | None:
    """Whether the arms would behave the same as functions. Eager results depend on this."""
    scope = branch.facts.scope
    if jump := branch.jump():
        return f"an arm uses `{jump}`"
    if scope.inspects_itself:
        return "the function inspects its own variables"
    if reason := next(filter(None, (_can_share(name, branch) for name in branch.nonlocals)), None):
        return reason
    if unbound := branch.possibly_unbound():
        return f"`{unbound}` is not bound on every path"
    if owner := branch.object_freed_early():
        return f"`{owner}` would be freed when its arm ends"
    if any(writes_message(call, scope) for call in branch.calls()):
        return "a message in an arm would name another function as its origin"
    if any(map(scope.is_recursive_call, branch.calls())):
        return "an arm is recursive"
    seen = branch.facts.liveness.after[branch.statement]
    half_done = any(
        seen.intersection(arm.assigned) and not _is_one_step(arm) for arm in branch.arms
    )
    if half_done and scope.may_catch(branch.node):
        return "an exception handler could see what an arm had assigned so far"
    return None


def _can_share(name: str, branch: Branch) -> str | None:
    """Why an arm cannot declare `name` as `nonlocal`, or None."""
    nodes = branch.facts.scope.nodes
    if any(isinstance(node, ast.Global) and name in node.names for node in nodes):
        return f"an arm assigns `{name}`, which belongs to another scope"
    if not branch.is_declared(name):
        return f"an arm is the first to assign `{name}`, which a closure reads"
    for node in branch.then.nodes + branch.otherwise.nodes:
        if isinstance(node, ast.AnnAssign) and path_of(node.target) == name:
            return f"an arm annotates `{name}`, which would have to be `nonlocal`"
    return None


def _is_one_step(arm: Arm) -> bool:
    match arm.statements:
        case [ast.Assign([ast.Name()])]:
            return not arm.value
    return False


def no_arm_raises(branch: Branch) -> str | None:
    if any(isinstance(node, ast.Raise) for arm in branch.arms for node in arm.statements):
        return "an arm raises, after statements that cannot be part of a guard"
    return None


def runtime_may_accept(branch: Branch) -> str | None:
    """What the runtime is likely to refuse is not worth an edit."""
    if _is_drawn(branch.test, branch.facts.scope):
        return None  # with a rate of 0, the runtime traces one arm only
    for arm in branch.arms:
        own = {*arm.assigned, *uneven_values.reduced_lists(branch.facts.scope)}
        if reason := side_effects.unrepeatable(_sure_to_run(arm, branch), own, branch.facts.scope):
            return f"an arm {reason}"
    for arm in branch.arms:
        if reason := remaining_breaks.find(_sure_to_run(arm, branch), branch.test, branch.facts):
            return f"an arm {reason}"
        if _length(arm, branch) > _MOST_STATEMENTS:
            return _TOO_LONG
    return mismatches.find(branch, _receivers(branch))


def shapes_may_agree(branch: Branch) -> str | None:
    return mismatches.cut_in_one_arm(branch)


def _length(arm: Arm, branch: Branch) -> int:
    """The statements of the local function that `arm` would be, with those of arms in it."""
    own = arm.statements[len(inner_arms(arm, branch)) :]
    return sum(not isinstance(node, ast.FunctionDef) for node in statements_in(own))


def _sure_to_run(arm: Arm, branch: Branch) -> list[ast.AST]:
    """The nodes of `arm`, less those under a static test, which a trace may never meet."""
    static = [
        node
        for node in arm.nodes
        if isinstance(node, ast.If | ast.IfExp)
        and all(branch.facts.kinds.of(part) < Kind.SCALAR for part in operands_of(node.test))
    ]
    spared = set(walk(static))
    return [node for node in arm.nodes if node not in spared]


def _is_drawn(test: ast.expr, scope: Scope) -> bool:
    """Whether `test` compares a random draw, or reads a flag that such a comparison sets."""
    return scope.once(_draws)(test)


def _draws(scope: Scope) -> Callable[[ast.expr], bool]:
    drawn: set[str] = set()

    def depends(expr: ast.expr) -> bool:
        if isinstance(expr, ast.Call) and not scope.runtime_function(expr):
            return scope.resolve(expr.func) == "torch.rand" or (
                isinstance(expr.func, ast.Attribute) and depends(expr.func.value)
            )
        parts = (part for part in ast.iter_child_nodes(expr) if isinstance(part, ast.expr))
        return path_of(expr) in drawn or any(map(depends, parts))

    for path, value in side_effects.assigned_values(scope.nodes):
        if depends(value):
            drawn.add(path)
    return depends


def _is_same_later(branch: Branch) -> str | None:
    """Whether later code could tell a result of `where` from the object that an arm gave."""
    scope = branch.facts.scope
    shared = {name for name in _aliases(branch) if not has_one_name(name, scope)}
    if shared and (name := later_write(shared, branch.node, scope)):
        return f"`torch.where` would give a copy, and `{name}` is written in place later"
    if name := later_inspection({*branch.outputs, *_receivers(branch)}, branch.node, scope):
        return f"later code asks which tensor `{name}` is, or whether it has gradients"
    return mismatches.compared_with_is(branch, _receivers(branch))


def _aliases(branch: Branch) -> set[str]:
    return branch.aliases(_receivers(branch))


def _receivers(branch: Branch) -> list[str]:
    """The variables that take the arms' values. For a fused site, they stand in an arm."""
    statement = branch.statement
    receiver = statement.body[-1] if isinstance(statement, ast.If) else statement
    stores = side_effects.assigned_values([receiver, getattr(receiver, "value", receiver)])
    return [path for path, _ in stores] if branch.then.value else []
