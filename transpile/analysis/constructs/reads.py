"""Every place where Python needs the values of a tensor: for a test, a number or a size."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

from transpile.analysis import vocabulary as known
from transpile.analysis.annotations import Kind
from transpile.analysis.constructs import scalar_reads
from transpile.analysis.facts import FunctionFacts
from transpile.analysis.heuristics.naming import SIZE_NAME
from transpile.analysis.python.eager_only import truth_when_compiled
from transpile.analysis.python.lift_calls import Callee, callee_of, is_lifted, items_of, unlifted
from transpile.analysis.python.local_calls import helper_run_by, passed_to
from transpile.analysis.python.syntax import (
    Comprehension,
    arguments_of,
    defaults_of,
    indices_of,
    is_negation,
    keyword_of,
    parameters_of,
    path_of,
    terms_of,
)

SIZE_KEYWORDS = {"end", "k", "length", "output_size", "repeats", "shape", "size", "start", "steps"}
_CONTAINERS = ast.Dict | ast.List | ast.ListComp | ast.Tuple
_INTS = re.compile(r"^(?!.*Tensor).*\[int\b")
_FLOATS = re.compile(r"torch\.(b?float\d*|double|half)")
_ONLY_FUNCTIONS = {"one_hot", "where"}


def operands(facts: FunctionFacts, node: ast.AST) -> list[ast.expr]:
    """What `node` itself needs the values of, first to last.

    These are tensors, except that a test may ask for a number that was read from one earlier.
    """
    if isinstance(node, ast.Call | ast.Compare | ast.Subscript) and is_lifted(facts.scope, node):
        return []
    match node:
        case ast.If(test) | ast.IfExp(test) | ast.While(test) | ast.Assert(test):
            return _tested(facts, [test])
        case ast.BoolOp(_, values) if _asked(facts, node):
            return _tested(facts, values[:-1])
        case ast.UnaryOp() if is_negation(node):
            return _tested(facts, [node])
        case ast.Compare(comparators=[container]) if scalar_reads.reads_tensor(facts, node):
            return [container]
        case ast.Subscript():
            return _in_lookup(facts, node)
        case ast.Call():
            return _in_call(facts, node, callee_of(facts.scope, node))
    if isinstance(node, Comprehension):
        return _tested(facts, [test for loop in node.generators for test in loop.ifs])
    return []


def _tested(facts: FunctionFacts, tests: list[ast.expr]) -> list[ast.expr]:
    return [part for test in tests for part in _asked(facts, test)]


def _asked(facts: FunctionFacts, test: ast.expr) -> list[ast.expr]:
    if facts.kinds.of(test) < Kind.SCALAR or truth_when_compiled(test, facts.scope) is not None:
        return []
    match test:
        case ast.BoolOp(_, values):
            return _tested(facts, values)
        case ast.UnaryOp(ast.Not(), operand):
            return _asked(facts, operand)
        case ast.Compare(left, [_, _, *_], rights):
            # `0 < t < 1` asks for the truth of its first link before it gives a value.
            return _tensors(facts, [left, *rights]) or [test]
    return [test]


def _in_lookup(facts: FunctionFacts, lookup: ast.Subscript) -> list[ast.expr]:
    indices, parent = indices_of(lookup), facts.def_use.parents[lookup]
    slices = (index for index in indices if isinstance(index, ast.Slice))
    bounds = [bound for each in slices for bound in (each.lower, each.upper, each.step) if bound]
    found = [b for b in bounds if facts.kinds.of(b) is Kind.TENSOR or _is_boundary(facts, b)]
    # A plain store through a mask makes no tensor of the selected rows.
    if isinstance(lookup.ctx, ast.Load) or getattr(parent, "target", None) is lookup:
        found += filter(None, [facts.provenance.mask_in(lookup)])
    if not found and facts.kinds.of(lookup.slice) is Kind.TENSOR:
        sources = facts.provenance.sources(lookup.value)
        is_called = isinstance(parent, ast.Call) and parent.func is lookup
        if is_called or any(isinstance(source, _CONTAINERS) for source in sources):
            return [lookup.slice]
    return found


def _is_boundary(facts: FunctionFacts, bound: ast.expr) -> bool:
    """`offsets[i]`, where nothing says whether the argument is a tensor or a list."""
    item = unlifted(facts.scope, bound)
    if not isinstance(item, ast.Subscript) or isinstance(item.slice, ast.Constant | ast.UnaryOp):
        return False
    return _may_be_given_tensor(facts, item.value)


def _may_be_given_tensor(facts: FunctionFacts, expr: ast.expr) -> bool:
    function = facts.whole.scope.function
    if not isinstance(expr, ast.Name) or SIZE_NAME.search(expr.id):
        return False
    if facts.kinds.of(expr) is Kind.STATIC or any(a.annotation for a in parameters_of(function)):
        return False
    required = set(function.args.args).difference(defaults_of(function))
    bindings = facts.def_use.bindings_of(expr)
    return bool(bindings) and bindings <= required


def _in_call(facts: FunctionFacts, call: ast.Call, callee: Callee) -> list[ast.expr]:
    if scalar_reads.reads_tensor(facts, call):
        if callee.is_torch:
            return callee.inputs[: 2 if callee.name in ("allclose", "equal") else 1]
        items = [item for part in call.args for item in items_of(part) or [part]]
        return _tensors(facts, items) or call.args[:1]
    if callee.full_name == "range":
        return _tensors(facts, call.args)
    if passed := _tensors(facts, list(_declared_as_ints(facts, call))):
        return passed
    if not callee.is_torch or facts.kinds.of(call) is Kind.STATIC:
        return []
    if sizing := _sizing(facts, call, callee):
        return [sizing]
    return _tensors(facts, list(_sizes(call, callee)))


def _declared_as_ints(facts: FunctionFacts, call: ast.Call) -> Iterator[ast.expr]:
    """The items of a tuple that a helper declares to be ints. It reads them without a sign."""
    has_tuple = any(isinstance(argument, ast.Tuple) for argument in arguments_of(call))
    if has_tuple and (helper := helper_run_by(facts.scope, call)):
        given = passed_to(helper.function, call)
        for parameter in parameters_of(helper.function):
            declared = ast.unparse(parameter.annotation or ast.Constant(None))
            if isinstance(value := given.get(parameter.arg), ast.Tuple) and _INTS.search(declared):
                yield from value.elts


def _sizing(facts: FunctionFacts, call: ast.Call, callee: Callee) -> ast.expr | None:
    """The input whose values decide the size of the result."""
    name, given = callee.name, callee.inputs[: len(callee.inputs) - len(call.keywords)]
    if not given or (callee.receiver and name in _ONLY_FUNCTIONS):
        return None
    match name:
        case "one_hot" | "where":
            return given[0] if len(callee.inputs) == 1 else None
        case "masked_select":
            return callee.inputs[-1]
        case "repeat_interleave":
            repeats = keyword_of(call, "repeats") or given[:2][-1]
            is_open = not keyword_of(call, "output_size") and facts.kinds.of(repeats) is Kind.TENSOR
            return repeats if is_open else None
        case "tensor_split" if given[1:]:
            cuts = given[1]
            whole = cuts.value if isinstance(cuts, ast.Subscript) else None
            is_part = whole is not None and _may_be_given_tensor(facts, whole)
            return cuts if is_part or facts.kinds.of(cuts) is Kind.TENSOR else None
    return given[0] if name in known.SIZED_BY_DATA else None


def _sizes(call: ast.Call, callee: Callee) -> Iterator[ast.expr]:
    """The arguments that must be sizes, counts or dimensions."""
    name, given = callee.name, callee.inputs[: len(callee.inputs) - len(call.keywords)]
    if name in known.SIZE_POSITIONS:
        given = given[known.SIZE_POSITIONS[name] :][:1]
    elif name not in known.TAKE_SIZES or name in known.SIZED_BY_DATA:
        return
    elif callee.receiver or name not in known.TAKE_NO_TENSOR_FIRST:
        given = given[1:]
    for part in (*given, *(word.value for word in call.keywords if word.arg in SIZE_KEYWORDS)):
        yield from items_of(part) or [part]


def _tensors(facts: FunctionFacts, parts: list[ast.expr]) -> list[ast.expr]:
    values = (part.value if isinstance(part, ast.Starred) else part for part in parts)
    return [value for value in values if facts.kinds.of(value) is Kind.TENSOR]


def is_marked(facts: FunctionFacts, node: ast.AST) -> bool:
    """Whether `ahead` stands around something that `node` reads."""
    if "ahead" not in facts.scope.runtime_functions:
        return False
    return any(facts.scope.runtime_function(part) == "ahead" for part in _written(facts, node))


def _written(facts: FunctionFacts, node: ast.AST) -> list[ast.AST]:
    """The operands of `node` with what stands around them, which `callee_of` sees through."""
    parts = operands(facts, node)
    return [*parts, *(facts.def_use.parents[part] for part in parts)]


def is_float(facts: FunctionFacts, expr: ast.expr) -> bool:
    """Whether the tensor `expr` visibly holds floating-point numbers."""

    def same_dtype(part: ast.expr) -> list[ast.expr]:
        if isinstance(part, ast.Subscript):
            return [part.value]
        callee = callee_of(facts.scope, part)
        return callee.inputs[:1] if callee.torch_name in known.KEEP_FLOATS else terms_of(part)

    for part in facts.provenance.sources(expr, same_dtype):
        match part:
            case ast.BinOp(op=ast.Div()) | ast.Constant(float()):
                return True
        callee = callee_of(facts.scope, part)
        dtypes = map(facts.scope.resolve, callee.inputs)
        if callee.torch_name in known.GIVE_FLOATS or any(map(_FLOATS.fullmatch, dtypes)):
            return True
        if "Float" in _declared(facts, part) or "loss" in (path_of(part) or "").split("_"):
            return True
    return False


def _declared(facts: FunctionFacts, expr: ast.expr) -> str:
    parameters = (b for b in facts.def_use.bindings_of(expr) if isinstance(b, ast.arg))
    return " ".join(ast.unparse(arg.annotation) for arg in parameters if arg.annotation)
