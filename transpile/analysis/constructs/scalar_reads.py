"""Python numbers that are read out of tensors: where they come from, and where they go."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from transpile.analysis import vocabulary as known
from transpile.analysis.annotations import Kind
from transpile.analysis.constructs.uses import End, Use, follow, method_call
from transpile.analysis.facts import FunctionFacts
from transpile.analysis.heuristics.naming import SIZE_NAME
from transpile.analysis.python.lift_calls import Callee, callee_of, is_lifted
from transpile.analysis.python.local_calls import helper_run_by
from transpile.analysis.python.syntax import (
    arguments_of,
    counted_by,
    is_test_for_bool,
    is_text,
    names_read,
    path_of,
)
from transpile.analysis.tensors.calls import PASS_THROUGH
from transpile.analysis.tensors.usage import ARRAY_PACKAGES

READING_BUILTINS = {"all", "any", "bool", "float", "int", "round"}
_READS = known.SCALAR_READS - {"numpy"}
_COLLECTS = {"add", "append", "extend", "insert", "setdefault", "update"}


def reads_tensor(facts: FunctionFacts, expr: ast.expr) -> bool:
    """Whether `expr` itself turns a tensor's values into Python ones."""
    kind_of = facts.kinds.of
    if isinstance(expr, ast.Compare):
        is_search = isinstance(expr.ops[0], ast.In | ast.NotIn) and len(expr.ops) == 1
        return is_search and kind_of(expr) is Kind.SCALAR and not is_text(expr.left)
    callee = callee_of(facts.scope, expr)
    if callee.is_torch:
        return callee.name in _READS and kind_of(expr) is Kind.SCALAR
    return converts(callee) and Kind.TENSOR in map(kind_of, _operands(facts, callee))


def converts_number(facts: FunctionFacts, expr: ast.expr) -> bool:
    """Whether `expr` is `int(n)`, `math.sqrt(n)` or the like, for a number out of a tensor."""
    callee = callee_of(facts.scope, expr)
    is_number = converts(callee) and facts.kinds.of(expr) is Kind.SCALAR
    return is_number and callee.name != "round" and not reads_tensor(facts, expr)


def _operands(facts: FunctionFacts, callee: Callee) -> list[ast.expr]:
    return [item for part in callee.inputs for item in facts.provenance.items_in(part) or [part]]


def converts(callee: Callee) -> bool:
    return callee.full_name in READING_BUILTINS or callee.full_name.startswith("math.")


def sources_of(facts: FunctionFacts, expr: ast.expr) -> list[ast.expr]:
    """The reads, selections and calls that make the number `expr` depend on tensors."""

    def parts(part: ast.expr) -> list[ast.expr]:
        if reads_tensor(facts, part) or facts.kinds.of(part) is not Kind.SCALAR:
            return []
        if isinstance(part, ast.Call):
            callee = callee_of(facts.scope, part)
            is_builtin = converts(callee) or callee.full_name in PASS_THROUGH
            is_method = callee.receiver and facts.kinds.of(callee.receiver) is Kind.SCALAR
            return _operands(facts, callee) if is_builtin or is_method else []
        return [child for child in ast.iter_child_nodes(part) if isinstance(child, ast.expr)]

    found: list[ast.expr] = []
    for part in facts.provenance.sources(expr, parts):
        if facts.kinds.of(part) is not Kind.SCALAR:
            continue
        if rows := counted_by(part):
            found += facts.provenance.selections_in(rows)
        elif (
            facts.scope.runtime_function(part)
            or (isinstance(part, ast.Call | ast.Compare) and not parts(part))
            or (isinstance(part, ast.Attribute) and helper_run_by(facts.scope, part))
        ):
            found.append(part)
    return found


def leaves_graph(facts: FunctionFacts, source: ast.expr) -> bool:
    """Whether a source is a break as it stands, after which its number is an ordinary one."""
    is_break = reads_tensor(facts, source) or facts.provenance.selects_rows(source)
    return is_break and not is_lifted(facts.scope, source)


def is_traced(facts: FunctionFacts, expr: ast.expr) -> bool:
    """Whether the number `expr` may still be inside the graph."""
    return not all(leaves_graph(facts, source) for source in sources_of(facts, expr))


def uses_of(facts: FunctionFacts, number: ast.expr) -> list[Use]:
    return follow(facts, number, _step)


def uses_in_callers(facts: FunctionFacts) -> list[Use]:
    """Where the module's own model code takes what the function returns."""
    return [use for caller, call in facts.callers() for use in uses_of(caller, call)]


