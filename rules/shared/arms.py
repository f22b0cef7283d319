"""Writes two arms as lambdas or local functions, and the `where`, `when` or `unless` for them."""

from __future__ import annotations

import ast
from collections import Counter
from collections.abc import Sequence
from typing import Any

from transpile.analysis.constructs.branches import Arm, Branch
from transpile.analysis.python.scope import Scope
from transpile.analysis.python.side_effects import written_in_place
from transpile.analysis.python.syntax import (
    evaluated_on_definition,
    is_negation,
    names_bound,
    path_of,
    shared_names,
    walk,
)
from transpile.rule import Code, Site, truth


def select(site: Site[Any], branch: Branch, test: ast.expr) -> tuple[list[Code], Code]:
    """The arms that need a `def`, and the call. That gives the arms' value, then their outputs.

    `test` is what remains of the branch's own.
    """
    sides = [(arm, _as_expression(site, arm, branch)) for arm in branch.arms]
    if one_armed := _one_armed(site, branch, test, sides):
        return one_armed
    long_arms = [arm for arm, short in sides if short is None]
    # To swap the arms spares a `negate`, but must not reorder two functions or misplace a comment.
    may_swap = not long_arms[1:] and not site.has_comment(branch.statement)
    if may_swap and isinstance(test, ast.UnaryOp) and is_negation(test):
        test, sides = test.operand, sides[::-1]
    operands = list(dict.fromkeys(name for arm in long_arms for name in branch.operands(arm)))
    parameters = ", ".join(operands)
    definitions = []
    arguments: list[Code | str] = [truth.of(site, test)]
    for stem, (arm, short) in zip(("_then", "_else"), sides, strict=True):
        if short is None:
            name = site.fresh_name(stem)
            definitions.append(definition(name, parameters, arm, branch.outputs, branch.nonlocals))
            arguments.append(name)
        else:
            definitions += _kept_in_place(arm, branch)
            head = f"lambda {parameters}".rstrip()
            arguments.append(Code("{head}: {body}", head=head, body=short))
    return definitions, _call(site, "where", [*arguments, *operands])


def _one_armed(
    site: Site[Any], branch: Branch, test: ast.expr, sides: list[tuple[Arm, Code | ast.expr | None]]
) -> tuple[list[Code], Code] | None:
    """`when` or `unless`, if one arm is empty. A lambda with a value reads best in `where`."""
    busy = [(arm, short) for arm, short in sides if arm.value or not _is_empty(arm)]
    if branch.is_final or len(busy) != 1:
        return None
    ((arm, short),) = busy
    is_when = arm is branch.then
    kept = [name for name in branch.operands(arm) if name not in branch.outputs]
    if (short is not None and branch.outputs) or arm.value or set(kept) & set(names_bound(test)):
        return None
    if isinstance(test, ast.UnaryOp) and is_negation(test):
        test, is_when = test.operand, not is_when
    if short is None:
        function: Code | str = site.fresh_name(_name_for(arm, branch))
        # A default hands in a variable that the arm assigns and that no later code reads.
        parameters = ", ".join([*branch.outputs, *(f"{name}={name}" for name in kept)])
        definitions = [definition(str(function), parameters, arm, branch.outputs, branch.nonlocals)]
    else:
        function, definitions = Code("lambda: {body}", body=short), _kept_in_place(arm, branch)
    arguments = [truth.of(site, test), function, *branch.outputs]
    return definitions, _call(site, "when" if is_when else "unless", arguments)


def _is_empty(arm: Arm) -> bool:
    return all(isinstance(statement, ast.Pass) for statement in arm.statements)


def _name_for(arm: Arm, branch: Branch) -> str:
    """After the first thing that the arm changes for later code."""
    stored = [path.rpartition(".")[2] for path in arm.results if "." in path]
    written = (name for node in arm.nodes for name in written_in_place(node, branch.facts.scope))
    names = (name.rpartition(".")[2] for name in (*branch.outputs, *stored, *sorted(written)))
    name = next((name for name in names if name.isidentifier() and name[0] != "_"), None)
    return f"_update_{name}" if name else "_then"


def _kept_in_place(arm: Arm, branch: Branch) -> list[Code]:
    inner = inner_arms(arm, branch)
    return [Code("{inner}\n", inner=inner)] if inner else []


def _call(site: Site[Any], function: str, arguments: Sequence[Code | str]) -> Code:
    listed = Code.join(", ", arguments)
    return Code("{rt}.{function}({listed})", rt=site.runtime, function=function, listed=listed)


def inner_arms(arm: Arm, branch: Branch) -> Sequence[ast.stmt]:
    """The functions of an arm that is one `where` and no more, as an `elif` is.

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
