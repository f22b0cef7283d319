"""Turns what a run showed about a line into marks on the nodes that it must have meant.

The runtime checks each repair, so a wrong mark costs no more than a needless edit.
"""

from __future__ import annotations

import ast
import copy
import re
from collections.abc import Callable, Collection, Iterator

from transpile.analysis import marks
from transpile.analysis import vocabulary as known
from transpile.analysis.annotations import Kind
from transpile.analysis.constructs import scalar_reads
from transpile.analysis.constructs.messages import has_logger_method, writes_message
from transpile.analysis.facts import FunctionFacts, facts_within
from transpile.analysis.heuristics.naming import INDEX_NAME
from transpile.analysis.marks import Mark
from transpile.analysis.python.eager_only import truth_when_compiled
from transpile.analysis.python.lift_calls import callee_of, items_of, unlifted
from transpile.analysis.python.module import ModuleFacts
from transpile.analysis.python.source_lines import own_expressions, statements_at
from transpile.analysis.python.syntax import (
    Function,
    called_name,
    indices_of,
    is_plain_read,
    is_text,
    operands_of,
    path_of,
    same_code,
    walk,
)
from transpile.analysis.vocabulary import makes_buffer
from transpile.observations import BreakKind, Observation

_PYTHON_TESTS = {"callable", "hasattr", "isinstance", "issubclass"}
_ASK_FOR_TRUTH = {"all", "any", "bool"}
_CONFIGURES = re.compile(r"add|basicConfig|disable|filter|remove|reset|set|simplefilter")
_DECIDE = {"guard", "holds", "repeat", "where"}
_LITERALS = ast.Constant | ast.JoinedStr | ast.List | ast.Tuple | ast.Dict | ast.Set | ast.Lambda


def marked(
    function: Function,
    owner: ast.ClassDef | None,
    module: ModuleFacts,
    observed: Collection[Observation],
    plain: bool,
) -> Function:
    """A marked copy of an outermost function, or the function itself if nothing was seen in it."""
    observed = [seen for seen in observed if statements_at(function, seen.line)]
    if not observed:
        return function
    function = copy.deepcopy(function)
    observed.sort(key=lambda seen: (seen.line, seen.kind))
    # The second pass guesses, and only where what is certain does not explain the break.
    for step in (_Line.mark_what_is_certain, _Line.mark_the_cause):
        every = list(facts_within(FunctionFacts(function, module, owner)))
        for seen in observed:
            for statement in statements_at(function, seen.line):
                for facts in (facts for facts in every if statement in facts.scope.nodes):
                    step(_Line(facts, statement, seen, plain))
    return function


