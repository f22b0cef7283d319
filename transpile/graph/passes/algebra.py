"""Algebraic simplification and strength reduction, of integers and floats only."""

from __future__ import annotations

import math

import torch

from transpile.graph.editing.editor import Editor
from transpile.graph.passes.laws import FLOATS, INTEGERS, Law, apply_laws
from transpile.graph.passes.where_folding import simplify_selects


def _has_normal_reciprocal(c: float, dtype: torch.dtype) -> bool:
    limits = torch.finfo(dtype)
    return limits.tiny <= abs(c) <= limits.max and limits.tiny <= 1 / abs(c) <= limits.max


def _is_power_of_two(c: float, dtype: torch.dtype) -> bool:
    return _has_normal_reciprocal(c, dtype) and abs(math.frexp(c)[0]) == 0.5


IDENTITIES = (
    Law("x * 1", "x"),
    Law("x / 1", "x", FLOATS),
    Law("x ** 1", "x"),
    Law("x - 0", "x"),
    Law("x + -0.0", "x", FLOATS),
    Law("-(-x)", "x"),
    Law("abs(abs(x))", "abs(x)"),
    Law("relu(relu(x))", "relu(x)"),
    # For floats, -0.0 + 0 is 0.0, and infinity times 0 is NaN.
    Law("x + 0", "x", INTEGERS),
    Law("x * 0", "full(0)", INTEGERS),
    Law("x - x", "full(0)", INTEGERS),
    Law("x + 0", "x", FLOATS, is_exact=False),
    Law("x * 0", "full(0)", FLOATS, is_exact=False),
    Law("x - x", "full(0)", FLOATS, is_exact=False),
    Law("x / x", "full(1)", FLOATS, is_exact=False),
    Law("exp(log(x))", "x", FLOATS, is_exact=False),
    Law("log(exp(x))", "x", FLOATS, is_exact=False),
)

CHEAPER_FORMS = (
    Law("x ** 2", "x * x"),
    Law("x + x", "x * 2"),
    Law("x / c", "x * (1 / c)", FLOATS, when=_is_power_of_two),
    Law("x / c", "x * (1 / c)", FLOATS, when=_has_normal_reciprocal, is_exact=False),
    # These two round otherwise in float16.
    Law("x ** 3", "x * x * x", FLOATS, is_exact=False),
    Law("x ** 0.5", "sqrt(x)", FLOATS, is_exact=False),
)


def simplify(editor: Editor) -> int:
    return apply_laws(editor, IDENTITIES) + simplify_selects(editor)


def reduce_strength(editor: Editor) -> int:
    return apply_laws(editor, CHEAPER_FORMS)