def _step(facts: FunctionFacts, value: ast.expr, parent: ast.AST) -> Iterator[End | ast.expr]:
    if isinstance(value, ast.Subscript) and isinstance(value.ctx, ast.Store):
        yield End.COMPUTED if facts.kinds.of(value) is Kind.TENSOR else End.STORED
        return
    match parent:
        case ast.Compare() if is_test_for_bool(parent):
            yield End.IDENTIFIED
        case ast.BinOp(left, _, right) | ast.Compare(left, _, [right, *_]):
            yield from _operation(facts, parent, right if value is left else left)
        case ast.AugAssign(target) if facts.kinds.of(target) in (Kind.TENSOR, Kind.LIKELY):
            yield End.COMPUTED
        case ast.Subscript(container) if value is container:
            yield parent
        case ast.Subscript(container):
            yield End.COMPUTED if facts.kinds.of(container) is Kind.TENSOR else End.LIST_INDEX
        case ast.Slice():
            yield End.SLICE
        case ast.For(target) | ast.comprehension(target) if value is parent.iter:
            yield from (name for name in ast.walk(target) if isinstance(name, ast.Name))
        case ast.comprehension():
            yield End.SIZE
        case ast.FormattedValue():
            yield End.TEXT
        case ast.Attribute(attr="append"):
            return
        case ast.Attribute():
            yield End.PASSED_ON if method_call(facts, parent) else End.FOREIGN
        case ast.Call():
            yield from _call(facts, value, parent)


def _operation(facts: FunctionFacts, node: ast.expr, other: ast.expr) -> Iterator[End | ast.expr]:
    kind, operator = facts.kinds.of(other), getattr(node, "op", None)
    if isinstance(operator, ast.Mult) and isinstance(other, ast.List | ast.Tuple):
        yield End.SIZE
    elif isinstance(operator, ast.Mod | ast.Mult) and is_text(other):
        yield End.TEXT
    elif kind in (Kind.TENSOR, Kind.LIKELY):
        yield End.COMPUTED
    else:
        yield node
        if operator and kind is Kind.UNKNOWN and _may_be_data(facts, other):
            yield End.COMPUTED


def _may_be_data(facts: FunctionFacts, expr: ast.expr) -> bool:
    """Whether `expr` comes from an argument that nothing marks as a Python value."""
    parameters = {arg.arg for arg in facts.scope.function.args.args if not arg.annotation}
    names = (names_read(expr) & parameters) - {"self"}
    return any(not SIZE_NAME.search(name) for name in names)


def _call(facts: FunctionFacts, value: ast.expr, call: ast.Call) -> Iterator[End | ast.expr]:
    callee = callee_of(facts.scope, call)
    name, full_name = callee.name, callee.full_name
    if full_name == "range":
        yield End.LOOP
    elif full_name in ("format", "repr", "str") or name in ("format", "join"):
        yield End.TEXT
    elif converts(callee) or full_name in PASS_THROUGH | {"divmod", "list", "tuple"}:
        yield End.COMPUTED if facts.kinds.of(call) is Kind.TENSOR else call
    elif full_name in ("isinstance", "len"):
        return
    elif full_name.startswith("torch._check") or name.endswith("_check"):
        yield End.TESTED if value in call.args[:1] else End.PASSED_ON
    elif _is_size(callee, call, value):
        yield End.SIZE
    elif full_name.startswith(ARRAY_PACKAGES) or full_name in ("dict", "set", "slice", "sorted"):
        yield End.FOREIGN if "." in full_name else End.STORED
    elif callee.is_torch and facts.kinds.of(call) is Kind.TENSOR:
        yield End.COMPUTED
    elif name in _COLLECTS:
        if name == "append" and isinstance(callee.receiver, ast.Name):
            made = facts.def_use.bindings_of(callee.receiver)
            yield from (target for target in made if isinstance(target, ast.Name))
        yield End.STORED
    elif callee.receiver and name.endswith("_"):
        yield End.COMPUTED
    else:
        is_own = helper_run_by(facts.scope, call) or (path_of(call.func) or "").startswith("self.")
        is_with_tensors = Kind.TENSOR in map(facts.kinds.of, arguments_of(call))
        is_size = SIZE_NAME.search(path_of(value) or "")
        yield End.COMPUTED if is_own and is_with_tensors and not is_size else End.PASSED_ON


def _is_size(callee: Callee, call: ast.Call, value: ast.expr) -> bool:
    keyword = next((k.arg or "" for k in call.keywords if k.value is value), "")
    if SIZE_NAME.search(keyword) or "length" in keyword:
        return True
    sizes = callee.inputs[known.SIZE_POSITIONS.get(callee.name, len(callee.inputs)) :][:1]
    return callee.is_torch and (callee.name in known.TAKE_SIZES or value in sizes)