class _Line:
    """One observation of one statement."""

    def __init__(
        self, facts: FunctionFacts, statement: ast.stmt, seen: Observation, plain: bool
    ) -> None:
        self._facts, self._scope, self._kind_of = facts, facts.scope, facts.kinds.of
        self._statement, self._seen, self._plain = statement, seen, plain
        self._nodes = own_expressions(statement)
        self._calls = [node for node in self._nodes if isinstance(node, ast.Call)]

    def mark_what_is_certain(self) -> None:
        marks.add(self._scope.function, Mark.TRACED)
        marks.add(self._statement, Mark.BROKE)
        if self._seen.is_unrepaired:
            marks.add(self._statement, Mark.UNREPAIRED)
        if self._seen.is_decided_ahead:
            marks.add(self._statement, Mark.DECIDED_AHEAD)
        for node in self._nodes:
            is_read = isinstance(getattr(node, "ctx", None), ast.Load)
            if is_read and path_of(node) in self._seen.tensors:
                self._mark_tensor(node)

    def mark_the_cause(self) -> None:
        match self._seen.kind:
            case BreakKind.BRANCH | BreakKind.SCALAR:
                # Dynamo files `bool(t)` and `any(...)` under either kind.
                steps = [self._mark_tests, self._mark_reads]
                first, second = steps if self._seen.kind is BreakKind.BRANCH else steps[::-1]
                is_found = first() or self._mark_positions() or second()
                if not is_found and self._seen.kind is BreakKind.BRANCH:
                    self._mark_only_test()
            case BreakKind.SIZE:
                self._mark_masks()
            case BreakKind.MESSAGE:
                self._mark_message()
            case BreakKind.STORE:
                self._mark_buffers()

    def _mark_tensor(self, expr: ast.expr, *more: Mark) -> None:
        if self._kind_of(expr) is not Kind.TENSOR:
            marks.add(expr, Mark.TENSOR, *more)

    def _mark_suspects(self, suspects: list[ast.expr], is_explained: bool) -> None:
        """One of `suspects` is a tensor, unless the break `is_explained` without them."""
        suspects = [expr for expr in suspects if self._kind_of(expr) < Kind.SCALAR]
        if is_explained:
            # It may have been any of them all the same. The plain style cannot afford the doubt.
            suspects = [] if self._plain else list(filter(self._is_out_of_sight, suspects))
        else:
            suspects = _preferring(lambda expr: not self._is_metadata(expr), suspects)
        for expr in suspects:
            self._mark_tensor(expr, *([Mark.ONE_OF_SEVERAL] if suspects[1:] else []))

    def _is_out_of_sight(self, expr: ast.expr) -> bool:
        sources = (node for node in walk(expr) if isinstance(node, ast.Call | ast.Subscript))
        return self._kind_of(expr) is not Kind.STATIC and any(
            self._kind_of(source) is not Kind.STATIC for source in sources
        )

    def _is_metadata(self, expr: ast.expr) -> bool:
        """Whether `expr` is about shapes or modes, which seldom depend on data."""
        match expr:
            case ast.Compare(left, _, rights):
                terms = [term for term in (left, *rights) if not isinstance(term, ast.Constant)]
                return all(map(self._is_metadata, terms))
            case ast.Subscript(value):
                return self._is_metadata(value)
            case ast.Attribute(attr=name):
                return name in known.METADATA_ATTRIBUTES or name == "training"
        callee = callee_of(self._scope, expr)
        return callee.full_name == "len" or callee.name in known.METADATA_METHODS

    # Branches

    def _mark_tests(self) -> bool:
        """Whether the statement has a test that could have broken the graph."""
        tests = _preferring(self._covers_line, list(self._tests()))
        operands = list(dict.fromkeys(part for test in tests for part in operands_of(test)))
        operands = [part for operand in operands for part in self._asked_about(operand)]
        # The runtime breaks the graph where it refuses a site of code that was rewritten before.
        is_explained = any(self._scope.runtime_function(call) in _DECIDE for call in self._calls)
        is_explained |= any(self._kind_of(operand) >= Kind.SCALAR for operand in operands)
        self._mark_suspects(operands, is_explained)
        return bool(operands)

    def _mark_only_test(self) -> None:
        """What looks like a test of Python's own may ask about a value that an arm has chosen."""
        match list({part for test in self._tests() for part in operands_of(test)}):
            case [ast.Call() | ast.Compare() as only] if not self._scope.runtime_function(only):
                self._mark_tensor(only)

    def _asked_about(self, operand: ast.expr) -> list[ast.expr]:
        """`any` and the like give a `bool`, so the tensors are among what they are given."""
        match operand:
            case ast.Call(callee, [given], []) if self._scope.resolve(callee) in _ASK_FOR_TRUTH:
                if self._kind_of(operand) < Kind.SCALAR:
                    return [
                        part for e in items_of(given) or [given] for part in self._asked_about(e)
                    ]
        return [] if self._is_python_test(operand) else [operand]

    def _covers_line(self, expr: ast.expr) -> bool:
        return expr.lineno <= self._seen.line <= (expr.end_lineno or 0)

    def _tests(self) -> Iterator[ast.expr]:
        for node in [self._statement, *self._nodes]:
            if isinstance(node, ast.If | ast.While | ast.Assert | ast.IfExp):
                if truth_when_compiled(node.test, self._scope) is None:
                    yield node.test
            elif isinstance(node, ast.BoolOp | ast.UnaryOp) and operands_of(node) != [node]:
                yield node
            yield from (test for loop in getattr(node, "generators", ()) for test in loop.ifs)

    def _is_python_test(self, expr: ast.expr) -> bool:
        match expr:
            case ast.Compare(_, [ast.Is() | ast.IsNot()], _):
                return True
            case ast.Compare(left, _, rights):
                return any(
                    is_text(e) or isinstance(e, ast.Tuple | ast.Set) for e in (left, *rights)
                )
            case ast.Call(callee):
                name = self._scope.resolve(callee)
                is_torch_query = name.startswith("torch.") and self._kind_of(expr) is Kind.STATIC
                is_repaired = self._scope.runtime_function(expr) in ("holds", "surely")
                return name in _PYTHON_TESTS or is_torch_query or is_repaired
        return isinstance(expr, _LITERALS)

    # Numbers

    def _mark_reads(self) -> bool:
        """Whether the statement has a call that could have read a tensor."""
        reads, arguments = [], []
        for call in self._calls:
            callee = callee_of(self._scope, call)
            if scalar_reads.reads_tensor(self._facts, call):
                reads.append(call)
            elif callee.receiver and callee.name in ("item", "tolist"):
                self._mark_tensor(callee.receiver)
                reads.append(call)
            elif scalar_reads.converts(callee) and callee.name != "round":
                given = (item for part in callee.inputs for item in items_of(part) or [part])
                arguments += [item for item in given if not self._is_python_test(item)]
        arguments = [part for part in arguments if set(reads).isdisjoint(walk(part))]
        self._mark_suspects(arguments, bool(reads))
        return bool(reads or arguments)

    def _mark_positions(self) -> bool:
        indices = [index for lookup in self._lookups() for index in indices_of(lookup)]
        indices = [index for index in indices if self._kind_of(index) is Kind.TENSOR]
        for index in indices if self._seen.kind is BreakKind.SCALAR else ():
            marks.add(index, Mark.POSITION)
        return bool(indices) and self._seen.kind is BreakKind.SCALAR

    # Sizes

    def _lookups(self) -> list[ast.Subscript]:
        lookups = (node for node in self._nodes if isinstance(node, ast.Subscript))
        is_update = isinstance(self._statement, ast.AugAssign)
        return [node for node in lookups if is_update or isinstance(node.ctx, ast.Load)]

    def _mark_masks(self) -> None:
        provenance = self._facts.provenance
        found = {
            index: lookup
            for lookup in self._lookups()
            for index in indices_of(lookup)
            if not isinstance(index, _LITERALS | ast.Slice) and not self._is_metadata(lookup)
        }
        masks = list(filter(provenance.is_mask, found))
        others = [index for index in found if index not in masks]
        tensors = [index for index in others if self._kind_of(index) is Kind.TENSOR]
        if masks or any(callee_of(self._scope, c).name in known.SIZED_BY_DATA for c in self._calls):
            given = (index for index in tensors if not self._facts.kinds.def_use.origins(index))
            masks += [index for index in given if not INDEX_NAME.search(path_of(index) or "i")]
        else:
            suspects = tensors or [e for e in others if self._kind_of(e) is not Kind.STATIC]
            masks = _preferring(lambda e: not INDEX_NAME.search(path_of(e) or ""), suspects)
        for mask in masks:
            self._mark_tensor(unlifted(self._scope, found[mask].value))
            for same in self._indices_like(mask):
                marks.add(same, Mark.MASK)
                self._mark_tensor(same)

    def _indices_like(self, index: ast.expr) -> Iterator[ast.expr]:
        """Rows may be written back through the same mask on another line."""
        bindings_of = self._facts.kinds.def_use.bindings_of
        for lookup in (node for node in self._scope.nodes if isinstance(node, ast.Subscript)):
            for other in indices_of(lookup):
                if same_code(other, index) and bindings_of(other) == bindings_of(index):
                    yield other

    # Messages and stores

    def _mark_message(self) -> None:
        call = self._statement.value if isinstance(self._statement, ast.Expr) else None
        if not isinstance(call, ast.Call) or any(
            writes_message(other, self._scope) or self._scope.runtime_function(other)
            for other in self._calls
        ):
            return
        # The runtime looks at a callee that is only read, and takes any other for a logger.
        may_be_any = is_plain_read(call.func) and not _CONFIGURES.match(called_name(call))
        if not (may_be_any or has_logger_method(call)):
            return
        marks.add(call, Mark.MESSAGE)
        logger = path_of(call.func.value) if isinstance(call.func, ast.Attribute) else None
        # The same logger may write in an arm that this run did not take.
        for other in (node for node in walk(self._scope.function) if isinstance(node, ast.Call)):
            name = path_of(other.func) or ""
            is_sibling = has_logger_method(other) and name.rpartition(".")[0] == logger
            if is_sibling or name == path_of(call.func):
                marks.add(other, Mark.MESSAGE)

    def _mark_buffers(self) -> None:
        """Only a store on a module. On a lifted tensor, it would land on the wrapper."""
        if not isinstance(self._statement, ast.Assign):
            return
        maker = self._scope.resolve(getattr(self._statement.value, "func", self._statement.value))
        classes = self._scope.class_facts.nodes
        bases = [ast.unparse(base) for node in classes for base in node.bases]
        is_module = classes and not any(base.endswith(("Tensor", "Parameter")) for base in bases)
        for target in self._statement.targets:
            if not isinstance(target, ast.Attribute) or target.attr in known.VIEW_ATTRIBUTES:
                continue
            is_own = path_of(target.value) == "self" and "self" not in self._seen.tensors
            if makes_buffer(maker) or (is_own and is_module):
                marks.add(target, Mark.BUFFER)


def _preferring(is_better: Callable[[ast.expr], bool], options: list[ast.expr]) -> list[ast.expr]:
    return list(filter(is_better, options)) or options
