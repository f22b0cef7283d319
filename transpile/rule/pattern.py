"""A rule's pattern, written like the code that it matches.

libcst decides whether code has the shape. It is slow, so it is asked last: first `ast` finds what
each hole would stand for, which is also where the facts about that code are.
"""

from __future__ import annotations

import ast
import string
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

from transpile.analysis.python.syntax import path_of
from transpile.rule.names import Names
from transpile.rule.site import Site

_HOLE = "_hole_"
Path = tuple[str | int, ...]
"""The fields and indices that lead from a node to one inside it."""


class Pattern:
    """Source with `{holes}`, as in `Pattern("{x}.item()")`. Several sources are alternatives.

    Args:
        tensor: A hole that must hold a tensor, or a test on one.
        when: Further tests of the site.
        statement: Makes an expression match only where it is a whole statement.
        names: For a hole, the methods or the full names of functions that it may stand for.
    """

    def __init__(
        self,
        *sources: str,
        tensor: str = "",
        when: Sequence[Callable[[Site[Any]], bool]] = (),
        statement: bool = False,
        **names: Collection[str],
    ) -> None:
        self.alternatives = [Alternative(source, tensor, statement, names) for source in sources]
        self._when = when
        holes = {hole for each in self.alternatives for hole in each.paths}
        if unknown := {*names, *filter(None, [tensor])} - holes:
            raise ValueError(f"the pattern has no hole {{{min(unknown)}}}")

    def __call__(self, site: Site[Any]) -> bool:
        return self.match(site) is not None

    def match(self, site: Site[Any]) -> Site[Any] | None:
        """`site`, with the holes of the first alternative that fits."""
        for index, alternative in enumerate(self.alternatives):
            if (holes := alternative.locate(site)) is not None:
                bound = replace(site, holes=holes, _alternative=index)
                if all(test(bound) for test in self._when) and alternative.fits(site):
                    return bound
        return None


class Alternative:
    def __init__(
        self, source: str, tensor: str, is_statement: bool, names: dict[str, Collection[str]]
    ) -> None:
        self._names = {hole: Names(globs) for hole, globs in names.items()}
        try:
            (statement,) = _NamesAsHoles(self._names).visit(ast.parse(_as_python(source))).body
        except (SyntaxError, ValueError):
            raise ValueError(f"{source!r} is not one expression or statement") from None
        root = statement.value if type(statement) is ast.Expr and not is_statement else statement
        self.node: type[Any] = type(root)
        self._source = ast.unparse(root)
        self.paths = dict(reversed([*_holes_in(root, ())]))
        self.tensor = self.paths.get(tensor)
        self.calls = self._calls(root.value if type(root) is ast.Expr else root)
        """What the node must call, if the pattern says so."""

    def _calls(self, root: ast.AST) -> Names | None:
        match root:
            case ast.Call(ast.Name(name)):
                return self._names.get(name.removeprefix(_HOLE))
            case ast.Call(ast.Attribute(attr=name)) if not name.startswith(_HOLE):
                return Names([f".{name}"])
            case ast.Call(ast.Attribute(attr=name)) if name[len(_HOLE) :] in self._names:
                return Names(f".{glob}" for glob in self._names[name[len(_HOLE) :]].globs)
        return None

    def locate(self, site: Site[Any]) -> dict[str, Any] | None:
        """What each hole would stand for, if that is what the pattern allows there."""
        if type(site.node) is not self.node:
            return None
        holes = {}
        for hole, path in self.paths.items():
            if (value := follow(site.node, path)) is None:
                return None
            if hole in self._names:
                name = value if isinstance(value, str) else site.resolve(value)
                if name not in self._names[hole]:
                    return None
            # In `{x}.relu()`, the hole is a value, and not a module such as `torch`.
            owner = follow(site.node, path[:-1]) if path[-1:] == ("value",) else None
            if type(owner) is ast.Attribute and site.resolve(owner):
                return None
            holes[hole.lstrip("*")] = value
        if self.tensor is not None and not site.depends_on_tensor(follow(site.node, self.tensor)):
            return None
        return holes

    def fits(self, site: Site[Any]) -> bool:
        from transpile.rule import cst_matching  # libcst is slow to import

        return cst_matching.matches(self._source, _HOLE, site.node, site._text)


def follow(node: Any, path: Path) -> Any:
    """None if `node` has nothing there. A negative index is the rest of a call's arguments."""
    for index, step in enumerate(path):
        if isinstance(step, str):
            if step == "args" and isinstance(rest := path[index + 1], int) and rest < 0:
                return [*node.args[~rest:], *node.keywords] if type(node) is ast.Call else None
            node = getattr(node, step, None)
        else:
            node = node[step] if isinstance(node, list) and step < len(node) else None
    return node


def _as_python(source: str) -> str:
    parts = []
    for literal, field, _, _ in string.Formatter().parse(source):
        if field == "rt":
            parts += [literal, "transpile.runtime"]
        elif field:
            parts += [literal, "*" * field.startswith("*"), _HOLE, field.lstrip("*")]
        else:
            parts.append(literal)
    return "".join(parts)


class _NamesAsHoles(ast.NodeTransformer):
    """`torch.relu` becomes a hole that must resolve to it, since a file may spell it otherwise."""

    def __init__(self, names: dict[str, Names]) -> None:
        self._names = names

    def visit(self, node: ast.AST) -> Any:
        path = path_of(node) if isinstance(node, ast.expr) else None
        if not path or _HOLE in path or path.partition(".")[0] == "self":
            return self.generic_visit(node)
        hole = f"{len(self._names)}"
        self._names[hole] = Names([path])
        return ast.Name(_HOLE + hole, ast.Load())


def _holes_in(node: object, path: Path) -> Iterator[tuple[str, Path]]:
    match node:
        case ast.Name(str(name)) | str(name) if name.startswith(_HOLE):
            yield name.removeprefix(_HOLE), path
        case ast.Starred(ast.Name(name)) if isinstance(index := path[-1], int):
            yield "*" + name.removeprefix(_HOLE), (*path[:-1], ~index)
        case [ast.Expr(ast.Name(name))]:  # alone in a block, it stands for all the statements
            yield name.removeprefix(_HOLE), path
        case list():
            for index, item in enumerate(node):
                yield from _holes_in(item, (*path, index))
        case ast.AST():
            for field, value in ast.iter_fields(node):
                yield from _holes_in(value, (*path, field))
