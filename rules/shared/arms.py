"""Writes two arms as lambdas or local functions, and the `where` that takes them."""

from __future__ import annotations

import ast
from collections import Counter
from collections.abc import Sequence
from typing import Any

from transpile.analysis.constructs.branches import Arm, Branch
from transpile.analysis.python.scope import Scope
from transpile.analysis.python.syntax import (
    evaluated_on_definition,
    names_bound,
    path_of,
    shared_names,
    walk,
)
from transpile.rule import Code, Site, truth


def select(site: Site[Any], branch: Branch) -> tuple[list[Code], Code]:
    """The arms that need a `def`, and the call. That gives the arms' value, then their outputs."""
    shorts = [_as_expression(site, arm, branch) for arm in branch.arms]
    long_arms = [arm for arm, short in zip(branch.arms, shorts, strict=True) if short is None]
    operands = list(dict.fromkeys(name for arm in long_arms for name in branch.operands(arm)))
    parameters = ", ".join(operands)
    definitions = []
    arguments: list[Code | str] = [truth.of(site, branch.test)]
    for stem, arm, short in zip(("_then", "_else"), branch.arms, shorts, strict=True):
        if short is None:
            name = site.fresh_name(stem)
            definitions.append(definition(name, parameters, arm, branch.outputs, branch.nonlocals))
            arguments.append(name)
        else:
            if inner := inner_arms(arm, branch):
                definitions.append(Code("{inner}\n", inner=inner))
            head = f"lambda {parameters}".rstrip()
            arguments.append(Code("{head}: {body}", head=head, body=short))
    arguments += operands
    call = Code("{rt}.where({arguments})", rt=site.runtime, arguments=Code.join(", ", arguments))
    return definitions, call


def inner_arms(arm: Arm, branch: Branch) -> Sequence[ast.stmt]:
    """The functions of an arm that is one select and no more, as an `elif` is.

    They stay where the branch stood and the arm becomes a lambda, so that a chain reads flat.
    """
    blocks = [block for block in arm.blocks if block]
    if arm.value or len(blocks) != 1:
        return ()
    *functions, last = blocks[0]
    scope = branch.facts.scope
    is_select = scope.runtime_function(getattr(last, "value", None)) == "where"
    can_stay = is_select and all(_is_bare_arm(function, scope) for function in functions)
    return functions if can_stay and not shared_names(functions) else ()


def _is_bare_arm(statement: ast.stmt, scope: Scope) -> bool:
    """Whether it defines an arm, and to do so on both paths would run nothing and hide nothing."""
    if not (isinstance(statement, ast.FunctionDef) and statement.name in scope.arm_names):
        return False
    is_only = scope.once(_binding_counts)[statement.name] == 1
    header = walk(evaluated_on_definition(statement))
    return is_only and not any(isinstance(node, ast.expr) for node in header)


def _binding_counts(scope: Scope) -> Counter[str]:
    binders = (n for n in scope.nodes if isinstance(n, ast.Name | ast.alias | ast.FunctionDef))
    bound = (name for node in binders for name in names_bound(node))
    return Counter([*scope.parameters, *scope.shared, *bound])


def definition(
    name: str, parameters: str, arm: Arm, outputs: Sequence[str] = (), nonlocals: Sequence[str] = ()
) -> Code:
    body: list[Sequence[ast.stmt] | Code] = [block for block in arm.blocks if block]
    if shared := [name for name in nonlocals if name in arm.assigned]:
        body.insert(0, Code("nonlocal {names}", names=", ".join(shared)))
    if values := _results(arm, outputs):
        body.append(Code("return {values}", values=Code.join(", ", values)))
    template = "def {name}({parameters}):\n    {body}\n"
    return Code(template, name=name, parameters=parameters, body=Code.join("\n", body))


def _results(arm: Arm, outputs: Sequence[str]) -> list[ast.expr | str]:
    return [arm.value, *outputs] if arm.value else [*outputs]


def _as_expression(site: Site[Any], arm: Arm, branch: Branch) -> Code | ast.expr | None:
    """The arm as the body of a lambda, if it is short enough to be one."""
    if inner_arms(arm, branch):
        arm = Arm([arm.statements[-1:]])
    elif any(map(site.has_comment, arm.statements)):
        return None  # in a `def`, the comment stays with its statement
    if any(isinstance(node, ast.NamedExpr) for node in arm.nodes):
        return None
    outputs = branch.outputs
    match [statement for statement in arm.statements if not isinstance(statement, ast.Pass)]:
        case []:
            values = _results(arm, outputs) or ["None"]
            joined = Code.join(", ", values)
            return Code("({items})", items=joined) if len(values) > 1 else joined
        case _ if arm.value:
            return None
        case [ast.Return(value)]:
            return value or Code("None")
        case [ast.Assign([ast.Name(name)], value)] if [name] == outputs:
            return value
        case [ast.Assign([ast.Name(name)], ast.Constant() as value)] if name in outputs:
            items = Code.join(", ", [value if output == name else output for output in outputs])
            return Code("({items})", items=items)
        case [ast.Assign([ast.Tuple(names)], ast.Tuple() as value)] if len(names) > 1:
            return value if [path_of(name) for name in names] == outputs else None
        case [ast.Assign([ast.Tuple(names)], ast.Call() as call)] if len(names) > 1:
            is_select = site.runtime_function(call) == "where"
            return call if is_select and [path_of(name) for name in names] == outputs else None
        case [ast.Expr(ast.Call() as call)] if not outputs:
            runtime_function = site.runtime_function
            return call if runtime_function(call) or runtime_function(call.func) else None
    return None
