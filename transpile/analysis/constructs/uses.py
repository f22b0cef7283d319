"""Forward dataflow: follows a value through its function, to the places where it ends up."""

from __future__ import annotations

import ast
import enum
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from transpile.analysis.constructs.messages import is_in_message
from transpile.analysis.facts import FunctionFacts
from transpile.analysis.python.syntax import path_of


class End(enum.Enum):
    """Each value says what happens to the value there."""

    COMPUTED = "goes back into tensor arithmetic"
    TESTED = "is tested"
    MESSAGE = "is shown in a message"
    RETURNED = "is returned"
    STORED = "is stored"
    PASSED_ON = "is passed to code that is out of sight"
    SIZE = "is used as a size"
    SLICE = "is used as a slice bound"
    LOOP = "decides how often a loop runs"
    LIST_INDEX = "indexes a Python container"
    IDENTIFIED = "is compared with `is`"
    TEXT = "becomes text"
    FOREIGN = "goes to NumPy or another library"
    REARRANGED = "is reshaped, indexed or concatenated"
    MULTIPLIED = "goes through a matrix product that mixes its rows"


@dataclass(frozen=True)
class Use:
    end: End
    node: ast.AST


Step = Callable[[FunctionFacts, ast.expr, ast.AST], Iterator[End | Use | ast.expr]]
"""For a value and its parent: how it ends there, and which expressions carry it on."""


def follow(facts: FunctionFacts, start: ast.expr, step: Step) -> list[Use]:
    """Variables, tests, `where` calls and messages are handled here, and the rest by `step`."""
    uses, seen, stack = [], {start}, [start]
    while stack:
        value = stack.pop()
        for found in _next(facts, value, step):
            if isinstance(found, End | Use):
                uses.append(found if isinstance(found, Use) else Use(found, value))
            elif found not in seen:
                seen.add(found)
                stack.append(found)
    return uses


def _next(facts: FunctionFacts, value: ast.expr, step: Step) -> Iterator[End | Use | ast.expr]:
    def_use = facts.def_use
    parent = def_use.parents[value]
    if is_in_message(value, facts.scope, def_use):
        yield End.MESSAGE
    elif isinstance(getattr(value, "ctx", None), ast.Store):
        if path_of(value) is None:
            yield from step(facts, value, parent)
        elif isinstance(value, ast.Attribute):
            yield End.STORED
        yield from def_use.reads_of(value)
    elif isinstance(parent, ast.For | ast.comprehension) and value is parent.iter:
        yield from step(facts, value, parent)
    elif targets := def_use.targets_of(value):
        yield from targets
        if isinstance(parent, ast.NamedExpr | ast.AugAssign):
            yield from [parent] if isinstance(parent, ast.expr) else step(facts, value, parent)
    elif where := def_use.passed_on_by.get(value):
        # Where a `where` is unpacked, its items have targets of their own.
        yield where
    elif isinstance(parent, ast.Lambda) and parent in def_use.arms:
        yield def_use.arms[parent]
    elif getattr(parent, "test", None) is value:
        yield Use(End.TESTED, parent)
    elif isinstance(parent, ast.Return | ast.Yield | ast.Lambda):
        yield End.RETURNED
    elif isinstance(parent, ast.Call) and (name := facts.scope.runtime_function(parent)):
        if name in ("ahead", "lift", "both", "either", "negate"):
            yield parent
        elif value is parent.args[0]:
            yield Use(End.TESTED, parent)
    elif isinstance(parent, ast.Dict):
        yield End.STORED
    elif isinstance(parent, _CARRIERS):
        yield parent
    else:
        call = def_use.parents[parent] if isinstance(parent, ast.keyword) else parent
        yield from step(facts, value, call)


_CARRIERS = (
    ast.BoolOp
    | ast.UnaryOp
    | ast.IfExp
    | ast.Tuple
    | ast.List
    | ast.Starred
    | ast.ListComp
    | ast.GeneratorExp
)


def method_call(facts: FunctionFacts, attribute: ast.AST) -> ast.Call | None:
    call = facts.def_use.parents[attribute]
    return call if isinstance(call, ast.Call) and call.func is attribute else None
