"""Tensors from nothing, copies and casts."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from transpile.graph.stablehlo import elements as e
from transpile.graph.stablehlo.builder import Value
from transpile.graph.stablehlo.call import Call, emits
from transpile.graph.stablehlo.elements import Operand
from transpile.graph.stablehlo.layout import broadcast, iota, reshape


@emits("full full_like fill.Scalar")
@emits("empty.memory_format empty_strided empty_permuted", filler=0)
def full(call: Call, like: Value | Sequence[Operand], filler: Operand) -> Value:
    return broadcast(call.stored(filler), call.shape)


@emits("scalar_tensor")
def scalar_tensor(call: Call, number: Operand) -> Value:
    return call.stored(number)


@emits("arange.start_step")
def arange(call: Call, start: Operand, end: Operand, step: Operand) -> Value:
    # torch counts in 64 bits whatever the result's dtype, so that errors do not build up.
    is_whole = not call.dtype.is_floating_point or not e.promoted(start, step).is_floating_point
    dtype = torch.int64 if is_whole else torch.float64
    steps = e.convert(iota(call.builder, call.shape), dtype)
    steps = steps if step == 1 else e.multiply(steps, call.cast(step, dtype))
    return steps if start == 0 else e.add(steps, call.cast(start, dtype))


@emits("_to_copy alias clone lift_fresh_copy")
@emits("convert_element_type", "prims")
def same(call: Call, x: Operand) -> Value:
    return call.cast(x)


@emits("copy")
def copy(call: Call, into: Value, source: Operand) -> Value:
    source = call.cast(source)
    extra = max(source.rank - into.rank, 0)
    return broadcast(reshape(source, source.shape[extra:]), call.shape)
