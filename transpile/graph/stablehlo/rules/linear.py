"""Matrix products, convolutions and distances."""

from __future__ import annotations

import math
from collections.abc import Sequence

from transpile.graph.stablehlo import elements as e
from transpile.graph.stablehlo import layout
from transpile.graph.stablehlo.builder import Value
from transpile.graph.stablehlo.call import Call, emits
from transpile.graph.stablehlo.elements import Operand
from transpile.graph.stablehlo.layout import broadcast, reshape
from transpile.graph.stablehlo.rules.arithmetic import pow_, scaled
from transpile.graph.stablehlo.syntax import array, pairs

# By default an accelerator may multiply float32 in fewer bits.
_PRECISION = "[#stablehlo<precision HIGHEST>, #stablehlo<precision HIGHEST>]"


def per_axis(numbers: Sequence[int], count: int) -> Sequence[int]:
    """One number stands for all axes."""
    return list(numbers) * count if len(numbers) == 1 else numbers


@emits("mm bmm _int_mm")
def matmul(call: Call, x: Value, y: Value) -> Value:
    x, y, batch = call.widened(x), call.widened(y), list(range(x.rank - 2))
    numbers = (
        f"lhs_batching_dimensions = {batch}, rhs_batching_dimensions = {batch}, "
        f"lhs_contracting_dimensions = [{x.rank - 1}], rhs_contracting_dimensions = [{x.rank - 2}]"
    )
    return call.builder.one(
        "dot_general",
        [x, y],
        x.dtype,
        call.shape,
        dot_dimension_numbers=f"#stablehlo.dot<{numbers}>",
        precision_config=_PRECISION,
    )


@emits("addmm")
def addmm(call: Call, bias: Value, x: Value, y: Value, beta: Operand, alpha: Operand) -> Value:
    product = matmul(call, x, y)
    product = product if alpha == 1 else e.multiply(product, call.widened(alpha))
    term = scaled(call, bias, beta)
    if isinstance(beta, Value):
        term = e.select(e.equal(beta, 0), 0, term)
    return product if beta == 0 else e.add(product, term)  # At zero, even NaN is ignored.


@emits("convolution")
def convolution(
    call: Call,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Value:
    x, weight, count = call.widened(x), call.widened(weight), x.rank - 2
    stride, dilation, spread = per_axis(stride, count), per_axis(dilation, count), [1] * count
    edges = [(amount, amount) for amount in per_axis(padding, count)]
    if transposed:
        weight = _mirrored(weight, groups)
        stride, spread = spread, list(stride)
        extras = per_axis(output_padding, count)
        for axis, (amount, _) in enumerate(edges):
            full = dilation[axis] * (weight.shape[axis + 2] - 1) - amount
            edges[axis] = (full, full + extras[axis])
    axes = ", ".join(map(str, range(count)))
    result = call.builder.one(
        "convolution",
        [x, weight],
        x.dtype,
        call.shape,
        dimension_numbers=f"#stablehlo.conv<[b, f, {axes}]x[o, i, {axes}]->[b, f, {axes}]>",
        window_strides=array(stride),
        padding=pairs(edges),
        lhs_dilation=array(spread),
        rhs_dilation=array(dilation),
        feature_group_count=f"{groups} : i64",
        batch_group_count="1 : i64",
        precision_config=_PRECISION,
    )
    return result if bias is None else e.add(result, broadcast(call.widened(bias), call.shape, [1]))


@emits("_cdist_forward")
def cdist(call: Call, x: Value, y: Value, p: float) -> Value:
    rows = reshape(call.widened(x), (*x.shape[:-1], 1, x.shape[-1]))
    columns = reshape(call.widened(y), (*y.shape[:-2], 1, *y.shape[-2:]))
    gaps = e.apply("abs", e.subtract(rows, columns))
    last = [gaps.rank - 1]
    if p == 0:
        return e.total(e.minimum(e.apply("ceil", gaps), 1), last)
    if p == math.inf:
        return e.reduce(gaps, 0, last, e.maximum)
    return pow_(call, e.total(pow_(call, gaps, p), last), 1 / p)


def _mirrored(weight: Value, groups: int) -> Value:
    """The kernel of the ordinary convolution that equals a transposed one."""
    inputs, outputs, *sizes = weight.shape
    swapped = layout.move(reshape(weight, (groups, inputs // groups, outputs, *sizes)), 2, 1, 1)
    kernel = reshape(swapped, (groups * outputs, inputs // groups, *sizes))
    return layout.reverse(kernel, range(2, kernel.rank))
