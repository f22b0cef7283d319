"""Tensor type inference: which expressions of a function are tensors, going by its source."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from transpile.analysis.annotations import Kind, annotated
from transpile.analysis.heuristics import argument_names
from transpile.analysis.heuristics.naming import SIZE_NAME
from transpile.analysis.heuristics.never_compiled import is_disabled
from transpile.analysis.python.lift_calls import unlifted
from transpile.analysis.python.module import ModuleFacts
from transpile.analysis.python.reaching_definitions import DefUseChains, results_of
from transpile.analysis.python.scope import Scope
from transpile.analysis.python.syntax import (
    Function,
    always_leaves,
    contains_return,
    is_literal_number,
    parameters_of,
    path_of,
)
from transpile.analysis.tensors import results, usage
from transpile.analysis.tensors.expression_kinds import ExpressionKinds, Variables
from transpile.analysis.tensors.results import Result

__all__ = ["Kind", "KindInference"]

_MOST_OPEN_HELPERS = 6


class KindInference(ExpressionKinds):
    """Follows the function from top to bottom. Where paths join, the greater kind wins."""

    def __init__(
        self,
        scope: Scope,
        outer: KindInference | None = None,
        tensors: frozenset[str] | None = None,
    ) -> None:
        """`tensors` names the parameters that one caller is known to pass tensors for."""
        super().__init__(scope, tensors)
        self._outer = outer
        self._ever: Variables = {}
        self._stores: list[tuple[str, bool]] = []
        """Each assignment so far, and whether it may have been of a number."""
        self._returns_vary = False

    def of(self, expr: ast.expr) -> Kind:
        return self._followed._so_far(expr)

    def _so_far(self, expr: ast.expr) -> Kind:
        if isinstance(expr, ast.Constant):
            return Kind.STATIC
        return self._expressions.get(expr) or (
            self._outer.of(expr) if self._outer else Kind.UNKNOWN
        )

    @cached_property
    def def_use(self) -> DefUseChains:
        return self._outer.def_use if self._outer else DefUseChains(self._scope)

    def of_variable(self, path: str) -> Kind:
        """The greatest kind that a variable has anywhere in the function."""
        return self._followed._ever.get(path) or self._inherited(path)

    @cached_property
    def handles_tensors(self) -> bool:
        function = self._scope.function
        annotations = filter(None, (arg.annotation for arg in parameters_of(function)))
        return (
            function.name == "forward"
            or any(annotated(annotation) >= Kind.LIKELY for annotation in annotations)
            or not {Kind.SCALAR, Kind.TENSOR}.isdisjoint(self._followed._expressions.values())
        )

    @cached_property
    def _by_use(self) -> Variables:
        return usage.kinds_by_use(self._scope)

    @cached_property
    def _followed(self) -> KindInference:
        if self._outer and self._scope.function in self._outer._followed._arms:
            return self._outer._followed
        variables: Variables = {}
        tensors = self._tensors
        if tensors is None:
            tensors = frozenset(argument_names.tensor_parameters(self._scope, _kind_in))
        for name, kind in usage.parameter_kinds(self._scope):
            is_given = name in tensors and kind is not Kind.STATIC
            self._bind(name, Kind.TENSOR if is_given else kind, variables)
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
        return Kind.UNKNOWN if kind is Kind.LIKELY and SIZE_NAME.search(path) else kind

    def _bind(self, path: str, kind: Kind, variables: Variables) -> None:
        variables[path] = kind = self._refined(path, kind)
        self._ever[path] = max(kind, self._ever.get(path, kind))

    def _saw_tensor(self, expr: ast.expr) -> None:
        if path := path_of(expr):
            self._ever[path] = Kind.TENSOR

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
                    declared = annotated(annotation)
                    is_given = declared is Kind.UNKNOWN or given is Kind.SCALAR
                    self._store(target, given if is_given else declared, variables)
                case ast.AugAssign(target, _, value):
                    self._store(target, self._combined(target, value, variables), variables, True)
                case ast.If():
                    self._branch(node, variables)
                case ast.For() | ast.AsyncFor() | ast.While():
                    self._loop(node, variables)
                case ast.ExceptHandler() | ast.match_case():
                    self._maybe(list(ast.iter_child_nodes(node)), variables)
                case ast.expr():
                    self._expression(node, variables)
                case ast.FunctionDef(name):
                    self._functions[name] = node
                case _ if not isinstance(node, Function | ast.ClassDef):
                    self._block(list(ast.iter_child_nodes(node)), variables)

    def _branch(self, node: ast.If, variables: Variables) -> None:
        varies, start = self._test(node, variables), len(self._stores)
        taken = usage.narrowed(variables, node.test)
        self._block(node.body, taken)
        variables.update(usage.no_tensors_if_false(node.test))
        self._block(node.orelse, variables)
        if not always_leaves(node.body):
            self._join(taken, variables)
        self._returns_vary |= varies and contains_return(node)
        if varies and not always_leaves(node.body) and not always_leaves(node.orelse):
            for path, is_number in self._stores[start:]:
                if path in variables:
                    chosen = results.merged([Result(variables[path], (), is_number)], True)
                    self._bind(path, chosen.kind, variables)

    def _loop(self, loop: ast.For | ast.AsyncFor | ast.While, variables: Variables) -> None:
        before = None
        while before != variables:  # joining only raises kinds, so this ends
            before, inside = dict(variables), dict(variables)
            if isinstance(loop, ast.While):
                self._expression(loop.test, inside)
            else:
                self._iterate(loop.target, loop.iter, inside)
            self._block(loop.body, inside)
            self._join(inside, variables)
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
        self._unpack(target, self._result(value), variables)
        # The name may hold a tensor later, as after `parts = torch.stack(parts)`.
        if isinstance(target, ast.Name) and isinstance(value, ast.List) and not value.elts:
            variables[target.id] = Kind.UNKNOWN

    def _unpack(self, target: ast.expr, value: Result, variables: Variables) -> None:
        if not isinstance(target, ast.Tuple | ast.List):
            return self._store(target, value.kind, variables, value.is_number)
        for index, element in enumerate(target.elts):
            fits = len(value.items) == len(target.elts)
            self._unpack(element, value.items[index] if fits else Result(value.kind), variables)

    def _store(
        self, target: ast.expr, kind: Kind, variables: Variables, is_number: bool = False
    ) -> None:
        if isinstance(target, ast.Attribute):
            target = ast.Attribute(unlifted(self._scope, target.value), target.attr)
        if path := path_of(target):
            self._bind(path, kind, variables)
            self._stores.append((path, is_number))
        else:
            self._expression(target, variables)

    def _returned(self, expr: ast.expr) -> Result:
        """A tuple of sizes that a helper hands back is no tensor, whatever the helper was given."""
        if isinstance(expr, ast.Tuple):
            return replace(self._result(expr), items=tuple(map(self._returned, expr.elts)))
        origins = self.def_use.origins(expr) if self._so_far(expr) is Kind.UNKNOWN else []
        if origins and all(map(self._is_tuple_of_sizes, origins)):
            return Result(Kind.STATIC)
        return self._result(expr)

    def _is_tuple_of_sizes(self, expr: ast.expr) -> bool:
        items = expr.elts if isinstance(expr, ast.Tuple) else []
        return any(map(is_literal_number, items)) and max(map(self._so_far, items)) < Kind.LIKELY

    def _result_of_helper(self, helper: Scope, tensors: frozenset[str]) -> Result | None:
        declared = ast.unparse(helper.function.returns or ast.Constant(None)).lower()
        if declared == "list[int]" or (declared in ("bool", "int") and is_disabled(helper)):
            return Result(Kind.STATIC)
        if (kinds := _kinds_given(helper, tensors)) is None:
            return None
        options = list(map(kinds._returned, results_of(helper.function)))
        # A method that gives nothing is a stub, which a subclass fills in.
        return results.merged(options, kinds._returns_vary) if options else None


def _helpers(module: ModuleFacts) -> dict[tuple[Function, frozenset[str]], KindInference | None]:
    """Each function when these parameters are tensors. None while it is being followed."""
    return {}


def _kinds_given(scope: Scope, tensors: frozenset[str]) -> KindInference | None:
    """Another function of the module. None for recursion, and for a long chain of calls."""
    cache, key = scope.module.once(_helpers), (scope.function, tensors)
    if key not in cache and list(cache.values()).count(None) < _MOST_OPEN_HELPERS:
        cache[key] = None
        cache[key] = KindInference(scope, None, tensors)._followed
    return cache.get(key)


def _kind_in(scope: Scope, expr: ast.expr) -> Kind:
    kinds = _kinds_given(scope, frozenset())
    return kinds.of(expr) if kinds else Kind.UNKNOWN
