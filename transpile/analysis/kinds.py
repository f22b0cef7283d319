"""Which expressions of a function are tensors, as far as its source shows."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable, Sequence
from functools import cached_property

from transpile.analysis import evidence
from transpile.analysis import vocabulary as known
from transpile.analysis.evidence import Kind
from transpile.analysis.scope import Scope
from transpile.analysis.syntax import (
    Comprehension,
    Function,
    arguments_of,
    called_name,
    parameters_of,
    path_of,
)

__all__ = ["Kind", "Kinds"]

_STATIC_BUILTINS = {"callable", "hasattr", "id", "isinstance", "issubclass", "len", "range", "type"}
_CONVERTERS = {"all", "any", "bool", "complex", "float", "format", "int", "repr", "str"}
_PASS_THROUGH = {"abs", "enumerate", "max", "min", "pow", "reversed", "round", "sum", "zip"}
_SIZE_NAME = re.compile(
    r"(^|_)(num|n|len|dims?|ndim|rank|shape|sizes?|height|width|heads|channels|idx)($|_)|^[ijkn]$"
)
_ORDERINGS = ast.Lt | ast.LtE | ast.Gt | ast.GtE
Variables = dict[str, Kind]


class Kinds:
    """Follows the function from top to bottom. Where paths join, the greater kind wins."""

    def __init__(self, scope: Scope, outer: Kinds | None = None) -> None:
        self._scope, self._outer = scope, outer
        self._expressions: dict[ast.expr, Kind] = {}
        self._ever: Variables = {}

    def of(self, expr: ast.expr) -> Kind:
        default = Kind.STATIC if isinstance(expr, ast.Constant) else Kind.UNKNOWN
        return self._followed._expressions.get(expr, default)

    def of_variable(self, path: str) -> Kind:
        """The greatest kind that a variable has anywhere in the function."""
        return self._followed._ever.get(path) or self._inherited(path)

    @cached_property
    def handles_tensors(self) -> bool:
        function = self._scope.function
        annotations = filter(None, (arg.annotation for arg in parameters_of(function)))
        return (
            function.name == "forward"
            or any(evidence.annotated(annotation) >= Kind.LIKELY for annotation in annotations)
            or Kind.TENSOR in self._followed._expressions.values()
        )

    @cached_property
    def _by_use(self) -> Variables:
        return evidence.kinds_by_use(self._scope)

    @cached_property
    def _followed(self) -> Kinds:
        variables: Variables = {}
        for name, kind in evidence.parameter_kinds(self._scope):
            self._bind(name, kind, variables)
        self._block(self._scope.function.body, variables)
        return self

    def _inherited(self, path: str) -> Kind:
        if path in self._scope.class_facts.tensors:
            return Kind.TENSOR
        if self._outer and path.partition(".")[0] not in self._scope.locals:
            return self._refined(path, self._outer.of_variable(path))
        return self._refined(path, Kind.UNKNOWN)

    def _refined(self, path: str, kind: Kind) -> Kind:
        if kind not in (Kind.STATIC, Kind.TENSOR) and path in self._by_use:
            return self._by_use[path]
        return Kind.UNKNOWN if kind is Kind.LIKELY and _SIZE_NAME.search(path) else kind

    def _bind(self, path: str, kind: Kind, variables: Variables) -> None:
        variables[path] = kind = self._refined(path, kind)
        self._ever[path] = max(kind, self._ever.get(path, kind))

    # Statements

    def _block(self, block: Sequence[ast.AST], variables: Variables) -> None:
        for node in block:
            match node:
                case ast.Assign(targets, value):
                    self._expression(value, variables)
                    for target in targets:
                        self._assign(target, value, variables)
                case ast.AnnAssign(target, annotation, value):
                    given = self._expression(value, variables) if value else Kind.UNKNOWN
                    declared = evidence.annotated(annotation)
                    self._store(target, given if declared is Kind.UNKNOWN else declared, variables)
                case ast.AugAssign(target, _, value):
                    self._store(target, self._greatest([target, value], variables), variables)
                case ast.If(test, body, orelse):
                    self._expression(test, variables)
                    taken = variables | evidence.kinds_if_true(test)
                    self._block(body, taken)
                    self._block(orelse, variables)
                    self._join(taken, variables)
                case ast.For() | ast.AsyncFor() | ast.While():
                    self._loop(node, variables)
                case ast.ExceptHandler() | ast.match_case():
                    self._maybe(list(ast.iter_child_nodes(node)), variables)
                case ast.expr():
                    self._expression(node, variables)
                case _ if not isinstance(node, Function | ast.ClassDef):
                    self._block(list(ast.iter_child_nodes(node)), variables)

    def _loop(self, loop: ast.For | ast.AsyncFor | ast.While, variables: Variables) -> None:
        before = None
        while before != variables:  # joining only raises kinds, so this ends
            before, turn = dict(variables), dict(variables)
            if isinstance(loop, ast.While):
                self._expression(loop.test, turn)
            else:
                self._iterate(loop.target, loop.iter, turn)
            self._block(loop.body, turn)
            self._join(turn, variables)
        self._maybe(loop.orelse, variables)

    def _maybe(self, block: Sequence[ast.AST], variables: Variables) -> None:
        taken = dict(variables)
        self._block(block, taken)
        self._join(taken, variables)

    def _join(self, other: Variables, variables: Variables) -> None:
        for path, kind in other.items():
            variables[path] = max(kind, variables.get(path, kind))

    def _iterate(self, target: ast.expr, iterable: ast.expr, variables: Variables) -> None:
        self._expression(iterable, variables)
        self._assign(target, self._item_of(iterable), variables)

    def _item_of(self, iterable: ast.expr) -> ast.expr:
        """An expression of the same kind, and the same tuple shape, as the items."""
        if isinstance(iterable, ast.Call) and iterable.args:
            maker, items = self._scope.resolve(iterable.func), map(self._item_of, iterable.args)
            if maker == "enumerate":
                return ast.Tuple([ast.Constant(0), next(items)])
            if maker == "zip":
                return ast.Tuple(list(items))
        return iterable

    def _assign(self, target: ast.expr, value: ast.expr, variables: Variables) -> None:
        if not isinstance(target, ast.Tuple | ast.List):
            return self._store(target, self._expressions.get(value, Kind.STATIC), variables)
        items = value.elts if isinstance(value, ast.Tuple | ast.List) else []
        for index, element in enumerate(target.elts):
            self._assign(
                element, items[index] if len(items) == len(target.elts) else value, variables
            )

    def _store(self, target: ast.expr, kind: Kind, variables: Variables) -> None:
        if path := path_of(target):
            self._bind(path, kind, variables)
        else:
            self._expression(target, variables)

    # Expressions

    def _greatest(self, parts: Iterable[ast.expr], variables: Variables) -> Kind:
        return max([self._expression(part, variables) for part in parts], default=Kind.STATIC)

    def _expression(self, expr: ast.expr, variables: Variables) -> Kind:
        kind = self._expressions[expr] = self._evaluate(expr, variables)
        return kind

    def _evaluate(self, expr: ast.expr, variables: Variables) -> Kind:
        match expr:
            case ast.Name(name):
                return variables.get(name) or self._inherited(name)
            case ast.Attribute(owner, name):
                of_owner, path = self._expression(owner, variables), path_of(expr) or ""
                if name in known.METADATA_ATTRIBUTES:
                    return Kind.STATIC
                kind = variables.get(path) or self._inherited(path)
                return of_owner if kind is Kind.UNKNOWN and name in known.VIEW_ATTRIBUTES else kind
            case ast.Call():
                self._expression(expr.func, variables)
                return self._result_of(expr, self._greatest(arguments_of(expr), variables))
            case ast.Compare(left, _, rights):
                return _compared(expr, [self._expression(e, variables) for e in (left, *rights)])
            case ast.BinOp(left, _, right):
                kind = self._greatest([left, right], variables)
                return Kind.STATIC if isinstance(left, ast.JoinedStr) or _is_text(left) else kind
            case ast.BoolOp(_, parts):
                proven = evidence.kinds_if_true(expr)
                return self._greatest(parts, variables | proven if proven else variables)
            case ast.IfExp(test, first, second):
                self._expression(test, variables)
                return self._greatest([first, second], variables)
            case ast.UnaryOp(_, operand):
                return self._expression(operand, variables)
            case ast.Subscript(value, index):
                self._expression(index, variables)
                kind = self._expression(value, variables)
                return Kind.STATIC if (path_of(value) or "").endswith("shape") else kind
            case ast.NamedExpr(target, value):
                self._store(target, self._expression(value, variables), variables)
                return self._expressions[value]
            case ast.Lambda(_, body):
                own = {arg.arg: self._refined(arg.arg, Kind.UNKNOWN) for arg in parameters_of(expr)}
                self._expression(body, variables | own)
                return Kind.UNKNOWN
            case _ if isinstance(expr, Comprehension):
                return self._comprehension(expr, dict(variables))
        self._block(list(ast.iter_child_nodes(expr)), variables)
        return Kind.STATIC if isinstance(expr, ast.Constant | ast.JoinedStr) else Kind.UNKNOWN

    def _comprehension(self, expr: Comprehension, variables: Variables) -> Kind:
        for loop in expr.generators:
            self._iterate(loop.target, loop.iter, variables)
            self._block(loop.ifs, variables)
        items = [expr.key, expr.value] if isinstance(expr, ast.DictComp) else [expr.elt]
        kind = self._greatest(items, variables)
        if isinstance(expr, ast.GeneratorExp):
            return kind
        return Kind.LIKELY if kind is Kind.TENSOR else Kind.UNKNOWN

    def _result_of(self, call: ast.Call, arguments: Kind) -> Kind:
        full_name, name = self._scope.resolve(call.func), called_name(call)
        if full_name.startswith("transpile.runtime."):
            return Kind.TENSOR if name in {"where", "both", "either", "negate"} else Kind.STATIC
        if known.is_tensor_function(full_name):
            return Kind.TENSOR
        if full_name.startswith("torch."):
            return Kind.SCALAR if name in known.SCALAR_READS else Kind.STATIC
        if full_name in _STATIC_BUILTINS or full_name.startswith(evidence.ARRAY_PACKAGES):
            return Kind.STATIC
        if full_name in _CONVERTERS or full_name.startswith("math."):
            return Kind.SCALAR if arguments >= Kind.SCALAR else Kind.STATIC
        if full_name in _PASS_THROUGH:
            return arguments
        if isinstance(call.func, ast.Attribute) and not full_name:
            receiver = self._expressions[call.func.value]
            if name in known.METADATA_METHODS or name == "numpy" or receiver is Kind.STATIC:
                return Kind.STATIC
            if name in known.SCALAR_READS or receiver is Kind.SCALAR:
                return Kind.SCALAR
            if name in known.TENSOR_METHODS and path_of(call.func.value) != "self":
                return Kind.TENSOR
            if receiver is Kind.TENSOR:
                return Kind.STATIC if name.startswith(("is_", "has_")) else Kind.TENSOR
        is_from_tensors = arguments in (Kind.LIKELY, Kind.TENSOR) and not _SIZE_NAME.search(name)
        return Kind.LIKELY if is_from_tensors else Kind.UNKNOWN


def _is_text(expr: ast.expr) -> bool:
    return isinstance(expr, ast.Constant) and isinstance(expr.value, str | bytes | None)


def _compared(node: ast.Compare, kinds: list[Kind]) -> Kind:
    op, operands = node.ops[0], [node.left, *node.comparators]
    if isinstance(op, ast.Is | ast.IsNot) or any(map(_is_text, operands)):
        return Kind.STATIC
    if isinstance(op, ast.In | ast.NotIn):
        return Kind.SCALAR if kinds[1] is Kind.TENSOR else Kind.STATIC
    if max(kinds) is Kind.LIKELY:
        return Kind.TENSOR if isinstance(op, _ORDERINGS) else Kind.UNKNOWN
    return max(kinds)
