"""A number or truth value that is read out of a tensor stays in the graph.

It covers `.item()`, `.tolist()`, `float`, `int`, `bool`, `math.*`, `any`, `all`, `torch.equal`,
`torch.allclose` and `v in t`. The number keeps its double precision, and carries no gradient.

Before:

    peak = x.abs().max().item()
    y = x / peak + int(peak)

After:

    peak = _rt.lift(x.abs().max()).item()
    y = x / peak + _rt.lift(int)(peak)
"""

from __future__ import annotations

import ast
from typing import Any

from transpile.analysis import marks
from transpile.analysis.constructs import scalar_reads
from transpile.analysis.constructs.uses import End
from transpile.analysis.facts import FunctionFacts
from transpile.analysis.heuristics.never_compiled import runs_in_forward
from transpile.analysis.python.lift_calls import callee_of
from transpile.analysis.python.scope import Scope
from transpile.analysis.python.syntax import (
    Function,
    Loop,
    always_leaves,
    called_name,
    is_plain_read,
    path_of,
    walk,
)
from transpile.analysis.tensors.calls import ASKS_ABOUT_VALUES
from transpile.analysis.tensors.inference import Kind
from transpile.rule import Reason, Rule, Site

from . import _lift

_KEPT = End.RETURNED, End.STORED
_REPAIRS = {"guard", "holds", "lift", "repeat", "where"}
_AS_A_NUMBER = "pass it in as a Python number, or work it out from shapes"
ADVICE = {
    **_lift.BY_TRUTH,
    End.SIZE: f"{_AS_A_NUMBER}, or pad to a fixed size",
    End.LOOP: f"{_AS_A_NUMBER}, or loop up to a fixed bound and mask",
    End.SLICE: f"{_AS_A_NUMBER}, or mask with `torch.arange(n) < bound`",
    End.LIST_INDEX: "stack the items into a tensor, and index that",
    End.FOREIGN: "use torch's own function, on the tensor",
    End.TEXT: "build the text outside the compiled code",
}


def is_break(facts: FunctionFacts, node: ast.expr) -> bool:
    if scalar_reads.converts_number(facts, node):
        return scalar_reads.is_traced(facts, node)
    return scalar_reads.reads_tensor(facts, node)


def operand_stays_in_graph(site: Site[Any]) -> str | None:
    operation, facts = _lift.operation_of(site), site._facts
    if not isinstance(operation, ast.Call):
        return None
    for operand in callee_of(facts.scope, operation).inputs:
        if facts.kinds.of(operand) is Kind.TENSOR and facts.forms.has_varying_length(operand):
            return Reason(
                "the number is read from a tensor whose length depends on values",
                "reduce over a mask instead, as in `mask.int().argmax()` for the first match",
            )
    return None


def splits_work(facts: FunctionFacts, read: ast.expr) -> bool:
    """Whether a break here would cut a graph short. At the end of a metric, it would not."""
    if runs_in_forward(facts.scope):
        return True
    scope, kinds = facts.scope, facts.kinds
    if any(facts.host.scope.runtime_function(node) in _REPAIRS for node in facts.host.scope.nodes):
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


def is_property_in_use(facts: FunctionFacts, name: str) -> bool:
    members = facts.scope.class_facts
    reads = (node for node in walk(members.nodes) if isinstance(node, ast.Attribute))
    return name in members.properties and f"self.{name}" in map(path_of, reads)


def number_stays_in_graph(site: Site[Any]) -> str | None:
    facts, operation = site._facts, _lift.operation_of(site)
    if scalar_reads.converts_number(facts, operation):
        return None
    uses = scalar_reads.uses_of(facts, operation)
    if reason := _lift.first_bad_use("the number", uses, ADVICE):
        return reason
    returned = [use for use in uses if use.end is End.RETURNED]
    later = scalar_reads.uses_in_callers(facts) if returned else []
    if reason := _lift.first_bad_use("in a caller, the number", later, ADVICE):
        return reason
    name = facts.scope.function.name
    is_tested_unseen = ASKS_ABOUT_VALUES.fullmatch(name) or is_property_in_use(facts, name)
    # A constructor is worth an edit for its checks, and is otherwise set-up.
    is_set_up = name == "__init__" and not facts.scope.was_traced
    wanted = {End.TESTED} if is_set_up else {End.COMPUTED, End.TESTED}
    is_needed = any(use.end in wanted for use in uses + later)
    if not is_needed and not is_set_up and any(use.end in _KEPT for use in uses):
        is_list = isinstance(operation, ast.Call) and called_name(operation) == "tolist"
        is_needed = not is_list and splits_work(facts, operation)
    is_needed |= marks.has(operation, marks.Mark.READ)
    if is_needed or (returned and is_tested_unseen):
        return _lift.tests_can_be_repaired(site, "the number", uses)
    return Reason(
        "the number does not come back to tensor arithmetic or a test",
        "hand on the tensor, and read it outside the compiled code",
    )


RULE = Rule(
    name="scalar",
    message="a number read from a tensor can stay in the graph",
    node=(ast.Call, ast.Compare, ast.Name),
    pattern=_lift.pattern(is_break),
    conditions=[number_stays_in_graph, operand_stays_in_graph],
    replacement=_lift.replacement,
    advice="compute with the tensor itself, and read it outside the compiled code",
)
