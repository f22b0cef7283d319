"""Branches and loops. The checks inside a region leave it as extra results."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch

from transpile.graph.stablehlo import elements as e
from transpile.graph.stablehlo.builder import Value
from transpile.graph.stablehlo.call import Call, Check, Obstructed
from transpile.graph.stablehlo.layout import reshape

Region: TypeAlias = Callable[[Sequence[e.Operand], list[Check]], list[Value]]
"""Emits a region on these inputs. The list holds the checks so far, and gets the region's own."""

_FLAG = (torch.bool, ())


def cond(
    call: Call, arms: Sequence[Region], predicate: e.Operand, operands: Sequence[e.Operand]
) -> list[Value]:
    builder, blocks, inner = call.builder, [], []
    true = call.cast(True, torch.bool)
    for arm in arms:
        checks = list(call.checks)
        with builder.block() as block:
            block.results += _as_outputs(call, arm(operands, checks))
        blocks.append(block)
        inner.append(checks[len(call.checks) :])
    blocks[0].results += [*(check.holds for check in inner[0]), *[true] * len(inner[1])]
    blocks[1].results += [*[true] * len(inner[0]), *(check.holds for check in inner[1])]
    types = [(value.dtype, value.shape) for value in blocks[0].results]
    if not types:
        return []
    results = builder.many("if", [_flag(call, predicate)], types, regions=blocks)
    return _split(call, results, [*inner[0], *inner[1]])


def while_loop(
    call: Call,
    regions: Sequence[Region],
    carried: Sequence[e.Operand],
    operands: Sequence[e.Operand],
) -> list[Value]:
    """Stops at a failed check, even an earlier one, since the loop may rely on it to end."""
    test, body = regions
    builder, start = call.builder, _as_outputs(call, carried)
    goes = _goes_on(call, test([*start, *operands], call.checks)[0], call.checks)
    checks: list[Check] = []
    with builder.block([_FLAG, *call.types]) as iteration:
        state = _as_outputs(call, body([*iteration.arguments[1:], *operands], checks))
        again = _goes_on(call, test([*state, *operands], checks)[0], checks)
        iteration.results += [again, *state, *(check.holds for check in checks)]
    iteration.arguments += [builder.fresh(*_FLAG) for _ in checks]
    types = [(value.dtype, value.shape) for value in iteration.arguments]
    with builder.block(types) as head:
        head.results.append(head.arguments[0])
    first = [goes, *start, *[call.cast(True, torch.bool)] * len(checks)]
    return _split(call, builder.many("while", first, types, regions=[head, iteration])[1:], checks)


def _flag(call: Call, x: e.Operand) -> Value:
    return reshape(call.cast(x, torch.bool), ())


def _goes_on(call: Call, wanted: Value, checks: Sequence[Check]) -> Value:
    return functools.reduce(e.both, (check.holds for check in checks), _flag(call, wanted))


def _as_outputs(call: Call, operands: Sequence[e.Operand]) -> list[Value]:
    values = [call.cast(x, dtype) for x, (dtype, _) in zip(operands, call.types, strict=True)]
    if [value.shape for value in values] != [shape for _, shape in call.types]:
        raise Obstructed("its regions differ in the sizes of their results")
    return values


def _split(call: Call, results: Sequence[Value], checks: Sequence[Check]) -> list[Value]:
    count = len(call.types)
    for check, holds in zip(checks, results[count:], strict=True):
        call.checks.append(dataclasses.replace(check, holds=holds))
    return list(results[:count])
