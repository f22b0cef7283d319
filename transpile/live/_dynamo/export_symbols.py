"""The symbols that non-strict export makes for numbers and sizes that depend on data."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch
from torch.fx import Node
from torch.fx.experimental import symbolic_shapes
from torch.utils._pytree import key_get

from transpile.live._dynamo.unbacked import Symbol, is_known
from transpile.runtime._private import exports, nodes, recorded_nodes

Expr = Any
MATH_FUNCTIONS: dict[Any, Any] = {
    getattr(torch, f"_sym_{name}"): getattr(torch.ops.aten, name).default
    for name in (
        "acos",
        "asin",
        "atan",
        "cos",
        "cosh",
        "log2",
        "sin",
        "sinh",
        "sqrt",
        "tan",
        "tanh",
    )
}
"""Those on symbolic floats, each with its operator."""
_LARGE = 2**20


def numbers_in(value: object) -> list[Any]:
    """The symbolic numbers among `value`, and the symbolic sizes of its tensors."""
    groups = (leaf.shape if torch.is_tensor(leaf) else [leaf] for leaf in nodes.leaves(value))
    return [one for group in groups for one in group if isinstance(one, exports.SYMBOLS)]


def as_traced(number: Any) -> Expr:
    """Without the equalities that torch has learnt since, which may name later symbols."""
    return number.node._expr if isinstance(number, exports.SYMBOLS) else sympy.sympify(number)


def traced_symbols_in(value: object) -> set[Symbol]:
    """Dynamic sizes too, and the symbols that torch has replaced since."""
    return {symbol for number in numbers_in(value) for symbol in as_traced(number).free_symbols}


def unbacked_in(expr: Expr) -> set[Symbol]:
    return set(symbolic_shapes.free_unbacked_symbols(expr))


def bound_by(node: Node) -> dict[Symbol, Any]:
    """The symbols that `node` makes, each with its path in the result."""
    return node.meta.get("unbacked_bindings") or {}


def bind_new(node: Node) -> None:
    """For a number that was added to a finished graph."""
    number = node.meta["val"]
    bindings = symbolic_shapes.compute_unbacked_bindings(number.node.shape_env, number)
    node.meta["unbacked_bindings"] = bindings


def unbind_known_sizes(module: torch.fx.GraphModule) -> None:
    """`x[:n]` gets a symbol for its size while the sign of `n` is unknown.

    If a later line has settled that, torch fails on the symbol when it traces the program again.
    """
    for node in nodes.of_all_graphs(module):
        if node.target is torch.ops.aten.slice.Tensor and bound_by(node):
            bounds = numbers_in(torch.fx.map_arg(node.args[2:4], recorded_nodes.held_by))
            if bounds and all(is_known(bound >= 0) or is_known(bound < 0) for bound in bounds):
                del node.meta["unbacked_bindings"]


def values_bound_by(node: Node, result: object) -> dict[Symbol, Any]:
    return {symbol: key_get(result, path) for symbol, path in bound_by(node).items()}


def hints_in(value: object) -> dict[Symbol, Any]:
    """The example's value for each dynamic size of an input."""
    known = (number.node.shape_env.backed_var_to_val for number in numbers_in(value))
    return {
        symbol: hints[symbol]
        for hints in known
        for symbol in traced_symbols_in(value) & hints.keys()
    }


def in_example(number: Any) -> Any:
    """Of one that follows from dynamic sizes. The trace does not come to rely on it."""
    return number.node.hint


def evaluate(expr: Expr, values: Mapping[Symbol, Any]) -> Any:
    return expr.xreplace({symbol: sympy.sympify(values[symbol]) for symbol in expr.free_symbols})


def is_integer_test(expr: Expr) -> bool:
    """torch's algebra is not exact for floats, and it drops an assertion that it cannot emit."""
    parts = (part for part in sympy.preorder_traversal(expr) if isinstance(part, sympy.Expr))
    return (
        isinstance(expr, sympy.Rel | sympy.And | sympy.Or | sympy.Not)
        and all(part.is_integer for part in parts)
        and not symbolic_shapes._has_uninterpretable_sympy_function(expr)
    )


def holds_for_large_sizes(test: Expr) -> bool:
    return bool(evaluate(test, dict.fromkeys(test.free_symbols, _LARGE)))


def assume(shape_env: Any, test: Expr) -> None:
    """Export asserts it where its last symbol is made."""
    shape_env.guard_or_defer_runtime_assert(test, "as in the example")


def is_pinned(shape_env: Any, symbol: Symbol) -> bool:
    """Whether only one value is left for it."""
    return bool(shape_env.replace(symbol).is_number or shape_env.bound_sympy(symbol).is_singleton())


def needed_by(error: BaseException | None) -> Expr | None:
    """The expression whose value export has lacked, if that is what caused `error`."""
    while error and not isinstance(error, symbolic_shapes.GuardOnDataDependentSymNode):
        error = error.__cause__ or error.__context__
    return getattr(error, "cond", None)


def check(claim: Any) -> None:
    """The trace takes it for a fact, and the program asserts it."""
    torch._check(claim)
