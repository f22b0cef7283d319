"""What is visibly no tensor, for the screen: `is None`, `isinstance`, text, shapes and settings.

Whatever is not listed here may be one, so type inference can learn more without a change.
"""

from __future__ import annotations

import ast
from collections.abc import Sequence
from functools import cached_property

from transpile.analysis import vocabulary as known
from transpile.analysis.annotations import Kind, annotated
from transpile.analysis.python.module import ModuleFacts
from transpile.analysis.python.syntax import called_name, counted_by, is_text, path_of
from transpile.engine.nodes import Nodes

_LITERALS = ast.Constant | ast.JoinedStr | ast.Slice | ast.Tuple | ast.List | ast.Set | ast.Dict
_ATTRIBUTES = known.METADATA_ATTRIBUTES | {"training"}
_CALLS = known.METADATA_METHODS | {
    *("callable", "hasattr", "is_scripting", "is_tracing", "isinstance", "issubclass", "len"),
    *("slice", "type"),
}


def may_be_tensor(expr: ast.expr, settings: Settings | None = None) -> bool:
    """Whether `expr` may be a tensor, or a value that was read from one."""
    parts: Sequence[ast.expr] = ()
    match expr:
        case ast.Name() | ast.Attribute():
            path = path_of(expr) or ""
            is_static = getattr(expr, "attr", "") in _ATTRIBUTES or "config" in path.split(".")
            return not (is_static or (settings is not None and path in settings))
        case ast.Compare(left, [operator, *_], rights):
            if not (isinstance(operator, ast.Is | ast.IsNot) or any(map(is_text, (left, *rights)))):
                parts = rights if isinstance(operator, ast.In | ast.NotIn) else (left, *rights)
        case ast.Call() | ast.Subscript() if counted_by(expr):
            # The rows may be masked. In a whole function, their selection passes the screen.
            return settings is None
        case ast.Call(ast.Name("getattr"), [owner, *_]):
            parts = [owner]
        case ast.Call():
            return called_name(expr) not in _CALLS
        case ast.BoolOp():
            parts = expr.values
        case ast.BinOp(left, _, right):
            parts = left, right
        case ast.UnaryOp(_, operand) | ast.Subscript(operand):
            parts = [operand]
        case _:
            return not isinstance(expr, _LITERALS)
    return any(may_be_tensor(part, settings) for part in parts)


class Settings:
    """A function's parameters with a Python type, and attributes that it only reads."""

    def __init__(self, nodes: Nodes, module: ModuleFacts, owner: ast.ClassDef | None) -> None:
        self._nodes, self._module, self._owner = nodes, module, owner

    def __contains__(self, path: str) -> bool:
        name = path.removeprefix("self.")
        if name == path:
            declared = [arg.annotation for arg in self._nodes[ast.arg] if arg.arg == name]
            is_static = all(each and annotated(each) is Kind.STATIC for each in declared)
            return bool(declared) and is_static and path not in self._rebound
        if not self._owner or "." in name or path in self._rebound or path in self._used:
            return False
        facts = self._module.class_facts(self._owner)
        return path not in facts.tensors and name not in facts.properties

    @cached_property
    def _rebound(self) -> set[str | None]:
        """With those whose declaration a use as an index, or an `isinstance`, may overrule."""
        nodes = self._nodes
        parts = [n for n in (*nodes[ast.Name], *nodes[ast.Attribute]) if type(n.ctx) is ast.Store]
        parts += [lookup.slice for lookup in nodes[ast.Subscript]]
        parts += [a for c in nodes[ast.Call] if called_name(c) == "isinstance" for a in c.args[:1]]
        return set(map(path_of, parts))

    @cached_property
    def _used(self) -> set[str | None]:
        """Those that are looked into or handed on, which may show that they are tensors."""
        nodes = self._nodes
        parts = [node.value for node in (*nodes[ast.Attribute], *nodes[ast.Subscript])]
        parts += [getattr(part, "left", part) for call in nodes[ast.Call] for part in call.args[:2]]
        parts += [n.comparators[0] for n in nodes[ast.Compare] if isinstance(n.ops[0], ast.In)]
        return set(map(path_of, parts))
