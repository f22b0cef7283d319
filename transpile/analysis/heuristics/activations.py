"""Values that visibly depend on a layer's output or a random draw, and so exist only in a graph."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

from transpile.analysis import vocabulary as known
from transpile.analysis.annotations import Kind
from transpile.analysis.facts import FunctionFacts
from transpile.analysis.python.lift_calls import Callee, callee_of
from transpile.analysis.python.local_calls import callers_of, helper_run_by, passed_to
from transpile.analysis.python.module import ModuleFacts
from transpile.analysis.python.reaching_definitions import Binding, results_of
from transpile.analysis.python.scope import Scope
from transpile.analysis.python.side_effects import draws_random_numbers
from transpile.analysis.python.syntax import (
    Function,
    Loop,
    counted_by,
    end_of,
    path_of,
    start_of,
    statements_in,
)

_LAYER = re.compile(
    r"(bi)?linear|conv(_transpose)?\dd|embedding(_bag)?|(batch|group|instance|layer|rms)_norm"
    r"|scaled_dot_product_attention"
)
_DRAW = re.compile(r"\w*dropout(\dd)?|gumbel_softmax|r?sample|(bernoulli|normal|random|uniform)_")
_HIDDEN = re.compile(r"(^|_)hidden_states?$")
_WEIGHT = re.compile(r"self\..*\bweight(\.T|\.data)?")
_TAKE_ONLY_SELF = {"expand_as", "reshape_as", "to", "type_as", "view_as"}
_LONGEST_CHAIN = 3


def source_of(facts: FunctionFacts, expr: ast.expr) -> str | None:
    """The layer or the draw, in words. One that only some paths go through does not count."""
    return _Search(facts, 0).find(expr)


class _Search:
    def __init__(self, facts: FunctionFacts, depth: int, follows_callers: bool = True) -> None:
        self._facts, self._scope, self._def_use = facts, facts.scope, facts.def_use
        self._depth, self._follows_callers = depth, follows_callers
        self._found: dict[ast.AST, str | None] = {}

    def find(self, node: ast.expr | ast.arg) -> str | None:
        if node not in self._found:
            self._found[node] = None  # a loop may lead back here
            self._found[node] = (
                self._passed(node) if isinstance(node, ast.arg) else self._look(node)
            )
        return self._found[node]

    def _first(self, parts: list[ast.expr]) -> str | None:
        return next(filter(None, map(self.find, parts)), None)

    def _look(self, expr: ast.expr) -> str | None:
        if rows := counted_by(expr):
            selections = self._facts.provenance.selections_in(rows)
            return self._first([self._selector(selection) for selection in selections])
        if isinstance(getattr(expr, "ctx", None), ast.Store):
            return self._assigned(expr)
        if self._facts.kinds.of(expr) is Kind.STATIC:
            return None
        if bindings := sorted(self._def_use.bindings_of(expr), key=start_of):
            return self._bound(expr, bindings) or self._first([*self._stored_in(expr, bindings)])
        if origins := self._def_use.origins(expr):
            return self._first(origins) if all(map(self.find, origins)) else None
        if isinstance(expr, ast.Call):
            return self._call(expr, callee_of(self._scope, expr))
        if _WEIGHT.fullmatch(path_of(expr) or ""):
            return "a layer's weight"
        if isinstance(expr, ast.List):
            return self._first([*expr.elts, *self._facts.provenance.appended_to(expr)])
        return self._first([e for e in ast.iter_child_nodes(expr) if isinstance(e, ast.expr)])

    def _selector(self, selection: ast.expr) -> ast.expr:
        return selection.slice if isinstance(selection, ast.Subscript) else selection

    def _bound(self, read: ast.expr, bindings: list[Binding]) -> str | None:
        """What a later iteration or `+=` brings is no alternative to the other values."""
        additions = [binding for binding in bindings if self._adds(binding, read)]
        if source := next(filter(None, map(self.find, additions)), None):
            return source
        options = (b for b in bindings if b not in additions and not self._is_placeholder(b))
        found = list(map(self.find, options))
        return found[0] if found and all(found) else None

    def _adds(self, binding: Binding, read: ast.expr) -> bool:
        around = self._def_use.ancestors(binding)
        statement = next((node for node in around if isinstance(node, ast.stmt)), None)
        is_later = isinstance(statement, ast.Assign) and end_of(statement) > start_of(read)
        return is_later or isinstance(statement, ast.AugAssign)

    def _is_placeholder(self, binding: Binding) -> bool:
        values = [] if isinstance(binding, ast.arg) else self._def_use.values_of(binding)
        return bool(values) and all(isinstance(value, ast.Constant) for value in values)

    def _stored_in(self, read: ast.expr, bindings: list[Binding]) -> Iterator[ast.expr]:
        """The `v` of each `x[i] = v` that may come before this read of `x`."""
        loops = [node for node in self._def_use.ancestors(read) if isinstance(node, Loop)]
        limit = end_of(loops[-1]) if loops else start_of(read)
        for other in (use for binding in bindings for use in self._def_use.reads_of(binding)):
            target = self._def_use.parents[other]
            store = self._def_use.parents[target] if isinstance(target, ast.Subscript) else None
            if isinstance(store, ast.Assign | ast.AugAssign) and end_of(store) <= limit:
                is_written = target is not store.value and getattr(target, "value", None) is other
                yield from [store.value] * is_written

    def _assigned(self, target: ast.expr) -> str | None:
        match self._def_use.parents.get(target), self._def_use.values_of(target):
            case ast.Tuple(items), [ast.Call() as call] if helper := helper_run_by(
                self._scope, call
            ):
                return self._returned(helper, call, items.index(target))
        return self._first(self._def_use.values_of(target))

    def _call(self, call: ast.Call, callee: Callee) -> str | None:
        name = callee.name
        if draws_random_numbers(call, self._scope) or (callee.is_torch and _DRAW.fullmatch(name)):
            return "a random draw"
        if helper := helper_run_by(self._scope, call):
            return self._returned(helper, call, None)
        if (callee.full_name and _LAYER.fullmatch(name)) or self._runs_a_module(call.func):
            return "a layer's output"
        if callee.is_torch and name.endswith("_like"):
            return self._first(callee.inputs[1:])
        if callee.receiver and name.startswith("new_"):
            return self._first(callee.inputs[1:])
        is_cast = callee.receiver and name in _TAKE_ONLY_SELF
        return self._first(callee.inputs[:1] if is_cast else callee.inputs)

    def _runs_a_module(self, function: ast.expr) -> bool:
        """`self.fc`, `self.layers[i]`, an argument, or a variable that holds such a thing."""

        def holders(part: ast.expr) -> list[ast.expr]:
            if self._scope.called(part) in ("enumerate", "reversed", "zip"):
                return callee_of(self._scope, part).inputs
            return [part.value] if isinstance(part, ast.Subscript) else []

        classes = self._scope.class_facts.nodes
        members = {path for node in classes for path in self._scope.module.once(_members, node)}
        for source in self._facts.provenance.sources(function, holders):
            if any(isinstance(binding, ast.arg) for binding in self._def_use.bindings_of(source)):
                return True
            path = path_of(source) or ""
            is_method = path.rpartition(".")[2] in known.TENSOR_METHODS | known.SCALAR_READS
            if ".".join(path.split(".")[:2]) in members and not is_method:
                return True
        return False

    def _returned(self, helper: Scope, call: ast.Call, index: int | None) -> str | None:
        """`index` picks one item of the result."""
        results = results_of(helper.function)
        if index is not None:
            items = (r.elts[index:][:1] if isinstance(r, ast.Tuple) else [r] for r in results)
            results = [item for each in items for item in each]
        if not results or self._depth == _LONGEST_CHAIN:
            return None
        inside = _Search(_facts_of(helper), self._depth + 1, follows_callers=False)
        given = passed_to(helper.function, call)
        for parameter in helper.function.args.args + helper.function.args.kwonlyargs:
            if parameter.arg in given:
                inside._found[parameter] = self.find(given[parameter.arg])
        return inside._first(results) if all(map(inside.find, results)) else None

    def _passed(self, parameter: ast.arg) -> str | None:
        if _HIDDEN.search(parameter.arg):
            return "a layer's output"
        scope = self._facts.whole.scope
        is_own = parameter in scope.function.args.args + scope.function.args.kwonlyargs
        if not (is_own and self._follows_callers) or self._depth == _LONGEST_CHAIN:
            return None
        source = None
        for caller, call in _calls_of(scope):
            if value := passed_to(scope.function, call).get(parameter.arg):
                if caller is None or value not in caller.parents:
                    return None
                if not (source := _Search(_facts_of(caller), self._depth + 1).find(value)):
                    return None
        return source


def _facts_of(scope: Scope) -> FunctionFacts:
    return scope.once(_new_facts)


def _new_facts(scope: Scope) -> FunctionFacts:
    return FunctionFacts(scope.function, scope.module, scope.owner)


def _members(module: ModuleFacts, owner: ast.ClassDef) -> set[str]:
    """The attributes that a class assigns, other than tensors and its settings."""
    stores = (node for node in statements_in(owner.body) if isinstance(node, ast.Assign))
    paths = {path_of(target) or "" for store in stores for target in store.targets}
    own = {path for path in paths if path.startswith("self.")}
    return own - module.class_facts(owner).tensors - {"self.config"}


def _calls_of(scope: Scope) -> Iterator[tuple[Scope | None, ast.Call]]:
    """Those of a `forward` are the calls of each attribute that holds an instance of its class."""
    module = scope.module
    if not (scope.owner and scope.function.name == "forward"):
        yield from callers_of(scope)
        return
    for made, constructor, holder in module.calls.get(scope.owner.name, ()):
        for name in _attributes_given(made, constructor):
            for call, function, owner in module.calls.get(name, ()):
                if function and owner is holder:
                    yield Scope(function, module, owner), call


def _attributes_given(value: ast.Call, function: Function | None) -> list[str]:
    statements = statements_in(function.body if function else [])
    stores = (node for node in statements if isinstance(node, ast.Assign) and node.value is value)
    targets = (target for store in stores for target in store.targets)
    return [target.attr for target in targets if isinstance(target, ast.Attribute)]
