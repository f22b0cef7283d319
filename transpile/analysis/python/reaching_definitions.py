"""Reaching definitions: the assignments that each read may see, and the reads of each value.

Arms that were handed to the runtime count as if they still stood in place, so a value is followed
the same way before and after the branches around it are rewritten.
"""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Iterable, Iterator

from transpile.analysis.python.lift_calls import WRAPPERS
from transpile.analysis.python.scope import Scope
from transpile.analysis.python.syntax import (
    Comprehension,
    Definition,
    Function,
    always_leaves,
    arguments_of,
    body_of,
    evaluated_on_definition,
    items_for,
    parameters_of,
    parents_in,
    path_of,
    statements_in,
    walk,
)

Binding = ast.expr | ast.arg
"""The target of an assignment or a loop, or a parameter."""
Visible = dict[str, frozenset[Binding]]
_LEAVES = {ast.Constant, ast.Load, *ast.operator.__subclasses__(), *ast.cmpop.__subclasses__()}


class DefUseChains:
    """Covers an outermost function, with everything nested in it."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        inner = (node for node in scope.nodes if isinstance(node, Definition))
        header = evaluated_on_definition(scope.function)
        self.parents = scope.parents | parents_in(walk([*inner, *header]))
        self.arms: dict[ast.AST, ast.Call] = {}
        """Each function or lambda that is an argument of the runtime, with that call."""
        self.passed_on_by: dict[ast.AST, ast.Call] = {}
        """Each result of an arm, with the runtime call that gives it."""
        self._results: dict[ast.AST, list[ast.expr]] = defaultdict(list)
        self._bindings: dict[ast.AST, frozenset[Binding]] = {}
        self._reads: dict[ast.AST, dict[ast.expr, None]] = defaultdict(dict)
        self._values: dict[ast.AST, dict[ast.expr, None]] = defaultdict(dict)
        self._targets: dict[ast.AST, dict[ast.expr, None]] = defaultdict(dict)
        self._find_arms()
        self._visit(scope.function, {})

    def bindings_of(self, read: ast.expr) -> frozenset[Binding]:
        return self._bindings.get(read, frozenset())

    def origins(self, expr: ast.expr) -> list[ast.expr]:
        """What a variable was assigned, or what a `where` chooses among."""
        if isinstance(expr, ast.IfExp):
            return [expr.body, expr.orelse]
        if isinstance(expr, ast.NamedExpr):
            return [expr.value]
        assigned = (value for found in self.bindings_of(expr) for value in self._values[found])
        return [*self._results[expr], *assigned]

    def values_of(self, target: ast.expr) -> list[ast.expr]:
        return list(self._values[target])

    def targets_of(self, value: ast.expr) -> list[ast.expr]:
        """What `value`, or a part of it, is assigned to."""
        return list(self._targets[value])

    def reads_of(self, binding: Binding) -> list[ast.expr]:
        return list(self._reads[binding])

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self.parents:
            node = self.parents[node]
            yield node

    def _find_arms(self) -> None:
        calls = [n for n in self.parents if type(n) is ast.Call and self._scope.runtime_function(n)]
        functions = {n.name: n for n in (self.parents if calls else ()) if isinstance(n, Function)}
        for call in calls:
            name = self._scope.runtime_function(call)
            results = self._results[call] = self._scope.unchanged_by(call)
            for argument in self._scope.arms_of(call) if name not in (*WRAPPERS, "defer") else ():
                arm = functions.get(argument.id) if isinstance(argument, ast.Name) else argument
                if isinstance(arm, Function | ast.Lambda):
                    self.arms[arm] = call
                    if name == "where" or (name == "repeat" and argument is not call.args[0]):
                        results += results_of(arm)
            self.passed_on_by.update(dict.fromkeys(results, call))

    def _block(self, nodes: Iterable[ast.AST], visible: Visible) -> None:
        for node in nodes:
            self._visit(node, visible)

    def _visit(self, node: ast.AST, visible: Visible) -> None:
        if type(node) is ast.Name or type(node) is ast.Attribute:
            if (path := path_of(node)) in visible:
                self._bindings[node] = self.bindings_of(node) | visible[path]
                for binding in visible[path]:
                    self._reads[binding][node] = None
            elif type(node) is ast.Attribute:
                self._visit(node.value, visible)
        elif type(node) not in _LEAVES:
            self._visit_compound(node, visible)

    def _visit_compound(self, node: ast.AST, visible: Visible) -> None:
        match node:
            case ast.Call(callee):
                self._block([callee, *arguments_of(node)], visible)
            case ast.Assign(targets, value):
                self._visit(value, visible)
                for target in targets:
                    self._assign(target, [value], visible)
            case ast.AnnAssign(target, _, ast.expr() as value) | ast.NamedExpr(target, value):
                self._visit(value, visible)
                self._assign(target, [value], visible)
            case ast.AugAssign(target, _, value):
                self._block([target, value], visible)
                self._assign(target, [value], visible, keeps_old=True)
            case ast.If(test, body, orelse):
                self._visit(test, visible)
                ends = [(arm, self._after(arm, visible)) for arm in (body, orelse)]
                visible.clear()
                for arm, end in ends:
                    _join({} if always_leaves(arm) else end, visible)
            case ast.For() | ast.AsyncFor() | ast.While():
                for _ in range(2):  # the second iteration sees what the first one assigned
                    _join(self._iteration(node, dict(visible)), visible)
                self._block(node.orelse, visible)
            case ast.ExceptHandler() | ast.match_case():
                _join(self._after(ast.iter_child_nodes(node), visible), visible)
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.Lambda():
                own: Visible = {arg.arg: frozenset([arg]) for arg in parameters_of(node)}
                # An arm's parameters are named after the variables that are passed for them.
                inside = own | visible if node in self.arms else visible | own
                self._block(body_of(node), inside)
            case _ if isinstance(node, Comprehension):
                inside = dict(visible)
                for loop in node.generators:
                    self._visit(loop.iter, inside)
                    self._assign(loop.target, [loop.iter], inside)
                    self._block(loop.ifs, inside)
                items = (n for n in ast.iter_child_nodes(node) if isinstance(n, ast.expr))
                self._block(items, inside)
            case _:
                self._block(ast.iter_child_nodes(node), visible)

    def _after(self, nodes: Iterable[ast.AST], visible: Visible) -> Visible:
        self._block(nodes, end := dict(visible))
        return end

    def _iteration(self, loop: ast.For | ast.AsyncFor | ast.While, visible: Visible) -> Visible:
        self._visit(loop.test if isinstance(loop, ast.While) else loop.iter, visible)
        if not isinstance(loop, ast.While):
            self._assign(loop.target, [loop.iter], visible)
        return self._after(loop.body, visible)

    def _assign(
        self, target: ast.expr, values: list[ast.expr], visible: Visible, keeps_old: bool = False
    ) -> None:
        if isinstance(target, ast.Tuple | ast.List):
            sources = [source for value in values for source in self._alternatives(value)]
            for index, element in enumerate(target.elts):
                items = [items_for(target.elts, source)[index] for source in sources]
                self._assign(element, items, visible)
            return
        for value in values:
            self._values[target][value] = self._targets[value][target] = None
        if path := path_of(target):
            visible[path] = (self.bindings_of(target) if keeps_old else frozenset()) | {target}
        else:
            self._visit(target, visible)

    def _alternatives(self, value: ast.expr) -> list[ast.expr]:
        results = self._results[value]
        return [inner for result in results for inner in self._alternatives(result)] or [value]


def results_of(function: Function | ast.Lambda) -> list[ast.expr]:
    if isinstance(function, ast.Lambda):
        return [function.body]
    statements = statements_in(function.body, Definition)
    return [node.value for node in statements if isinstance(node, ast.Return) and node.value]


def _join(other: Visible, visible: Visible) -> None:
    for path, bindings in other.items():
        visible[path] = bindings | visible.get(path, bindings)
