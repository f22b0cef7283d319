"""Alias analysis: whether later code could tell a copy from the tensor that an arm passed on."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from transpile.analysis.python.scope import Scope
from transpile.analysis.python.side_effects import assigned_values, may_alias, written_in_place
from transpile.analysis.python.syntax import end_of, path_of, start_of, walk


def later_write(variables: set[str], site: ast.AST, scope: Scope) -> str | None:
    """One of `variables`, or an alias, that may be written in place once `site` has run."""
    if variables.isdisjoint(scope.once(_near_a_write)):
        return None
    around = [site, *scope.ancestors(site)]
    statements = [node for node in around if isinstance(node, ast.stmt)]
    sure_to_run = {later for node in statements for later in scope.statements_after(node)}
    end, events = end_of(site), scope.once(_events)
    watched = _with_earlier_aliases(variables, [n for n in events if start_of(n) < end], scope)
    following = [node for node in events if start_of(node) >= end]
    next_iteration = [loop for loop in around if isinstance(loop, ast.For | ast.While)][-1:]
    for node in [*around, *following, *walk(next_iteration)]:
        if hit := watched & written_in_place(node, scope):
            return min(hit)
        for path, sources in _aliasings(node):
            if sources & watched:
                watched.add(path)
            elif node in sure_to_run and not any(written_in_place(n, scope) for n in walk(node)):
                watched.discard(path)
        if not watched:
            break
    return None


def method_write(variables: set[str], scope: Scope) -> str | None:
    """An attribute among `variables` and their aliases that some method writes in place."""
    attributes = {path for path in _with_aliases(variables, scope) if path.startswith("self.")}
    for node in walk(scope.class_facts.nodes if attributes else []):
        if hit := attributes & written_in_place(node, scope):
            return min(hit)
    return None


def has_one_name(name: str, scope: Scope) -> bool:
    """Whether the function makes each value of `name` itself, and never gives it another name."""
    if name not in scope.locals or name in scope.parameters:
        return False
    return name not in scope.once(_aliased)


def later_inspection(results: set[str], site: ast.AST, scope: Scope) -> str | None:
    """One of `results` whose identity, or need for gradients, the function goes on to ask about."""
    for node, asked in scope.once(_inspections).items():
        if start_of(node) >= end_of(site) and (hit := results.intersection(map(path_of, asked))):
            return min(hit)
    return None


def _aliased(scope: Scope) -> dict[str, set[str]]:
    """Each variable that shares memory with others anywhere in the function, with those."""
    found: dict[str, set[str]] = {}
    for path, sources in (pair for node in scope.nodes for pair in _aliasings(node)):
        for name in {path, *sources} if sources - {path} else ():
            found.setdefault(name, set()).update([path, *sources])
    return found


def _near_a_write(scope: Scope) -> set[str]:
    """All that is written in place, in whatever order, and all that may ever alias it."""
    nodes = walk([scope.function])
    return _with_aliases({path for node in nodes for path in written_in_place(node, scope)}, scope)


def _with_aliases(variables: set[str], scope: Scope) -> set[str]:
    found, pending = set(variables), list(variables)
    while pending:
        pending += (new := scope.once(_aliased).get(pending.pop(), set()) - found)
        found |= new
    return found


def _events(scope: Scope) -> list[ast.AST]:
    return [n for n in scope.nodes if written_in_place(n, scope) or any(_aliasings(n))]


def _inspections(scope: Scope) -> dict[ast.AST, list[ast.expr]]:
    found: dict[ast.AST, list[ast.expr]] = {}
    for node in scope.nodes:
        match node:
            case ast.Attribute(value, "requires_grad" | "grad_fn" | "is_leaf"):
                found[node] = [value]
            case ast.Compare(left, [ast.Is() | ast.IsNot()], [ast.Name() | ast.Attribute()]):
                found[node] = [left, *node.comparators]
    return found


def _with_earlier_aliases(variables: set[str], earlier: list[ast.AST], scope: Scope) -> set[str]:
    groups: dict[str, set[str]] = {}
    for node in earlier:
        for path, sources in _aliasings(node):
            if not sources and scope.parents[node] is scope.function:
                groups.pop(path, set()).discard(path)
            group = {path}.union(*(groups.get(name, {name}) for name in (path, *sources)))
            groups.update(dict.fromkeys(group, group))
    return variables.union(*(groups.get(name, ()) for name in variables))


def _aliasings(node: ast.AST) -> Iterator[tuple[str, set[str]]]:
    """Each variable that `node` binds, with those whose memory it may then share."""
    for path, value in assigned_values([node]):
        yield path, may_alias(value)
    if isinstance(node, ast.For) and isinstance(node.target, ast.Name):
        items = node.iter.elts if isinstance(node.iter, ast.List | ast.Tuple) else [node.iter]
        yield node.target.id, set().union(*map(may_alias, items))
