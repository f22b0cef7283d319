"""Keeps an opt-in rule to the compiled object that enabled it.

A function has one code for all of its callers. So it gets a body for each choice of rules, and a
switch picks one. Dynamo guards on the switch, so no other caller gets a graph with those rules.
"""

from __future__ import annotations

import ast
import copy
import functools
import threading
from collections.abc import Callable, Collection, Iterator, Mapping

from transpile.analysis.python.syntax import Function
from transpile.live.sources import Span

SWITCH_NAME = "_transpile_opt_ins"

_Key = tuple[str, int, int]


class _Switch(threading.local):
    def __init__(self) -> None:
        self.enabled = ""


switch = _Switch()


def key_of(rules: Collection[str]) -> str:
    return ",".join(sorted(set(rules)))


def switching_to(rules: Collection[str]) -> Callable[[], Callable[[], None]]:
    """Gives a function that sets the switch for this thread, and returns one that sets it back."""
    key = key_of(rules)

    def enter() -> Callable[[], None]:
        before, switch.enabled = switch.enabled, key
        return functools.partial(setattr, switch, "enabled", before)

    return enter


def switched(
    written: ast.Module, span: Span, ordinary: ast.Module, special: Mapping[str, ast.Module]
) -> ast.Module:
    """`ordinary`, in which the functions in `span` have their `special` bodies too, by key."""
    if not special:
        return ordinary
    trees = {key: _copied(tree, span) for key, tree in {"": ordinary, **special}.items()}
    # Inner functions first: a closure must have every body, whichever body made it.
    for place in reversed([key for key, _ in _functions(written, span)]):
        forms = {key: dict(_functions(tree, span)).get(place) for key, tree in trees.items()}
        found = {key: function for key, function in forms.items() if function}
        if "" in found:
            body = _joined({key: function.body for key, function in found.items()})
            for function in found.values():
                function.body = body
    return trees[""]


def _joined(bodies: dict[str, list[ast.stmt]]) -> list[ast.stmt]:
    ordinary = body = bodies.pop("")
    special = {key: one for key, one in bodies.items() if _text(one) != _text(ordinary)}
    if not special:
        return ordinary
    declarations = _Declarations()
    for key, one in special.items():
        choice = ast.parse(f"if {SWITCH_NAME}.enabled == {key!r}: pass").body[0]
        assert isinstance(choice, ast.If)
        for node in ast.walk(choice):
            ast.copy_location(node, ordinary[0])
        choice.body, choice.orelse = one, body
        body = [choice]
    body = [declarations.visit(statement) for statement in body]
    return [*declarations.found, *body]


class _Declarations(ast.NodeTransformer):
    """Takes out `global` and `nonlocal`, which must come before any use in either body."""

    def __init__(self) -> None:
        self.found: list[ast.stmt] = []

    def visit(self, node: ast.AST) -> ast.stmt:
        if isinstance(node, ast.Global | ast.Nonlocal):
            self.found.append(node)
            return ast.copy_location(ast.Pass(), node)
        is_scope = isinstance(node, Function | ast.ClassDef)
        return node if is_scope else self.generic_visit(node)  # type: ignore[return-value]


def _text(body: list[ast.stmt]) -> list[str]:
    return [ast.dump(statement) for statement in body]


def _holds(statement: ast.stmt, span: Span) -> bool:
    return statement.lineno <= span[1] <= (statement.end_lineno or 0)


def _copied(tree: ast.Module, span: Span) -> ast.Module:
    body = [copy.deepcopy(one) if _holds(one, span) else one for one in tree.body]
    return ast.Module(body, tree.type_ignores)


def _functions(tree: ast.Module, span: Span) -> Iterator[tuple[_Key, Function]]:
    """Each comes before those that are nested in it."""
    for node in (node for one in tree.body if _holds(one, span) for node in ast.walk(one)):
        if isinstance(node, Function) and span[0] <= node.lineno <= span[1]:
            yield (node.name, node.lineno, node.col_offset), node
