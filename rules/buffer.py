"""Assigning an `nn.Buffer` to its module stays in the graph.

It covers `self.table = self.table.to(x.dtype)`, since a cast with nothing to do returns the buffer.

Before:

    self.table = torch.nn.Buffer(x.float())

After:

    _rt.lift(self).table = torch.nn.Buffer(x.float())
"""

from __future__ import annotations

import ast

from transpile.rule import BreakKind, Pattern, Reason, Rule, Site, Template, syntax

from .shared import lift, never_compiled, values

_CASTS = {
    *("bfloat16", "contiguous", "cpu", "cuda", "double", "float", "half", "to", "type", "type_as"),
}


def stores_buffer(site: Site[ast.Attribute]) -> bool:
    def cast_from(expr: ast.expr) -> list[ast.expr]:
        callee = site.callee(expr) if isinstance(expr, ast.Call) else None
        return callee.inputs[:1] if callee and callee.name in _CASTS else []

    if values.broke_as_buffer(site):
        return True
    if not (is_own_store(site.node) and isinstance(site.parent, ast.Assign)):
        return False
    sources = (
        each for value in values.assigned_to(site) for each in site.sources(value, cast_from)
    )
    return any(values.is_buffer(site, source) for source in sources)


def is_own_store(node: ast.Attribute) -> bool:
    return isinstance(node.ctx, ast.Store) and syntax.path_of(node.value) == "self"


def is_declared_elsewhere(site: Site[ast.Attribute]) -> str | None:
    """Type checkers learn of an attribute from `self.name = ...`, and not through `lift`."""
    members = (member for node in values.classes(site) for member in node.body)
    others = [member for member in members if getattr(member, "name", "") != site.function.name]
    for node in syntax.walk(others):
        match node:
            case ast.Attribute(ast.Name("self"), name, ast.Store()) | ast.Name(name, ast.Store()):
                if name == site.node.attr:
                    return None
            case ast.Constant(value) if value == site.node.attr:  # as in `register_buffer`
                return None
    if not any(getattr(member, "name", "") == "__init__" for member in others):
        return None  # A base class may assign it.
    return Reason(
        "this is the only assignment to the attribute, and type checkers would lose it",
        "assign the attribute in `__init__` too",
    )


RULE = Rule(
    name="buffer",
    message="assigning a buffer can stay in the graph",
    breaks=BreakKind.STORE,
    pattern=Pattern("{module}.{name}", when=[stores_buffer, lift.is_pending]),
    screen=lambda node, _: is_own_store(node),
    heuristics=[is_declared_elsewhere],
    never_compiled=[never_compiled.in_setup_code],
    replacement=Template("{rt}.lift({module}).{name}"),
    advice="write into the buffer with `copy_`, or make it with `register_buffer`",
)
