"""The read-only program that `lower` returns."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Literal

import torch

from transpile.graph.lowering.errors import (
    MissingOutputError,
    NonStaticExtentError,
    UnevaluableExtentError,
)
from transpile.graph.lowering.extents import Extent, InputShapes, InputSizes


class Slot(int):
    """A slot's number. Its type tells it from a plain number among an instruction's arguments."""

    __slots__ = ()

    def __repr__(self) -> str:
        return f"%{int(self)}"


def slots_in(value: object) -> Iterator[Slot]:
    if isinstance(value, Slot):
        yield value
    elif isinstance(value, tuple | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from slots_in(item)


@dataclass(frozen=True)
class SlotType:
    dtype: torch.dtype | None
    """None for what is neither a dense tensor nor a number."""
    extents: tuple[Extent, ...] = ()
    is_number: bool = False
    """A Python number that is known only at run time, as `item()` gives."""
    # The strides and the storage offset when traced, which give `as_strided` its meaning.
    _layout: tuple[tuple[int, ...], int] | None = field(default=None, repr=False, compare=False)

    def __str__(self) -> str:
        name = "object" if self.dtype is None else str(self.dtype).removeprefix("torch.")
        if self.is_number or self.dtype is None:
            return name
        return f"{name}[{', '.join(map(str, self.extents))}]"


@dataclass(frozen=True)
class Port:
    """An input or an output. An output that is no "result" is the new value of that input."""

    kind: Literal["argument", "parameter", "buffer", "constant", "result"]
    name: str
    slot: Slot


@dataclass(frozen=True, eq=False)
class Instruction:
    name: str
    kind: Literal["known", "extension", "unsupported"]
    arguments: Mapping[str, object]
    """By name, in the operator's order, with defaults. A list is a tuple, a tensor a `Slot`."""
    output_slots: tuple[Slot, ...]
    output_types: tuple[SlotType, ...]
    location: str | None
    """As `file:line`."""
    regions: tuple[LoweredProgram, ...]
    """The arms of a `cond`; the test and the body of a `while_loop`. Each has its own slots."""
    _sizes: InputSizes = field(repr=False)

    @property
    def input_slots(self) -> tuple[Slot, ...]:
        return tuple(slots_in(self.arguments))

    @property
    def attributes(self) -> Mapping[str, object]:
        """The arguments that hold no slot."""
        items = self.arguments.items()
        return MappingProxyType({name: item for name, item in items if not [*slots_in(item)]})

    def static_shape(
        self, output: int = 0, input_shapes: InputShapes | None = None
    ) -> tuple[int, ...]:
        """An output's shape. An expression needs the shapes of the program's arguments, by name."""
        values = self._sizes.bind(input_shapes or {})
        if not 0 <= output < len(self.output_types):
            reason = f"the instruction has {len(self.output_types)} output(s)"
            raise MissingOutputError(self.name, output, None, reason)
        if self.output_types[output].dtype is None:
            raise MissingOutputError(self.name, output, None, "it is not a dense tensor")
        shape = []
        for axis, extent in enumerate(self.output_types[output].extents):
            if extent.kind != "exact":
                bound = "has no known bound" if extent.size is None else f"is at most {extent.size}"
                reason = f"the extent depends on data, and {bound}"
                raise NonStaticExtentError(self.name, output, axis, reason)
            size = self._sizes.evaluate(extent, values)
            if size is None:
                reason = f"the extent is {extent}, which `input_shapes` does not settle"
                raise UnevaluableExtentError(self.name, output, axis, reason)
            shape.append(size)
        return tuple(shape)

    def __str__(self) -> str:
        outputs = zip(self.output_slots, self.output_types, strict=True)
        left = ", ".join(f"{slot!r}: {kind}" for slot, kind in outputs)
        arguments = ", ".join(f"{name}={value!r}" for name, value in self.arguments.items())
        note = "" if self.kind == "known" else f"  # {self.kind}"
        lines = [f"{left}{' = ' if left else ''}{self.name}({arguments}){note}"]
        for region in self.regions:
            lines += [f"    {line}" for line in str(region).splitlines()]
        return "\n".join(lines)


@dataclass(frozen=True, eq=False)
class LoweredProgram:
    """Each slot is written once, by an input or an instruction, before any reads it."""

    slot_types: tuple[SlotType, ...]
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    instructions: tuple[Instruction, ...]
    state: Mapping[str, torch.Tensor] = field(repr=False)
    """The program's own parameters, buffers and constants, by the names of their inputs."""

    @property
    def slot_count(self) -> int:
        return len(self.slot_types)

    @property
    def input_slots(self) -> tuple[Slot, ...]:
        return tuple(port.slot for port in self.inputs)

    @property
    def output_slots(self) -> tuple[Slot, ...]:
        return tuple(port.slot for port in self.outputs)

    def __str__(self) -> str:
        inputs = [f"{p.slot!r}: {self.slot_types[p.slot]} = {p.kind} {p.name}" for p in self.inputs]
        outputs = [f"{port.kind} {port.name} = {port.slot!r}" for port in self.outputs]
        return "\n".join([*inputs, *map(str, self.instructions), *outputs])
