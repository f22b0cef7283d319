"""Graph breaks that remain inside an arm. The runtime cannot trace past one."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable
from itertools import takewhile

from transpile.analysis import foreign
from transpile.analysis.annotations import Kind
from transpile.analysis.constructs import reads, scalar_reads
from transpile.analysis.constructs.messages import is_in_message
from transpile.analysis.facts import FunctionFacts
from transpile.analysis.heuristics import activations
from transpile.analysis.python.lift_calls import callee_of, is_lifted
from transpile.analysis.python.local_calls import helper_run_by
from transpile.analysis.python.scope import Scope
from transpile.analysis.python.side_effects import draws_random_numbers
from transpile.analysis.python.syntax import called_name, is_text, keyword_of, path_of, walk

_RANDOM = re.compile(r"_?rand(int|n|perm)_")
_REPORTER = re.compile(r"(^|_)(deprecated?|log|print|raise|warn|warning)(_|$)")


def find(nodes: Iterable[ast.AST], test: ast.expr, facts: FunctionFacts) -> str | None:
    """What one of `nodes` does that ends a graph, if the rules have left it as it was."""
    for node in nodes:
        if draws_random_numbers(node, facts.scope) and not activations.source_of(facts, test):
            return "draws random numbers"  # it would need a conditional, where a prologue may do
        reason = _break_at(node, facts)
        if not reason or is_in_message(node, facts.scope, facts.def_use):
            continue
        # Where the test can be decided ahead too, that is the smaller edit.
        if not (_is_known_ahead(node, facts) and activations.source_of(facts, test)):
            return reason
    return None


def _is_known_ahead(node: ast.AST, facts: FunctionFacts) -> bool:
    parts = reads.operands(facts, node)
    is_number = isinstance(node, ast.expr) and scalar_reads.reads_tensor(facts, node)
    return bool(parts) and not any(
        activations.source_of(facts, part) or (is_number and reads.is_float(facts, part))
        for part in parts
    )


def _break_at(node: ast.AST, facts: FunctionFacts) -> str | None:
    scope, kind_of = facts.scope, facts.kinds.of
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
        return "writes a message through another function" if _reports(node.value) else None
    if not isinstance(node, ast.Call | ast.Subscript) or is_lifted(scope, node):
        return None
    if isinstance(node, ast.Subscript):
        is_selection = isinstance(node.ctx, ast.Load) and facts.provenance.selects_rows(node)
        return "selects rows that leave the graph" if is_selection else None
    callee = callee_of(scope, node)
    if package := _foreign_package(callee.full_name):
        return f"calls `{package}`"
    if (helper := helper_run_by(scope, node)) and (package := helper.once(_surely_calls)):
        return f"calls `{package}` through `{helper.function.name}`"
    if (_RANDOM.match(callee.name) and not callee.is_torch) or keyword_of(node, "generator"):
        return f"draws random numbers through `{callee.name}`"
    if scalar_reads.reads_tensor(facts, node):
        return "reads a number that leaves the graph"
    if callee.name == "index" and callee.receiver and kind_of(callee.receiver) is Kind.SCALAR:
        return "searches a list that was read from a tensor"
    finds = callee.name in ("argwhere", "nonzero") or (
        callee.full_name == "torch.where" and len(callee.inputs) == 1
    )
    if (finds and kind_of(node) is Kind.TENSOR) or facts.provenance.selects_rows(node):
        return "makes a tensor whose size depends on the data"
    return None


def _foreign_package(full_name: str) -> str | None:
    package, dot, _ = full_name.partition(".")
    return package if dot and package in foreign.PACKAGES else None


def _surely_calls(helper: Scope) -> str | None:
    """A foreign package that it calls before any choice is made."""
    is_simple = (ast.Assign, ast.Expr, ast.Import, ast.ImportFrom, ast.Return)
    start = takewhile(lambda statement: isinstance(statement, is_simple), helper.function.body)
    nodes = walk(start, stop=ast.BoolOp | ast.IfExp | ast.Lambda)
    return next(filter(None, map(_foreign_package, map(helper.called, nodes))), None)


def _reports(call: ast.Call) -> bool:
    """Whether it looks like a project's own wrapper around `warnings.warn` or a logger."""
    has_text = any(isinstance(arg, ast.JoinedStr) or is_text(arg) for arg in call.args)
    return has_text and bool(path_of(call.func) and _REPORTER.search(called_name(call)))
