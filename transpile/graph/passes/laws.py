"""Pattern matching and rewriting by algebraic laws, written as Python expressions."""

from __future__ import annotations

import ast
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from transpile.graph._private import fakes
from transpile.graph.editing.editor import Editor
from transpile.graph.editing.splats import Number, uniform_value

aten = torch.ops.aten

FLOATS = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})
INTEGERS = frozenset({torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64})

# All of each entry are matched, and the first is written. A power with a tensor for its exponent
# takes another kernel, which rounds otherwise.
_OVERLOADS: dict[object, tuple[Any, ...]] = {
    ast.Add: (aten.add.Tensor, aten.add.Scalar),
    ast.Sub: (aten.sub.Tensor, aten.sub.Scalar),
    ast.Mult: (aten.mul.Tensor, aten.mul.Scalar),
    ast.Div: (aten.div.Tensor, aten.div.Scalar),
    ast.Pow: (aten.pow.Tensor_Scalar,),
    ast.USub: (aten.neg.default,),
    **{name: (getattr(aten, name).default,) for name in ("abs", "exp", "log", "relu", "sqrt")},
}
_COMMUTATIVE = {ast.Add, ast.Mult}

_Bindings = dict[str, Any]


@dataclass(frozen=True)
class Law:
    """`x` is any tensor and `c` any constant. A number stands for exactly that, sign included."""

    pattern: str
    replacement: str
    """May be `full(n)`: a tensor like the result, filled with that number."""
    dtypes: frozenset[torch.dtype] = FLOATS | INTEGERS
    """The result and `x` must have the same one of these."""
    when: Callable[[float, torch.dtype], bool] | None = None
    """Is given `c` and the dtype."""
    is_exact: bool = True


def apply_laws(editor: Editor, laws: Sequence[Law]) -> int:
    by_target: dict[object, list[Law]] = {}
    for law in laws:
        if law.is_exact or editor.fast_math:
            for target in _OVERLOADS[_parts(_parsed(law.pattern))[0]]:
                by_target.setdefault(target, []).append(law)
    return sum(
        any(_apply(editor, law, node) for law in by_target[node.target])
        for node in editor.calls(*by_target)
    )


def _apply(editor: Editor, law: Law, node: Node) -> bool:
    dtype = getattr(fakes.value_of(node), "dtype", None)
    if dtype is None or dtype not in law.dtypes:
        return False
    found = _match(editor, _parsed(law.pattern), node, {})
    if found is None or fakes.value_of(found["x"]).dtype != dtype:
        return False
    if law.when and not law.when(found["c"], dtype):
        return False
    return editor.replace(node, _build(editor, _parsed(law.replacement), found, node))


@functools.cache
def _parsed(text: str) -> ast.expr:
    return ast.parse(text, mode="eval").body


def _is_number(expr: ast.expr) -> bool:
    return isinstance(expr.operand if isinstance(expr, ast.UnaryOp) else expr, ast.Constant)


def _parts(expr: ast.expr) -> tuple[object, list[ast.expr]]:
    if isinstance(expr, ast.BinOp):
        return type(expr.op), [expr.left, expr.right]
    if isinstance(expr, ast.UnaryOp):
        return type(expr.op), [expr.operand]
    assert isinstance(expr, ast.Call) and isinstance(expr.func, ast.Name)
    return expr.func.id, expr.args


def _match(editor: Editor, expr: ast.expr, operand: Any, found: _Bindings) -> _Bindings | None:
    if _is_number(expr):
        wanted = ast.literal_eval(expr)
        return found if _is_exactly(uniform_value(editor, operand), wanted) else None
    if isinstance(expr, ast.Name) and expr.id == "c":
        number = uniform_value(editor, operand)
        return None if number is None or isinstance(number, bool) else found | {"c": number}
    if not isinstance(operand, Node) or not isinstance(fakes.value_of(operand), torch.Tensor):
        return None
    if isinstance(expr, ast.Name):
        return found | {expr.id: operand} if found.get(expr.id, operand) is operand else None
    operation, parts = _parts(expr)
    if operand.target not in _OVERLOADS[operation] or len(operand.args) != len(parts):
        return None
    if dict(operand.kwargs) not in ({}, {"alpha": 1}):
        return None
    if any(map(editor.memory.is_written, (operand, *operand.all_input_nodes))):
        return None
    for args in (operand.args, operand.args[::-1])[: 1 + (operation in _COMMUTATIVE)]:
        matched: _Bindings | None = found
        for part, arg in zip(parts, args, strict=True):
            matched = None if matched is None else _match(editor, part, arg, matched)
        if matched is not None:
            return matched
    return None


def _is_exactly(number: Number | None, wanted: Any) -> bool:
    if number is None or isinstance(number, bool) or number != wanted:
        return False
    return math.copysign(1, number) == math.copysign(1, wanted)


def _build(editor: Editor, expr: ast.expr, found: _Bindings, old: Node) -> Any:
    if _is_number(expr):
        return ast.literal_eval(expr)
    if isinstance(expr, ast.Name):
        return found[expr.id]
    operation, parts = _parts(expr)
    args = [_build(editor, part, found, old) for part in parts]
    if operation == "full":
        return _full(editor, old, found["x"], *args)
    if operation is ast.Div and not any(isinstance(arg, Node) for arg in args):
        return args[0] / args[1]
    return editor.add(old, _OVERLOADS[operation][0], *args)


def _full(editor: Editor, old: Node, like: Node, number: Number) -> Node:
    """Inductor has no lowering for `full_like`, which it decomposes before we run."""
    tensor = fakes.value_of(like)
    sizes = [
        size if type(size) is int else editor.add(old, aten.sym_size.int, like, axis)
        for axis, size in enumerate(tensor.shape)
    ]
    return editor.add(
        old, aten.full.default, sizes, number, dtype=tensor.dtype, device=tensor.device
    )
