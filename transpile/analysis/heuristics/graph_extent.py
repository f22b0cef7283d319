"""Heuristics for whether a graph break would have tensor work on both of its sides."""

from __future__ import annotations

import ast

from transpile.analysis.annotations import Kind
from transpile.analysis.constructs import scalar_reads
from transpile.analysis.facts import FunctionFacts
from transpile.analysis.heuristics.never_compiled import ENTRY_POINTS, runs_in_forward
from transpile.analysis.python.lift_calls import callee_of
from transpile.analysis.python.reaching_definitions import results_of
from transpile.analysis.python.scope import Scope
from transpile.analysis.python.syntax import (
    Function,
    Loop,
    always_leaves,
    called_name,
    is_plain_read,
    names_read,
    parameters_of,
    walk,
)

_TENSORS = Kind.LIKELY, Kind.TENSOR
_MOVES = {"cpu", "cuda", "to"}
_REPAIRS = {"guard", "holds", "lift", "repeat", "where"}


def has_no_graph(facts: FunctionFacts) -> bool:
    """Whether the function neither takes tensors nor computes one to return."""
    scope, kinds = facts.whole.scope, facts.whole.kinds
    if not kinds.handles_tensors:
        return True
    if scope.function.name in ENTRY_POINTS or runs_in_forward(scope):
        return False
    given = [arg for arg in parameters_of(scope.function) if arg.arg not in ("cls", "self")]
    if not given or scope.function.name == "__init__":
        return True
    bare = {arg.arg for arg in given if not arg.annotation}
    results = walk(results_of(scope.function), stop=ast.Call | ast.Attribute | ast.Subscript)
    # Whole models are moved and cast too.
    nodes = (node for node in walk(scope.function.body) if isinstance(node, ast.expr))
    expressions = (e for e in nodes if called_name(e) not in _MOVES)
    return not (
        any(kinds.of_variable(arg.arg) is Kind.TENSOR for arg in given)
        or any(kinds.of(e) in _TENSORS for e in results if isinstance(e, ast.expr))
        or any(kinds.of(e) is Kind.TENSOR and bare & names_read(e) for e in expressions)
    )


def splits_work(facts: FunctionFacts, read: ast.expr) -> bool:
    """Whether a break at `read` would cut a graph short. At the end of a metric, it would not."""
    scope, kinds, whole = facts.scope, facts.kinds, facts.whole.scope
    if runs_in_forward(scope) or any(whole.runtime_function(n) in _REPAIRS for n in whole.nodes):
        return True
    following = walk(_may_follow(scope.statement_of(read), scope), stop=Function | ast.ClassDef)
    later = [node for node in following if isinstance(node, ast.expr)]
    no_work = set(walk([read, *(node for node in later if _only_reads(facts, node))]))
    return any(
        kinds.of(node) is Kind.TENSOR
        for node in later
        if node not in no_work and not isinstance(scope.parents.get(node), ast.Attribute)
    )


def _only_reads(facts: FunctionFacts, node: ast.expr) -> bool:
    """As `float(loss)` does, where `x.max().item()` computes first."""
    if not (isinstance(node, ast.Call) and scalar_reads.reads_tensor(facts, node)):
        return False
    return all(map(is_plain_read, callee_of(facts.scope, node).inputs))


def _may_follow(statement: ast.stmt, scope: Scope) -> list[ast.AST]:
    """`statement`, and the code that may run after it."""
    around = [statement, *scope.ancestors(statement)]
    found: list[ast.AST] = [statement, *(s for n in around for s in getattr(n, "finalbody", ()))]
    for node in around:
        if isinstance(node, ast.stmt):
            rest = scope.statements_after(node)
            found += [node, *rest] if isinstance(node, Loop) else rest
            if always_leaves([statement]) or always_leaves(rest):
                break
    return found
