"""Which tested arguments are tensors, where no annotation or use says so.

A wrong guess is harmless when the code runs, but it is a needless edit.
"""

from __future__ import annotations

import ast
import re
from collections import defaultdict
from collections.abc import Callable, Iterator

from transpile.analysis import vocabulary as known
from transpile.analysis.annotations import Kind
from transpile.analysis.heuristics.naming import SIZE_NAME
from transpile.analysis.python.lift_calls import callee_of
from transpile.analysis.python.local_calls import callers_of, passed_to
from transpile.analysis.python.scope import Scope
from transpile.analysis.python.syntax import (
    defaults_of,
    is_literal_number,
    names_read,
    parameters_of,
    path_of,
    walk,
)
from transpile.analysis.tensors.usage import ORDERINGS, kinds_by_use

_OPTION = re.compile(
    r"^(add|allow|apply|as|do|enable|force|has|include|is|keep|no|output|return|should|skip|use"
    r"|with)_|(ed|ing|i[sz]e|able|ive|al)$|(^|_)(align|axis|bias|cent(er|re)|clip|debug|decay|depth"
    r"|dilation|drop(out)?|epochs?|eps(ilon)?|first|flags?|flip|groups|index|inplace|inver(se|t)"
    r"|iters?|kernel|last|layers?|level|log|lr|max|min|mode|momentum|norm|option|order|p|pad|prob"
    r"|rate|ratio|reduce|residual|reverse|seed|shuffle|smooth|strict|stride|train|transpose|verbose"
    r"|version|warmup|window)($|_)"
)
_CONVERTERS = {"bool", "float", "int", "math.isfinite", "math.isinf", "math.isnan", "pow"}
_VALUE_HOLDERS = (
    ast.If | ast.IfExp | ast.Assign | ast.AugAssign | ast.Return | ast.Lambda | ast.Attribute
)
KindIn = Callable[[Scope, ast.expr], Kind]
"""The kind of an expression in another function."""


def tensor_parameters(scope: Scope, kind_in: KindIn) -> Iterator[str]:
    """The unannotated parameters that are tested or converted, and that look like tensors."""
    bare = {arg.arg for arg in parameters_of(scope.function) if not arg.annotation} - {"self"}
    if not bare:
        return
    tested: dict[str, list[ast.AST]] = defaultdict(list)
    for test, arms in _branches(scope):
        for name in bare.intersection(map(path_of, _tested_terms(test))):
            tested[name] += arms
    for name in bare.intersection(_converted_names(scope)):
        tested[name] = tested[name] or [n for n in scope.nodes if isinstance(n, ast.BinOp)]
    for name, arms in tested.items():
        given = list(_given(scope, name, kind_in))
        if Kind.TENSOR in given or (
            min(given, default=Kind.LIKELY) >= Kind.LIKELY
            and _is_undeclared(scope, name)
            and not (_OPTION.search(name) or SIZE_NAME.search(name))
            and _is_used_as_data(scope, name)
            and _computes(scope, arms, name)
        ):
            yield name
    for name in bare.intersection(_tested_per_sample(scope)):
        given = list(_given(scope, name, kind_in))
        if min(given, default=Kind.LIKELY) >= Kind.LIKELY and _is_undeclared(scope, name):
            yield name


def _tested_per_sample(scope: Scope) -> Iterator[str]:
    """The variables of which a loop over a batch tests one item in each iteration."""
    for loop in (node for node in scope.nodes if isinstance(node, ast.For)):
        tests = (node.test for node in walk(loop.body) if isinstance(node, ast.If | ast.IfExp))
        terms = [term for test in tests for term in _tested_terms(test)]
        match loop.target, loop.iter:
            case ast.Name(index), ast.Call(ast.Name("range"), [count]) if _is_batch_size(count):
                for term in terms:
                    if isinstance(term, ast.Subscript) and path_of(term.slice) == index:
                        yield path_of(term.value) or ""
            case ast.Tuple(items), ast.Call(ast.Name("zip"), sequences):
                names, kinds = list(map(path_of, items)), scope.once(kinds_by_use)
                if Kind.TENSOR not in (kinds.get(name or "") for name in names):
                    continue
                for name, sequence in zip(names, sequences, strict=False):
                    is_tested = name and name in map(path_of, terms) and not _OPTION.search(name)
                    if name and is_tested and _is_used_as_data(scope, name, is_item=True):
                        yield path_of(sequence) or ""


def _is_batch_size(expr: ast.expr) -> bool:
    return bool(re.fullmatch(r"\w+\.(shape\[0\]|size\(0\))|batch_size|bsz?|B", ast.unparse(expr)))


def _branches(scope: Scope) -> Iterator[tuple[ast.expr, list[ast.AST]]]:
    for node in scope.nodes:
        if isinstance(node, ast.If):
            leaves = isinstance(node.body[-1], ast.Return) and not node.orelse
            otherwise = scope.statements_after(node) if leaves else node.orelse
            yield node.test, [*node.body, *otherwise]
        elif isinstance(node, ast.IfExp):
            yield node.test, [node.body, node.orelse]


