"""What the rules that turn two arms into one `where` have in common."""

from __future__ import annotations

import ast
from collections.abc import Callable, Sequence
from typing import Any

from transpile.analysis import effects
from transpile.analysis.aliasing import later_inspection, later_write
from transpile.analysis.branches import Arm, Branch
from transpile.analysis.kinds import Kind
from transpile.analysis.messages import writes_message
from transpile.analysis.syntax import path_of
from transpile.rule import Code, Site

from ._tests import test_can_be_traced, traceable

BranchOf = Callable[[Site[Any]], Branch]


def conditions(branch_of: BranchOf) -> list[Callable[[Site[Any]], str | None]]:
    """The conditions of a rule whose sites `branch_of` splits into arms."""

    def arms_allow_it(site: Site[Any]) -> str | None:
        branch = branch_of(site)
        return arms_can_move(branch) or _arms_can_both_run(branch) or _copy_is_harmless(branch)

    return [test_can_be_traced, arms_allow_it]


def arms_can_move(branch: Branch) -> str | None:
    """Whether the arms would behave the same as functions. Eager results depend on this."""
    scope = branch.facts.scope
    if jump := branch.jump():
        return f"an arm uses `{jump}`"
    if scope.inspects_itself:
        return "the function inspects its own variables"
    for name in branch.assigned:
        if name in scope.shared:
            return f"an arm assigns `{name}`, which belongs to another scope"
        if name in scope.captured:
            return f"an arm assigns `{name}`, which a closure reads"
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


def _is_one_step(arm: Arm) -> bool:
    match arm.statements:
        case [ast.Assign([ast.Name()])]:
            return not arm.value
    return False


def _arms_can_both_run(branch: Branch) -> str | None:
    """What the runtime is sure to refuse is not worth an edit."""
    scope = branch.facts.scope
    for arm in branch.arms:
        if any(isinstance(statement, ast.Raise) for statement in arm.statements):
            return "an arm raises, after statements that cannot be part of a guard"
        if any(effects.draws_random_numbers(node, scope) for node in arm.nodes):
            return "an arm draws random numbers"
    if any(branch.facts.kinds.of(call) is Kind.SCALAR for call in branch.calls()):
        return "an arm reads a Python value out of a tensor"
    if name := branch.python_result():
        return f"the arms differ in {name}, which is not a tensor"
    if name := branch.outer_write():
        return f"an arm writes to `{name}` in place"
    return None


def _copy_is_harmless(branch: Branch) -> str | None:
    scope, shared = branch.facts.scope, _aliases(branch)
    if shared and (name := later_write(shared, branch.node, scope)):
        return f"the selected tensor would be a copy, and `{name}` is written in place later"
    if name := later_inspection({*branch.outputs, *_receivers(branch)}, branch.node, scope):
        return f"later code asks which tensor `{name}` is, or whether it has gradients"
    return None


def _aliases(branch: Branch) -> set[str]:
    return branch.aliases(_receivers(branch))


def _receivers(branch: Branch) -> list[str]:
    """The variables that take the arms' values. For a fused site, they stand in an arm."""
    statement = branch.statement
    receiver = statement.body[-1] if isinstance(statement, ast.If) else statement
    stores = effects.assigned_values([receiver, getattr(receiver, "value", receiver)])
    return [path for path, _ in stores] if branch.then.value else []


def caveats(branch: Branch) -> list[str]:
    notes = []
    stored = [{name for name in arm.results if "." in name} for arm in branch.arms]
    if _aliases(branch) or stored[0] != stored[1]:
        notes.append("compiled, the result is a copy and no alias")
    if _attributes(branch.then) != _attributes(branch.otherwise):
        notes.append("a parameter of the arm not taken gets a zero gradient")
    notes += [f"`{name}` may be filled early" for name in branch.caches]
    return notes


def _attributes(arm: Arm) -> set[str]:
    paths = (path_of(node) or "" for node in arm.nodes if isinstance(node, ast.Attribute))
    return {path.split(".")[1] for path in paths if path.startswith("self.")}


def select(site: Site[Any], branch: Branch) -> tuple[list[Code], Code]:
    """The arms that need a `def`, and the call. That gives the arms' value, then their outputs."""
    shorts = [_as_expression(site, arm, branch.outputs) for arm in branch.arms]
    long_arms = [arm for arm, short in zip(branch.arms, shorts, strict=True) if short is None]
    operands = list(dict.fromkeys(name for arm in long_arms for name in branch.operands(arm)))
    parameters = ", ".join(operands)
    definitions = []
    arguments: list[Code | str] = [traceable(site, branch.test)]
    for stem, arm, short in zip(("_then", "_else"), branch.arms, shorts, strict=True):
        if short is None:
            name = site.fresh_name(stem)
            definitions.append(definition(name, parameters, arm, branch.outputs))
            arguments.append(name)
        else:
            head = f"lambda {parameters}".rstrip()
            arguments.append(Code("{head}: {body}", head=head, body=short))
    arguments += operands
    if branch.caches:
        names = ", ".join(f'"{name}"' for name in branch.caches)
        arguments.append(f"caches=[{names}]")
    call = Code("{rt}.where({arguments})", rt=site.runtime, arguments=Code.join(", ", arguments))
    return definitions, call


def definition(name: str, parameters: str, arm: Arm, outputs: Sequence[str] = ()) -> Code:
    body: list[Sequence[ast.stmt] | Code] = [block for block in arm.blocks if block]
    if results := _results(arm, outputs):
        body.append(Code("return {results}", results=Code.join(", ", results)))
    template = "def {name}({parameters}):\n    {body}\n"
    return Code(template, name=name, parameters=parameters, body=Code.join("\n", body))


def _results(arm: Arm, outputs: Sequence[str]) -> list[ast.expr | str]:
    return [arm.value, *outputs] if arm.value else [*outputs]


def _as_expression(site: Site[Any], arm: Arm, outputs: list[str]) -> Code | ast.expr | None:
    """The arm as the body of a lambda, if it is short enough to be one."""
    if any(map(site._has_comment, arm.statements)):
        return None  # in a `def`, the comment stays with its statement
    match [statement for statement in arm.statements if not isinstance(statement, ast.Pass)]:
        case []:
            results = _results(arm, outputs) or ["None"]
            joined = Code.join(", ", results)
            return Code("({items})", items=joined) if len(results) > 1 else joined
        case _ if arm.value:
            return None
        case [ast.Return(value)]:
            return value or Code("None")
        case [ast.Assign([ast.Name(name)], value)] if [name] == outputs:
            return value
        case [ast.Assign([ast.Tuple(names)], ast.Tuple() as value)] if len(names) > 1:
            return value if [path_of(name) for name in names] == outputs else None
        case [ast.Expr(ast.Call() as call)] if not outputs:
            runtime_function = site._facts.scope.runtime_function
            return call if runtime_function(call) or runtime_function(call.func) else None
    return None
