"""Keeps float arithmetic on traced numbers Python's own in a GPU's kernels.

It is a pass over the finished graph, because Inductor may move or inline a 0-d CPU tensor into the
kernel of any device that the graph uses. A graph that stays on the CPU needs none of it.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule, Node

from transpile.runtime._private import breaks, nodes, terms
from transpile.runtime._private.terms import Term
from transpile.runtime._private.trace import Trace

_MARK = "is Python's arithmetic"
_EXPONENT_BITS = 7
_LIBRARY_ERROR = 2.0**-51
"""CUDA's `pow`, `log2`, `log10` and `hypot` are within 2 units in the last place."""


def mark(result: Term) -> Term:
    """Says that the operation which gave `result` stands for one of Python's, on floats."""
    result.node.meta[_MARK] = True
    return result


def watch(trace: Trace) -> None:
    # Other steps hold lists of nodes, which would lack the new ones.
    breaks.last_of_all(trace, _finish)


def _finish(module: GraphModule) -> None:
    every_node = nodes.of_all_graphs(module)
    marked = [node for node in every_node if _MARK in node.meta and node.users]
    if not marked or all(t.is_cpu for t in nodes.tensors_of(every_node)):
        return
    for node in marked:
        _replace(node)
    for part in nodes.graph_modules(module):
        part.recompile()


def _replace(node: Node) -> None:
    name = nodes.name_of(node)
    operands: tuple[Term, ...] = torch.fx.map_arg(node.args, terms.of)
    # Most forms would lose a gradient. A value with one is a tensor on some calls, and not exact.
    if name not in _EXACT or (nodes.needs_gradient(node) and name != "truediv"):
        return
    with node.graph.inserting_before(node):
        if name == "mul" and not terms.is_tensor(operands[1]):
            exact = _recomputed(operands[1].node, one=operands[0])
        else:
            exact = _EXACT[name](*operands)
    node.op, node.target, node.args = "call_method", "clone", (exact.node,)


def _recomputed(number: Node, one: Term) -> Term:
    """A changing Python float. Inductor would work `size / 10` out in the kernel, in float32."""

    def operand(value: Any) -> Term:
        return build(value) if isinstance(value, Node) else torch.full_like(one, value)

    @functools.cache
    def build(node: Node) -> Term:
        name = nodes.name_of(node).strip("_").removeprefix("sym_")
        is_formula = node.op == "call_function" and isinstance(nodes.example(node), torch.SymFloat)
        if not is_formula or name not in _EXACT or node.kwargs:
            return one * terms.of(node)
        return _EXACT[name](*map(operand, node.args))

    return build(number)


def _constant(value: Term) -> Any:
    node = value.node.args[0] if nodes.name_of(value.node) == "to" else value.node
    return node.args[1] if node.target in (torch.full, torch.full_like) else None


def _unfused(value: Term) -> Term:
    """The same value, in a form that no sum can take for a product.

    Triton contracts `a * b + c` into a fused multiply-add, which rounds once. Turning that off
    would slow every kernel of the graph, and LLVM sees through a test for NaN.
    """
    if _constant(value) is not None:
        return value
    whole = value.trunc()
    return torch.where(value == whole, whole, value)


def _divide(a: Term, b: Term) -> Term:
    """Inductor multiplies by the reciprocal of a divisor that it knows."""
    return a / torch.where(a.isnan(), a, b)


def _negate(a: Term) -> Term:
    """Triton's `-a` is `0 - a`, which never gives -0.0."""
    return a * -1.0


def _preferring(exact: Term, approximate: Term) -> Term:
    """`exact` is right wherever a float can hold the result, and may be anything elsewhere."""
    is_close = (exact - approximate).abs() <= approximate.abs() * _LIBRARY_ERROR
    return torch.where(is_close & approximate.isfinite() & (approximate != 0), exact, approximate)


def _power(a: Term, b: Term) -> Term:
    """CUDA's `pow` misses even `9 ** 0.5` and `3 ** 1`. Roots and products do not."""
    exponent = _constant(b)
    if exponent is None:
        return _preferring(_by_squaring(a, b), torch.pow(a, b))
    if exponent == 0.5:
        return torch.where(a.isinf(), a, a.sqrt()).abs()
    if not (0 < abs(exponent * 2) < 2**_EXPONENT_BITS and exponent * 2 % 1 == 0):
        return torch.pow(a, b)
    product = _by_constant_squaring(a, exponent)
    is_rounded_once = exponent in (-1, 1, 2)
    return product if is_rounded_once else _preferring(product, torch.pow(a, b))


def _by_squaring(a: Term, exponent: Term) -> Term:
    """For a multiple of 0.5."""
    product, factor, halves = torch.ones_like(a), a.sqrt(), (exponent * 2).abs()
    for bit in range(_EXPONENT_BITS):
        product = torch.where(
            halves.floor() != (halves * 0.5).floor() * 2, product * factor, product
        )
        factor, halves = factor * factor if bit else a, halves * 0.5
    return torch.where(exponent < 0, product.reciprocal(), product)


def _by_constant_squaring(a: Term, exponent: float) -> Term:
    whole, factors = int(abs(exponent)), [a.sqrt()] if exponent % 1 else []
    for bit in range(whole.bit_length()):
        a = a * a if bit else a
        factors += [a] * (whole >> bit & 1)
    product = functools.reduce(operator.mul, factors)
    return product.reciprocal() if exponent < 0 else product


def _whole_at_powers(logarithm: Term) -> Term:
    return _preferring(logarithm.round(), logarithm)


_EXACT: dict[str, Callable[..., Term]] = {
    "add": lambda a, b: _unfused(a) + _unfused(b),
    "float": operator.pos,
    "hypot": lambda a, b: _preferring((a * a + b * b).sqrt(), torch.hypot(a, b)),
    "log10": lambda a: _whole_at_powers(torch.log10(a)),
    "log2": lambda a: _whole_at_powers(torch.log2(a)),
    "max": lambda a, b: torch.where(b > a, b, a),
    "min": lambda a, b: torch.where(b < a, b, a),
    "mul": operator.mul,
    "neg": _negate,
    "pow": _power,
    "sqrt": torch.sqrt,
    "sub": lambda a, b: _unfused(a) - _unfused(b),
    "truediv": _divide,
}
