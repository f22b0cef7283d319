"""Tensor type inference: which expressions of a function are tensors, going by its source."""

from __future__ import annotations

import ast
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property

from transpile.analysis import marks
from transpile.analysis import vocabulary as known
from transpile.analysis.annotations import Kind, annotated
from transpile.analysis.heuristics import argument_names
from transpile.analysis.heuristics.naming import ENUM_MEMBER, SIZE_NAME, TOKENS_NAME
from transpile.analysis.heuristics.never_compiled import is_disabled
from transpile.analysis.python import uneven_values
from transpile.analysis.python.lift_calls import WRAPPERS, callee_of, unlifted
from transpile.analysis.python.local_calls import helper_run_by, passed_to
from transpile.analysis.python.module import ModuleFacts
from transpile.analysis.python.reaching_definitions import DefUseChains, results_of
from transpile.analysis.python.scope import Scope
from transpile.analysis.python.syntax import (
    Comprehension,
    Definition,
    Function,
    Loop,
    always_leaves,
    arguments_of,
    body_of,
    contains_return,
    counted_by,
    indices_of,
    is_literal_number,
    is_text,
    operands_of,
    parameters_of,
    path_of,
    walk,
)
from transpile.analysis.tensors import calls, results, usage
from transpile.analysis.tensors.provenance import Provenance
from transpile.analysis.tensors.results import Result

Variables = dict[str, Kind]
_COUNTS = ast.Call | ast.Subscript
_MOST_OPEN_HELPERS = 6


