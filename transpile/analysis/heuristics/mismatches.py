"""Results that visibly cannot be selected, since the arms differ in more than their values."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from transpile.analysis.annotations import Kind
from transpile.analysis.constructs import scalar_reads
from transpile.analysis.constructs.branches import Arm, Branch
from transpile.analysis.constructs.uses import End
from transpile.analysis.facts import FunctionFacts
from transpile.analysis.python import side_effects, uneven_values
from transpile.analysis.python.syntax import (
    called_name,
    indices_of,
    is_literal_number,
    is_test_for_bool,
    path_of,
    same_code,
    walk,
)
from transpile.analysis.tensors import ranks

_TAKE_SIZES = {
    *("arange", "chunk", "empty", "expand", "eye", "narrow", "new_empty", "new_ones", "new_zeros"),
    *("ones", "range", "repeat", "reshape", "split", "topk", "unflatten", "view", "zeros"),
}


def find(branch: Branch, receivers: list[str]) -> str | None:
    """Why one of the results cannot come out of a graph. `receivers` take the arms' own values."""
    facts = branch.facts
    for arm, other in (branch.arms, branch.arms[::-1]):
        if grown := _grown_in_one_arm(branch, arm, other):
            return f"the arms differ in the length of `{grown}`"
    for name, value, theirs, shown in _differences(branch):
        is_returned = name.startswith("return")
        if _is_fixed(value, facts) and (theirs or not is_returned):
            return f"the arms differ in {shown}, which is neither a tensor nor a number"
        if not is_literal_number(value):
            continue
        is_tensor = theirs and _is_surely_tensor(theirs, facts)
        if theirs and is_tensor and not ranks.has_no_dimensions(facts, theirs):
            return f"one arm gives a number for {shown}, and the other a larger tensor"
        if _sets_a_size(receivers if is_returned else [name], branch):
            return f"the arms differ in {shown}, which sets a size"
    return None


def compared_with_is(branch: Branch, receivers: list[str]) -> str | None:
    """A selected `True` is not Python's own, and `is` does not let the runtime see the test."""
    for name, value, _, shown in _differences(branch):
        names = receivers if name.startswith("return") else [name]
        if is_literal_number(value) and _is_identified(names, branch):
            return f"the arms differ in {shown}, which is compared with `is`"
    return None


def _differences(branch: Branch) -> Iterator[tuple[str, ast.expr, ast.expr | None, str]]:
    """Each result that the other arm does not spell alike, with theirs and how to call it."""
    for arm, other in (branch.arms, branch.arms[::-1]):
        for name, value in arm.results.items():
            is_returned, theirs = name.startswith("return"), _counterpart(name, other)
            is_same = theirs and same_code(value, theirs)
            if (is_returned or name in branch.outputs) and not is_same:
                yield name, value, theirs, "its value" if is_returned else f"`{name}`"


def _grown_in_one_arm(branch: Branch, arm: Arm, other: Arm) -> str | None:
    """`items += [item]` on every path of `arm`, and on none of `other`."""
    for statement in arm.statements:
        match statement:
            case ast.AugAssign(ast.Name(name), ast.Add(), ast.List([_, *_]) | ast.Tuple([_, *_])):
                is_reduced = name in uneven_values.reduced_lists(branch.facts.scope)
                if name in branch.outputs and name not in other.assigned and not is_reduced:
                    return name
    return None


def cut_in_one_arm(branch: Branch) -> str | None:
    """`x = x[1:]` under a test, which would be pointless if the shape stayed."""
    for arm, other in (branch.arms, branch.arms[::-1]):
        for name in (name for name in branch.outputs if name not in other.assigned):
            match side_effects.values_of(name, arm.nodes):
                case [ast.Subscript(ast.Name(whole)) as part] if whole == name and _cuts(part):
                    return f"the arms differ in the shape of `{name}`"
    return None


def _cuts(lookup: ast.Subscript) -> bool:
    return any(isinstance(i, ast.Slice) and (i.lower or i.upper) for i in indices_of(lookup))


def _counterpart(name: str, other: Arm) -> ast.expr | None:
    gives_none = name == "return" and not any(key.startswith("return") for key in other.results)
    return ast.Constant(None) if gives_none else other.results.get(name)


def _is_fixed(expr: ast.expr, facts: FunctionFacts) -> bool:
    """Whether `expr` is a value that a graph is specialised on, such as None, text or a shape."""
    match expr:
        case ast.Constant(str() | bytes() | None) | ast.JoinedStr():
            return True
        case ast.Attribute(_, name):
            return name in {"device", "dtype", "shape"}
        case ast.Call(ast.Attribute(_, "size" | "numpy"), [], []):
            return True
    return facts.scope.called(expr).startswith("numpy.")


def _is_surely_tensor(expr: ast.expr, facts: FunctionFacts, seen: tuple[str, ...] = ()) -> bool:
    """The kinds alone do not tell, since what an earlier `where` gave may be a number."""
    if facts.kinds.of(expr) is not Kind.TENSOR:
        return False
    match expr:
        case ast.Call(ast.Attribute()):
            return not any(map(facts.scope.runtime_function, (expr, expr.func)))
        case ast.BinOp(left, _, right):
            return any(_is_surely_tensor(side, facts, seen) for side in (left, right))
        case ast.Name(name) if name not in seen:
            values = side_effects.values_of(name, facts.scope.nodes)
            return all(_is_surely_tensor(value, facts, (*seen, name)) for value in values)
    return False


def _is_identified(names: list[str], branch: Branch) -> bool:
    if any(use.end is End.IDENTIFIED for use in scalar_reads.uses_in_callers(branch.facts)):
        return True
    tests = filter(is_test_for_bool, branch.facts.scope.nodes)
    return any(path_of(part) in names for part in walk(tests) if isinstance(part, ast.expr))


def _sets_a_size(names: list[str], branch: Branch) -> bool:
    if called_name(branch.facts.scope.parents[branch.node]) == "range":
        return True
    sizes: list[ast.expr] = []
    for node in walk(branch.facts.scope.statements_after(branch.statement)):
        if isinstance(node, ast.Slice):
            sizes += filter(None, [node.lower, node.upper, node.step])
        elif isinstance(node, ast.Call) and called_name(node) in _TAKE_SIZES:
            sizes += node.args
    return any(path_of(size) in names for size in sizes)
