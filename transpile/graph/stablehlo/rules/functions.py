"""Elementary and special functions, and rounding."""

from __future__ import annotations

import math

from transpile.graph.stablehlo import elements as e
from transpile.graph.stablehlo.builder import Value
from transpile.graph.stablehlo.call import Call, emits
from transpile.graph.stablehlo.elements import Operand
from transpile.graph.stablehlo.rules.arithmetic import truncated

_FUNCTIONS = {
    "acos": "chlo.acos",
    "acosh": "chlo.acosh",
    "asin": "chlo.asin",
    "asinh": "chlo.asinh",
    "atan": "chlo.atan",
    "atanh": "chlo.atanh",
    "ceil": "ceil",
    "cos": "cosine",
    "cosh": "chlo.cosh",
    "erf": "chlo.erf",
    "erfc": "chlo.erfc",
    "erfinv": "chlo.erf_inv",
    "exp": "exponential",
    "expm1": "exponential_minus_one",
    "floor": "floor",
    "lgamma": "chlo.lgamma",
    "log": "log",
    "log1p": "log_plus_one",
    "round": "round_nearest_even",
    "rsqrt": "rsqrt",
    "sigmoid": "logistic",
    "sin": "sine",
    "sinh": "chlo.sinh",
    "sqrt": "sqrt",
    "tan": "tan",
    "tanh": "tanh",
}


def elementwise(call: Call, x: Operand, operation: str) -> Value:
    x = call.widened(x)
    return x if e.is_whole(call.dtype) else e.apply(operation, x)


for _name, _operation in _FUNCTIONS.items():
    emits(_name, operation=_operation)(elementwise)


@emits("trunc")
def trunc(call: Call, x: Value) -> Value:
    return truncated(call.widened(x))


@emits("round.decimals")
def round_decimals(call: Call, x: Value, decimals: int) -> Value:
    if not call.dtype.is_floating_point:
        return x
    there, back = (e.multiply, e.divide) if decimals >= 0 else (e.divide, e.multiply)
    scale = 10.0 ** abs(decimals)
    return back(e.apply("round_nearest_even", there(call.widened(x), scale)), scale)


@emits("exp2")
def exp2(call: Call, x: Value) -> Value:
    return e.apply("power", 2, call.widened(x))


@emits("log2", base=2)
@emits("log10", base=10)
def logarithm(call: Call, x: Value, base: int) -> Value:
    """Exact at whole powers, since code takes the floor of it."""
    x = call.widened(x)
    nearly = e.divide(e.apply("log", x), math.log(base))
    whole = e.apply("round_nearest_even", nearly)
    return e.select(e.equal(e.apply("power", base, whole), x), whole, nearly)


@emits("digamma")
def digamma(call: Call, x: Value) -> Value:
    x = call.widened(x)  # At either zero, torch gives the limit from that side.
    return e.select(e.equal(x, 0), e.divide(-1, x), e.apply("chlo.digamma", x))


@emits("atan2")
def atan2(call: Call, y: Value, x: Value) -> Value:
    return e.apply("atan2", call.widened(y), call.widened(x))
