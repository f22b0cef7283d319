"""Walks a lowered program, and writes each instruction by its rule.

It goes on past an obstacle, so that one error can list them all. A value that has no static type
is None, and what follows from it is not reported again.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx.node import map_aggregate

from transpile.graph.lowering.errors import Obstacle, UnsupportedProgramError
from transpile.graph.lowering.program import Instruction, LoweredProgram, Slot, SlotType, slots_in
from transpile.graph.stablehlo import control
from transpile.graph.stablehlo.builder import Builder, Value
from transpile.graph.stablehlo.call import RULES, Call, Check, Obstructed
from transpile.graph.stablehlo.elements import as_value
from transpile.graph.stablehlo.layout import broadcast
from transpile.graph.stablehlo.obstacles import about_operator, about_type, static_type
from transpile.graph.stablehlo.rules.complex_fft import takes_complex

_CONTROL: dict[str, Any] = {"cond": control.cond, "while_loop": control.while_loop}


def emit(program: LoweredProgram) -> tuple[str, list[Check]]:
    """The text, whose function returns the program's outputs and then a flag for each check."""
    emitter = _Emitter()
    main, checks = emitter.builder.main, list[Check]()
    inputs = []
    for port in program.inputs:
        given = program.slot_types[port.slot]
        inputs.append(emitter.stand_in(given))
        if inputs[-1] is None or given.is_number:
            dynamic = "it is a dynamic number; pass a tensor, or export without dynamic_shapes"
            reason = dynamic if given.is_number else about_type(given)
            emitter.obstacles.append(Obstacle(f"{port.kind} {port.name}", reason, None))
    outputs = emitter.walk(program, inputs, checks)
    if emitter.obstacles:
        raise UnsupportedProgramError(emitter.obstacles)
    main.arguments += [value for value in inputs if value is not None]
    main.results += [*outputs, *(check.holds for check in checks)]
    return emitter.builder.text(), checks


class _Emitter:
    def __init__(self) -> None:
        self.builder = Builder()
        self.obstacles: list[Obstacle] = []
        self._reported: set[Instruction] = set()

    def stand_in(self, given: SlotType) -> Value | None:
        found = static_type(given)
        return None if found is None else self.builder.fresh(*found)

    def walk(
        self, program: LoweredProgram, inputs: Sequence[Any], checks: list[Check]
    ) -> list[Any]:
        values: dict[int, Value | None] = {}

        def store(slots: Sequence[Slot], results: Sequence[Any]) -> None:
            for slot, result in zip(slots, results, strict=True):
                given = program.slot_types[slot]
                if result is not None and given.dtype is not None:
                    result = as_value(self.builder, result, given.dtype)
                    result = dataclasses.replace(result, is_number=given.is_number)
                values[slot] = result

        store(program.input_slots, inputs)
        read = {slot for each in program.instructions for slot in each.input_slots}
        read.update(program.output_slots)
        for instruction in program.instructions:
            call = Call(
                self.builder,
                [found for found in map(static_type, instruction.output_types) if found],
                [slot in read for slot in instruction.output_slots],
                [program.slot_types[slot] for slot in instruction.input_slots],
                instruction.location,
                checks,
            )
            try:
                results = self._emit(instruction, call, values)
            except Obstructed as error:
                self._pass_over(instruction, str(error))
                results = [self.stand_in(given) for given in instruction.output_types]
            store(instruction.output_slots, results)
        return [values[slot] for slot in program.output_slots]

    def _pass_over(self, instruction: Instruction, reason: str) -> None:
        if instruction in self._reported:  # The test of a loop is emitted twice.
            return
        self._reported.add(instruction)
        if reason:
            self.obstacles.append(Obstacle(instruction.name, reason, instruction.location))
        for region in instruction.regions:
            self.walk(region, [self.stand_in(region.slot_types[s]) for s in region.input_slots], [])

    def _emit(self, instruction: Instruction, call: Call, values: dict[int, Any]) -> Sequence[Any]:
        name = instruction.name
        is_sound = all(values[slot] is not None for slot in instruction.input_slots)
        is_control = instruction.kind == "known" and name in (*_CONTROL, "constant")
        if not is_control and (instruction.kind == "extension" or name not in RULES):
            is_size = name.startswith("aten.sym_") and not is_sound
            raise Obstructed("" if is_size else about_operator(instruction))
        if not is_sound:
            raise Obstructed("")
        for given in instruction.output_types:
            if static_type(given) is None:
                is_new = all(extent.expression is None for extent in given.extents)
                raise Obstructed(about_type(given) if is_new else "")
        slotted: Any = tuple(instruction.arguments.values())
        arguments = map_aggregate(slotted, lambda x: values[x] if isinstance(x, Slot) else x)
        if name == "constant":
            (value,) = arguments
            return [self.builder.literal(value.cpu()) if torch.is_tensor(value) else value]
        if is_control:
            regions = [functools.partial(self._region, each) for each in instruction.regions]
            return _CONTROL[name](call, regions, *arguments)  # type: ignore[no-any-return]
        if call.types and not any(math.prod(shape) for _, shape in call.types):
            return [broadcast(call.cast(0, dtype), shape) for dtype, shape in call.types]
        return _by_rule(instruction, call, arguments, values)

    def _region(
        self, region: LoweredProgram, inputs: Sequence[Any], checks: list[Check]
    ) -> list[Value]:
        results = self.walk(region, inputs, checks)
        if any(result is None for result in results):
            raise Obstructed("")
        return results


def _by_rule(
    instruction: Instruction, call: Call, arguments: Sequence[Any], values: dict[int, Any]
) -> Sequence[Any]:
    rule = RULES[instruction.name]
    for (name, given), allowed in zip(
        instruction.arguments.items(), rule.takes_numbers, strict=False
    ):
        if not allowed and any(values[slot].is_number for slot in slots_in(given)):
            raise Obstructed(f"its argument `{name}` must be known before the program runs")
    if instruction.name.startswith("number.") and any(map(_is_beyond_64_bits, arguments)):
        raise Obstructed("it takes an integer that does not fit in 64 bits")
    dtypes = [given.dtype for given in (*call.input_types, *instruction.output_types)]
    has_complex = any(isinstance(argument, complex) for argument in arguments)
    has_complex |= any(dtype is not None and dtype.is_complex for dtype in dtypes)
    if has_complex and not takes_complex(instruction.name):
        raise Obstructed("it has no StableHLO form for complex numbers; use torch.view_as_real")
    result = rule.function(call, *arguments[: len(rule.takes_numbers)])
    results = [] if result is None else [result] if isinstance(result, Value) else result
    for value, (_, shape) in zip(results, call.types, strict=True):
        if value is not None and value.shape != shape:
            raise Obstructed(f"its rule gave shape {value.shape}, where torch has {shape}")
    return results


def _is_beyond_64_bits(argument: object) -> bool:
    return isinstance(argument, int) and not -(2**63) <= argument < 2**63