class KindInference:
    """Follows the function from top to bottom. Where paths join, the greater kind wins."""

    def __init__(
        self,
        scope: Scope,
        outer: KindInference | None = None,
        tensors: frozenset[str] | None = None,
    ) -> None:
        """`tensors` names the parameters that one caller is known to pass tensors for."""
        self._scope, self._outer, self._tensors = scope, outer, tensors
        self._provenance = Provenance(scope, lambda: self.def_use, self._so_far)
        self._expressions: dict[ast.expr, Kind] = {}
        self._results: dict[ast.expr, Result] = {}
        self._functions: dict[str, Function] = {}
        self._arms: set[ast.AST] = set()
        self._ever: Variables = {}
        self._stores: list[tuple[str, bool]] = []
        """Each assignment so far, and whether it may have been of a number."""
        self._returns_vary = self._may_select_rows = False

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
        return self._scope.once(usage.kinds_by_use)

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

    # Statements

    def _block(self, block: Iterable[ast.AST], variables: Variables) -> None:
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
                    self._maybe(ast.iter_child_nodes(node), variables)
                case ast.expr():
                    self._expression(node, variables)
                case ast.FunctionDef(name):
                    self._functions[name] = node
                case _ if not isinstance(node, Definition):
                    self._block(ast.iter_child_nodes(node), variables)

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

    def _loop(self, loop: Loop, variables: Variables) -> None:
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

    def _maybe(self, block: Iterable[ast.AST], variables: Variables) -> None:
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

    # Expressions

    def _result(self, expr: ast.expr) -> Result:
        items = expr.elts if isinstance(expr, ast.Tuple | ast.List) else []
        return self._results.get(expr) or Result(
            self._so_far(expr), tuple(map(self._result, items)), is_literal_number(expr)
        )

    def _test(self, node: ast.If | ast.IfExp, variables: Variables) -> bool:
        """Whether the test depends on a tensor.

        An argument that indexes a tensor is often one itself, whatever its annotation says.
        """
        kind = self._expression(node.test, variables)
        for operand in operands_of(node.test):
            if path_of(operand) in uneven_values.grown_lists(self._scope):
                self._expressions[operand] = Kind.SCALAR
                kind = self._expressions[node.test] = max(kind, Kind.SCALAR)
        for lookup in argument_names.guarded_lookups(node) if kind < Kind.SCALAR else ():
            is_table = self._expression(lookup.value, variables) is Kind.TENSOR
            if is_table and self._provenance.is_from_argument(lookup.slice):
                kind = self._expressions[node.test] = Kind.TENSOR
        return kind >= Kind.SCALAR

    def _greatest(self, parts: Iterable[ast.expr], variables: Variables) -> Kind:
        return max([self._expression(part, variables) for part in parts], default=Kind.STATIC)

    def _combined(self, left: ast.expr, right: ast.expr, variables: Variables) -> Kind:
        kinds = {self._expression(left, variables), self._expression(right, variables)}
        return Kind.LIKELY if kinds == {Kind.LIKELY, Kind.SCALAR} else max(kinds)

    def _expression(self, expr: ast.expr, variables: Variables) -> Kind:
        if type(expr) is ast.Name:  # Half of all expressions.
            kind = variables.get(expr.id) or self._inherited(expr.id)
        else:
            kind = self._evaluate(expr, variables)
        if marks.has(expr, marks.Mark.TENSOR):
            kind = Kind.TENSOR
            self._results.pop(expr, None)
            if path := path_of(expr):
                self._ever[path] = kind
        may_count = kind is Kind.STATIC and self._may_select_rows and isinstance(expr, _COUNTS)
        if may_count and (rows := counted_by(expr)) and self._provenance.selections_in(rows):
            kind = Kind.SCALAR
        if kind is Kind.STATIC and uneven_values.is_uneven_test(self._scope, expr):
            kind = Kind.SCALAR
        self._expressions[expr] = kind
        return kind

    def _evaluate(self, expr: ast.expr, variables: Variables) -> Kind:
        match expr:
            case ast.Constant():
                return Kind.STATIC
            case ast.Attribute(owner, name):
                of_owner, path = self._expression(owner, variables), path_of(expr) or ""
                if name in known.METADATA_ATTRIBUTES:
                    return Kind.STATIC
                kind = variables.get(path) or self._inherited(path)
                if kind is Kind.UNKNOWN and name in self._scope.class_facts.properties:
                    return self._returned_by_helper(expr, kind)
                return of_owner if kind is Kind.UNKNOWN and name in known.VIEW_ATTRIBUTES else kind
            case ast.Call():
                self._results.pop(expr, None)
                self._expression(expr.func, variables)
                return self._call(expr, variables)
            case ast.Compare(left, _, rights):
                kinds = [self._expression(term, variables) for term in (left, *rights)]
                return _compared(self._scope, expr, kinds)
            case ast.BinOp(left, _, right):
                kind = self._combined(left, right, variables)
                return Kind.STATIC if isinstance(left, ast.JoinedStr) or is_text(left) else kind
            case ast.BoolOp(_, parts):
                is_narrowed = bool(usage.kinds_if_true(expr))
                known_here = usage.narrowed(variables, expr) if is_narrowed else variables
                if ruled_out := usage.no_tensors_if_false(expr):
                    known_here = known_here | ruled_out
                return self._greatest(parts, known_here)
            case ast.IfExp(_, first, second):
                varies = self._test(expr, variables)
                self._greatest([first, second], variables)
                return self._one_of(expr, [first, second], varies)
            case ast.UnaryOp(_, operand):
                return self._expression(operand, variables)
            case ast.Subscript(value, index):
                self._expression(index, variables)
                indices = indices_of(expr)
                self._may_select_rows |= any(
                    not isinstance(e, ast.Slice) and self._so_far(e) is not Kind.STATIC
                    for e in indices
                )
                kind = self._expression(value, variables)
                if entry := usage.entry_of(expr):
                    kind = self._refined(entry, kind)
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
        self._block(ast.iter_child_nodes(expr), variables)
        return Kind.STATIC if isinstance(expr, ast.JoinedStr) else Kind.UNKNOWN

    def _comprehension(self, expr: Comprehension, variables: Variables) -> Kind:
        for loop in expr.generators:
            self._iterate(loop.target, loop.iter, variables)
            self._block(loop.ifs, variables)
        items = [expr.key, expr.value] if isinstance(expr, ast.DictComp) else [expr.elt]
        kind = self._greatest(items, variables)
        if isinstance(expr, ast.GeneratorExp):
            return kind
        return Kind.LIKELY if kind is Kind.TENSOR else Kind.UNKNOWN

    def _one_of(self, expr: ast.expr, options: list[ast.expr], varies: bool) -> Kind:
        self._results[expr] = results.merged(list(map(self._result, options)), varies)
        return self._results[expr].kind

    # Calls

    def _call(self, call: ast.Call, variables: Variables) -> Kind:
        if name := self._scope.runtime_function(call):
            return self._runtime_call(name, call, variables)
        arguments = self._greatest(arguments_of(call), variables)
        callee = callee_of(self._scope, call)
        if callee.full_name in ("all", "any") and call.args:
            arguments = max(
                map(self._so_far, [*call.args, *self._provenance.items_in(call.args[0])])
            )
        self._may_select_rows |= callee.name in known.ROW_SELECTORS
        receiver = self._so_far(callee.receiver) if callee.receiver else Kind.UNKNOWN
        if kind := calls.known_result(callee, receiver, arguments):
            return kind
        if path_of(call.func) in self._scope.class_facts.layers:
            return Kind.TENSOR
        return self._returned_by_helper(call, calls.guessed_result(callee, arguments))

    def _runtime_call(self, name: str, call: ast.Call, variables: Variables) -> Kind:
        """Arms are followed where they run. Their parameters are named after what is passed."""
        options = self._scope.unchanged_by(call)
        arms = self._scope.arms_of(call) if name not in WRAPPERS else []
        for argument in arguments_of(call):
            arm = self._functions.get(argument.id) if isinstance(argument, ast.Name) else argument
            if argument in arms and isinstance(arm, ast.FunctionDef | ast.Lambda):
                self._arms.add(arm)
                self._block(body_of(arm), dict(variables))
                options += results_of(arm) if argument is not call.args[0] else []
            else:
                self._expression(argument, variables)
        if name in WRAPPERS and call.args:
            return self._so_far(call.args[0])
        # For one caller, a test may be static that was rewritten for the sake of another.
        tests = call.args[:1] + (options if name in ("both", "either") else [])
        varies = self._tensors is None or max(map(self._so_far, tests), default=0) >= Kind.SCALAR
        if name in ("where", "repeat"):
            return self._one_of(call, options, varies or name == "repeat")
        return Kind.TENSOR if varies and name in ("both", "either", "negate") else Kind.STATIC

    # Helpers

    def _returned_by_helper(self, use: ast.Call | ast.Attribute, guess: Kind) -> Kind:
        helper = helper_run_by(self._scope, use)
        passed = passed_to(helper.function, use) if helper and isinstance(use, ast.Call) else {}
        tensors = frozenset(n for n, value in passed.items() if self._so_far(value) is Kind.TENSOR)
        if result := helper and self._result_of_helper(helper, tensors):
            self._results[use] = results.or_else(result, guess)
            return self._results[use].kind
        return guess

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


