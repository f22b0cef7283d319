"""Variables that an arm leaves with another length or type, and whose tests then read the graph."""

from __future__ import annotations

import ast

from transpile.analysis.python import side_effects
from transpile.analysis.python.scope import Scope
from transpile.analysis.python.syntax import called_name, parents_in, path_of, walk

_JOIN = {"cat", "concat", "concatenate", "stack"}
_REDUCE = {"bool", "len", "sum", *_JOIN}
_TAKE_CONDITIONS = {"both", "either", "guard", "holds", "negate", "where"}


def _outermost(scope: Scope) -> Scope:
    return _outermost(scope.outer) if scope.outer else scope


def reduced_lists(scope: Scope) -> set[str]:
    """The local lists that are only appended to, tested, counted, summed or joined."""
    return _outermost(scope).once(_reduced_lists)


def _reduced_lists(scope: Scope) -> set[str]:
    stores = side_effects.assigned_values(scope.nodes)
    names = {path for path, value in stores if isinstance(value, ast.List)} & scope.locals
    nodes = list(walk(scope.function)) if names else []
    parents, reduced = parents_in(nodes), set[str]()
    for node in nodes:
        if isinstance(node, ast.Name) and node.id in names - reduced:
            parent = parents[node]
            # The number of items would be the size of a result.
            is_returned = called_name(parent) in _JOIN and isinstance(parents[parent], ast.Return)
            is_read = isinstance(node.ctx, ast.Load)
            if is_read and (is_returned or not _needs_no_items(scope, node, parent)):
                names.remove(node.id)
            elif _is_rebound_to_result(node.id, parent, parents):
                reduced.add(node.id)
    return names


def _needs_no_items(scope: Scope, use: ast.Name, parent: ast.AST) -> bool:
    match parent:
        case ast.Attribute(_, "append" | "extend") | ast.UnaryOp(ast.Not()):
            return True
        case ast.Call(_, [first, *_]) if first is use:
            is_tested = scope.runtime_function(parent) in _TAKE_CONDITIONS
            return is_tested or called_name(parent) in _REDUCE
        case ast.Call() if scope.runtime_function(parent):
            return True
    return getattr(parent, "test", None) is use


def _is_rebound_to_result(name: str, use: ast.AST, parents: dict[ast.AST, ast.AST]) -> bool:
    """As in `parts = torch.stack(parts)`, after which the name is no longer the list."""
    statement = parents.get(use)
    return isinstance(statement, ast.Assign) and path_of(statement.targets[0]) == name


def is_uneven_test(scope: Scope, expr: ast.expr) -> bool:
    """Whether `expr` counts a list that an arm appends to, or asks what an arm has replaced."""
    match expr:
        case ast.Call(ast.Name("len"), [ast.Name(name)]):
            return name in grown_lists(scope)
        case ast.Compare(ast.Name(name), [ast.Is() | ast.IsNot()], [ast.Constant(None)]):
            return repr(None) in _outermost(scope).once(_defaults).get(name, ())
        case ast.Call(ast.Name("isinstance") | ast.Attribute(_, "is_tensor"), [ast.Name(name), *_]):
            return name in _outermost(scope).once(_defaults)
    return False


def grown_lists(scope: Scope) -> set[str]:
    return _outermost(scope).once(_grown_lists)


def _grown_lists(scope: Scope) -> set[str]:
    if "where" not in scope.runtime_functions:
        return set()
    arms = [node for node in scope.nodes if getattr(node, "name", "") in scope.arm_names]
    arms += [call for call in scope.calls if scope.runtime_function(call) == "where"]
    grown = set()
    for node in walk(arms):
        match node:
            case ast.Attribute(ast.Name(name), "append" | "extend"):
                grown.add(name)
            case ast.AugAssign(ast.Name(name), ast.Add(), ast.List()):
                grown.add(name)
    return grown


def selected(scope: Scope) -> set[str]:
    """The variables that take a result of `where`."""
    stores = side_effects.assigned_values(scope.nodes)
    return {path for path, value in stores if scope.runtime_function(value) == "where"}


def _defaults(scope: Scope) -> dict[str, set[str]]:
    """For each of those that is first set to 0 or None, how that is spelled."""
    found: dict[str, set[str]] = {}
    stores = side_effects.assigned_values(scope.nodes) if scope.once(selected) else ()
    for path, value in stores:
        if path in scope.once(selected) and isinstance(value, ast.Constant) and not value.value:
            found.setdefault(path, set()).add(repr(value.value))
    return found