def _converted_names(scope: Scope) -> Iterator[str]:
    """There would be no point in `float(n)` or `math.isnan(n)` for most Python arguments."""
    for call in scope.calls:
        if callee_of(scope, call).full_name in _CONVERTERS:
            yield from (first.id for first in call.args[:1] if isinstance(first, ast.Name))


def _tested_terms(test: ast.expr) -> list[ast.expr]:
    """What is asked for its truth, or compared with a number."""
    match test:
        case ast.UnaryOp(ast.Not(), operand) | ast.Call(ast.Name("abs" | "sum"), [operand]):
            return _tested_terms(operand)
        case ast.BoolOp(_, parts):
            return [term for part in parts for term in _tested_terms(part)]
        case ast.Compare(left, _, rights) if _compares_values(test):
            return [term for part in (left, *rights) for term in _tested_terms(part)]
    return [test]


def _compares_values(node: ast.Compare) -> bool:
    is_by_value = not any(
        isinstance(op, ast.Is | ast.IsNot | ast.In | ast.NotIn) for op in node.ops
    )
    return is_by_value and any(map(is_literal_number, (node.left, *node.comparators)))


def _given(scope: Scope, name: str, kind_in: KindIn) -> Iterator[Kind]:
    """What the module's own calls pass. An item of another argument may well be a tensor."""
    for caller, call in callers_of(scope):
        if value := passed_to(scope.function, call).get(name):
            kind = kind_in(caller, value) if caller else Kind.STATIC
            is_item = isinstance(value, ast.Subscript) and isinstance(value.slice, ast.Name)
            yield Kind.LIKELY if is_item and kind is Kind.UNKNOWN else kind


def _is_undeclared(scope: Scope, name: str) -> bool:
    """Whether the signature leaves it open. Where others have types, this is no tensor."""
    function = scope.function
    required = set(function.args.args).difference(defaults_of(function))
    return (
        name in (arg.arg for arg in required)
        and not function.returns
        and not any(arg.annotation for arg in parameters_of(function))
        and not function.name.startswith("__")
        and not re.search(
            rf"\b{name}\b\W+(int|float|bool|str)\b", ast.get_docstring(function) or ""
        )
    )


def _is_used_as_data(scope: Scope, name: str, is_item: bool = False) -> bool:
    """Whether every use is a test, or arithmetic whose result a tensor could stand in for."""
    for node in scope.mentions[name]:
        if is_item and isinstance(node.ctx, ast.Store):
            continue
        value: ast.AST = node
        while isinstance(parent := scope.parents[value], ast.BinOp | ast.UnaryOp | ast.BoolOp):
            if any(isinstance(side, ast.List | ast.Tuple) for side in ast.iter_child_nodes(parent)):
                return False
            value = parent
        if isinstance(parent, ast.Call):
            callee = callee_of(scope, parent)
            is_builtin = callee.full_name in {*_CONVERTERS, "sum"}
            is_numeric = is_builtin or callee.name in known.KEEP_SHAPE
            if not (is_numeric or scope.runtime_function(parent)):
                return False
        elif isinstance(parent, ast.Compare):
            if not _compares_values(parent):
                return False
        elif not isinstance(parent, _VALUE_HOLDERS) or isinstance(node.ctx, ast.Store):
            return False
    return True


def _computes(scope: Scope, arms: list[ast.AST], name: str) -> bool:
    """Whether the arms do arithmetic on other variables, and run nothing but torch."""
    others, computes = scope.locals - {name, "self"}, False
    for node in walk(arms):
        if isinstance(node, ast.Raise | ast.For | ast.While):
            return False
        if isinstance(node, ast.Call) and not scope.runtime_function(node):
            callee = callee_of(scope, node)
            is_method = callee.receiver and callee.name in known.TENSOR_METHODS
            is_numeric = callee.full_name in {*_CONVERTERS, "abs", "max", "min"}
            is_numeric |= callee.full_name.startswith("math.")
            if not (is_method or is_numeric or known.is_tensor_function(callee.full_name)):
                return False
            computes |= callee.name in known.KEEP_SHAPE | known.REDUCTIONS
        elif isinstance(node, ast.BinOp | ast.AugAssign):
            computes |= not others.isdisjoint(names_read(node))
        elif isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
            computes |= not isinstance(getattr(node.slice, "value", 0), str)
    return computes


def guarded_lookups(node: ast.If | ast.IfExp) -> Iterator[ast.Subscript]:
    """`table[i]`, in `table[i] if i >= 0 else default` and in the same as an `if` statement."""
    match node:
        case ast.IfExp(test, a, b) | ast.If(test, [ast.Assign(_, a)], [ast.Assign(_, b)]):
            if isinstance(test, ast.Compare) and isinstance(test.ops[0], ORDERINGS):
                names = {path_of(term) for term in (test.left, *test.comparators)} - {None}
                lookups = (arm for arm in (a, b) if isinstance(arm, ast.Subscript))
                yield from (lookup for lookup in lookups if path_of(lookup.slice) in names)
