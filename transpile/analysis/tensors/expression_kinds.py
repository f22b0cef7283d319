"""The kind of an expression, given the kinds of the variables at that point."""

from __future__ import annotations

import ast
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import cached_property

from transpile.analysis import marks
from transpile.analysis import vocabulary as known
from transpile.analysis.annotations import Kind
from transpile.analysis.heuristics import argument_names
from transpile.analysis.heuristics.naming import ENUM_MEMBER, TOKENS_NAME
from transpile.analysis.python.lift_calls import callee_of, unlifted
from transpile.analysis.python.local_calls import helper_run_by, passed_to
from transpile.analysis.python.reaching_definitions import DefUseChains, results_of
from transpile.analysis.python.scope import Scope
from transpile.analysis.python.syntax import (
    Comprehension,
    Function,
    arguments_of,
    counted_by,
    indices_of,
    is_literal_number,
    is_text,
    parameters_of,
    path_of,
    walk,
)
from transpile.analysis.tensors import calls, results, usage
from transpile.analysis.tensors.provenance import Provenance
from transpile.analysis.tensors.results import Result

Variables = dict[str, Kind]
_COUNTS = ast.Call | ast.Subscript


class ExpressionKinds(ABC):
    """The half of `KindInference` that evaluates."""

    def __init__(self, scope: Scope, tensors: frozenset[str] | None) -> None:
        self._scope, self._tensors = scope, tensors
        self._expressions: dict[ast.expr, Kind] = {}
        self._results: dict[ast.expr, Result] = {}
        self._functions: dict[str, Function] = {}
        self._arms: set[ast.AST] = set()
        self._may_select_rows = False

    @property
    @abstractmethod
    def def_use(self) -> DefUseChains: ...

    @abstractmethod
    def _so_far(self, expr: ast.expr) -> Kind: ...

    @abstractmethod
    def _inherited(self, path: str) -> Kind: ...

    @abstractmethod
    def _refined(self, path: str, kind: Kind) -> Kind: ...

    @abstractmethod
    def _block(self, block: Sequence[ast.AST], variables: Variables) -> None: ...

    @abstractmethod
    def _store(self, target: ast.expr, kind: Kind, variables: Variables) -> None: ...

    @abstractmethod
    def _saw_tensor(self, expr: ast.expr) -> None: ...

    @abstractmethod
    def _iterate(self, target: ast.expr, iterable: ast.expr, variables: Variables) -> None: ...

    @abstractmethod
    def _result_of_helper(self, helper: Scope, tensors: frozenset[str]) -> Result | None: ...

    @cached_property
    def _provenance(self) -> Provenance:
        return Provenance(self._scope, lambda: self.def_use, self._so_far)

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
            self._saw_tensor(expr)
        may_count = kind is Kind.STATIC and self._may_select_rows and isinstance(expr, _COUNTS)
        if may_count and (rows := counted_by(expr)) and self._provenance.selections_in(rows):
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
        self._block(list(ast.iter_child_nodes(expr)), variables)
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
        options, arms = self._scope.unchanged_by(call), self._scope.arms_of(call)
        for argument in arguments_of(call):
            arm = self._functions.get(argument.id) if isinstance(argument, ast.Name) else argument
            if (
                name != "lift"
                and argument in arms
                and isinstance(arm, ast.FunctionDef | ast.Lambda)
            ):
                self._arms.add(arm)
                self._block(arm.body if isinstance(arm.body, list) else [arm.body], dict(variables))
                options += results_of(arm) if argument is not call.args[0] else []
            else:
                self._expression(argument, variables)
        if name == "lift" and call.args:
            return self._so_far(call.args[0])
        # For one caller, a test may be static that was rewritten for the sake of another.
        tests = call.args[:1] + (options if name in ("both", "either") else [])
        varies = self._tensors is None or max(map(self._so_far, tests), default=0) >= Kind.SCALAR
        if name in ("where", "repeat"):
            return self._one_of(call, options, varies or name == "repeat")
        return Kind.TENSOR if varies and name in ("both", "either", "negate") else Kind.STATIC

    def _returned_by_helper(self, use: ast.Call | ast.Attribute, guess: Kind) -> Kind:
        helper = helper_run_by(self._scope, use)
        passed = passed_to(helper.function, use) if helper and isinstance(use, ast.Call) else {}
        tensors = frozenset(n for n, value in passed.items() if self._so_far(value) is Kind.TENSOR)
        if result := helper and self._result_of_helper(helper, tensors):
            self._results[use] = results.or_else(result, guess)
            return self._results[use].kind
        return guess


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
