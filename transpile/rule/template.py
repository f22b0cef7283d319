"""A rule's replacement, written like the code that it gives."""

from __future__ import annotations

import ast
import re
import string
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from transpile.analysis.python.syntax import indices_of
from transpile.rule import truth
from transpile.rule.code import Code, Fix
from transpile.rule.site import Site

Format = Callable[[Site[Any], Any], Code | ast.expr]
_FIELD = re.compile(r"(, )?\{\*(\w+)(:\w+)?\}(, )?")


class Template:
    """Source with the holes of the rule's `Pattern`, and with `{rt}` and `{torch}`.

    There is one source for each alternative of the pattern, or one for all. `{test:name}` passes
    the hole through the function given as `name=`, and `{test:truth}` needs none. A last resort
    names as `part` the one hole that its source replaces.
    """

    def __init__(
        self, *sources: str, caveats: Sequence[str] = (), part: str = "", **formats: Format
    ) -> None:
        self.sources, self._caveats, self._part = sources, caveats, part
        self._formats: dict[str, Format] = {"truth": truth.of, "": lambda _, hole: hole, **formats}
        for source in sources:
            if unknown := {spec for _, spec in fields_of(source)} - set(self._formats):
                raise ValueError(f"{source!r} needs a function as `{min(unknown)}=`")

    def source_for(self, alternative: int) -> str:
        return self.sources[alternative if self.sources[1:] else 0]

    def __call__(self, site: Site[Any]) -> Fix:
        def without_empty(found: re.Match[str]) -> str:
            return found[0] if site.holes[found[2]] else ", " * bool(found[1] and found[4])

        text, holes = "", dict[str, Any]()
        source = _FIELD.sub(without_empty, self.source_for(site._alternative))
        for literal, field, spec, _ in string.Formatter().parse(source):
            text += literal.replace("{", "{{").replace("}", "}}")
            if field:
                name = f"hole{len(holes)}"
                holes[name] = self._filled(site, field, self._formats[spec or ""])
                text += f"{{{name}}}"
        return Fix(Code(text, **holes), caveats=self._caveats, part=site.holes.get(self._part))

    def _filled(self, site: Site[Any], field: str, format: Format) -> Code | ast.expr | str:
        if field in ("rt", "torch"):
            return site.runtime if field == "rt" else site.torch
        hole = site.holes[field.lstrip("*")]
        if field.startswith("*"):
            return _arguments(hole, lambda argument: format(site, argument))
        lookup = site.facts.scope.parents.get(hole) if isinstance(hole, ast.expr) else None
        if isinstance(lookup, ast.Subscript) and hole is lookup.slice:
            return _index(lookup)
        return format(site, hole)


def fields_of(source: str) -> list[tuple[str, str]]:
    """The name and the format of each hole."""
    return [(name, spec or "") for _, name, spec, _ in string.Formatter().parse(source) if name]


def call_with(call: ast.Call, changes: Mapping[ast.expr, Code | str]) -> Code:
    """`call`, with its callee or some of its arguments exchanged."""
    arguments = _arguments([*call.args, *call.keywords], lambda part: changes.get(part, part))
    return Code("{callee}({list})", callee=changes.get(call.func, call.func), list=arguments)


def _arguments(
    arguments: Sequence[ast.expr | ast.keyword], format: Callable[[ast.expr], Code | ast.expr | str]
) -> Code:
    """What is unpacked with `*` or `**` is kept as it is."""

    def written(argument: ast.expr | ast.keyword) -> Code | ast.expr | str:
        match argument:
            case ast.Starred(value):
                return Code("*{value}", value=value)
            case ast.keyword(None, value):
                return Code("**{value}", value=value)
            case ast.keyword(str(name), value):
                return Code("{name}={value}", name=name, value=format(value))
        assert isinstance(argument, ast.expr)
        return format(argument)

    return Code.join(", ", map(written, arguments))


def _index(lookup: ast.Subscript) -> Code:
    """A slice is no expression, so it cannot be a hole."""

    def written(index: ast.expr) -> Code | ast.expr:
        if isinstance(index, ast.Starred):
            return Code("*{indices}", indices=index.value)
        if not isinstance(index, ast.Slice):
            return index
        return Code.join(":", [index.lower or "", index.upper or "", *filter(None, [index.step])])

    comma = "," if len(getattr(lookup.slice, "elts", ())) == 1 else ""
    return Code.join("", [Code.join(", ", map(written, indices_of(lookup))), comma])