def _compared(scope: Scope, node: ast.Compare, kinds: list[Kind]) -> Kind:
    op, operands = node.ops[0], [node.left, *node.comparators]
    if isinstance(op, ast.Is | ast.IsNot) or any(map(is_text, operands)):
        return Kind.STATIC
    if isinstance(op, ast.Eq | ast.NotEq) and ENUM_MEMBER.search(path_of(operands[1]) or ""):
        return Kind.STATIC
    if isinstance(op, ast.In | ast.NotIn):
        if ENUM_MEMBER.search(path_of(node.left) or ""):
            return Kind.STATIC
        name = path_of(unlifted(scope, operands[1])) or ""
        is_tensor = kinds[1] is Kind.TENSOR or (
            kinds[1] is Kind.LIKELY and TOKENS_NAME.search(name)
        )
        is_read = is_tensor and not scope.evidence.guess(_is_mapping, scope, name, node.left)
        return Kind.SCALAR if is_read else Kind.STATIC
    if max(kinds) is Kind.LIKELY:
        return Kind.TENSOR if isinstance(op, usage.ORDERINGS) else Kind.UNKNOWN
    return max(kinds)


def _is_mapping(scope: Scope, table: str, key: ast.expr) -> bool:
    """Beside `table[key]`, `key in table` is taken to ask a mapping."""
    return (table, path_of(key)) in scope.once(_lookups)


def _lookups(scope: Scope) -> set[tuple[str, str]]:
    nodes = walk(scope.function.body)
    pairs = ((path_of(n.value), path_of(n.slice)) for n in nodes if isinstance(n, ast.Subscript))
    return {(table, key) for table, key in pairs if table and key}
