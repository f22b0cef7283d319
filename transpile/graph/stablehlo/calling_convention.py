"""Maps the model's arguments and results to the flat tensors of the emitted function."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind

from transpile.graph.lowering.program import LoweredProgram, Port
from transpile.runtime._private.nodes import of_all_graphs


class Convention:
    def __init__(
        self, exported: ExportedProgram, program: LoweredProgram, original: ExportedProgram
    ) -> None:
        """`exported` is `original` decomposed."""
        signature, self._program = exported.graph_signature, program
        self._in_spec, self._out_spec = exported.call_spec
        self._arguments = [s.arg for s in signature.input_specs if s.kind is InputKind.USER_INPUT]
        self._results = [s.arg for s in signature.output_specs if s.kind is OutputKind.USER_OUTPUT]
        self._places = {(port.kind, port.name): at for at, port in enumerate(program.inputs)}
        self._sees_strides, self._sees_offsets = _sees_memory(original)

    def inputs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
        try:
            leaves = self._in_spec.flatten_up_to((args, kwargs))
        except ValueError as error:
            names = ", ".join(argument.name for argument in self._arguments)
            raise TypeError(
                f"pass the arguments ({names}) by position and by keyword as they were exported: "
                f"{error}"
            ) from None
        given = {}
        for argument, leaf in zip(self._arguments, leaves, strict=True):
            if isinstance(argument, ConstantArgument):
                _check_constant(argument, leaf)
            given[argument.name] = leaf
        program = self._program
        tensors = [
            (given if p.kind == "argument" else program.state)[p.name] for p in program.inputs
        ]
        for port, tensor in zip(program.inputs, tensors, strict=True):
            self._check_tensor(port, tensor)
            self._check_layout(port, tensor)
        self._check_overlap(tensors)
        return tensors

    def finish(self, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> Any:
        """Makes the program's writes, and returns its results as the model does."""
        leaves: list[Any] = [getattr(result, "value", None) for result in self._results]
        for port, tensor in zip(self._program.outputs, outputs, strict=True):
            if port.kind == "result":
                is_number = self._program.slot_types[port.slot].is_number
                leaves[int(port.name)] = tensor.item() if is_number else tensor
            else:
                with torch.no_grad():
                    inputs[self._places[port.kind, port.name]].copy_(tensor)
        return self._out_spec.unflatten(leaves)

    def _check_tensor(self, port: Port, tensor: object) -> None:
        wanted = self._program.slot_types[port.slot]
        if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided:
            found = tensor.layout if isinstance(tensor, torch.Tensor) else type(tensor).__name__
            raise TypeError(f"{port.kind} {port.name} must be a dense tensor, not {found}")
        if tensor.dtype != wanted.dtype or tensor.shape != tuple(e.size for e in wanted.extents):
            found = f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
            raise ValueError(f"{port.kind} {port.name} was exported as {wanted}, but is {found}")
        if tensor.is_meta:
            raise ValueError(f"{port.kind} {port.name} is on the meta device, and has no values")

    def _check_layout(self, port: Port, tensor: torch.Tensor) -> None:
        """The text has no strides, so it does what `as_strided` did with those of the export."""
        known = self._program.slot_types[port.slot]._layout
        if not self._sees_strides or known is None or not tensor.numel():
            return
        strides, offset = known
        steps = zip(tensor.shape, tensor.stride(), strides, strict=True)
        is_moved = self._sees_offsets and tensor.storage_offset() != offset
        if is_moved or any(size > 1 and found != wanted for size, found, wanted in steps):
            raise ValueError(
                f"the model calls as_strided, so {port.kind} {port.name} must lie in memory as it "
                f"was exported: with strides {tuple(strides)}, at offset {offset}"
            )

    def _check_overlap(self, tensors: Sequence[torch.Tensor]) -> None:
        """The program takes it that a write to one input changes no other."""
        ports = self._program.inputs
        for written in (port for port in self._program.outputs if port.kind != "result"):
            place = self._places[written.kind, written.name]
            own = _addresses(tensors[place])
            for at, (port, tensor) in enumerate(zip(ports, tensors, strict=True)):
                if at == place or "argument" not in (port.kind, written.kind):
                    continue
                other = _addresses(tensor)
                if max(own.start, other.start) < min(own.stop, other.stop):
                    raise ValueError(
                        f"the program writes to {written.name}, which shares memory with "
                        f"{port.name}; pass a clone"
                    )


def _sees_memory(program: ExportedProgram) -> tuple[bool, bool]:
    """Whether the model's results may depend on its inputs' strides, and on their offsets."""
    nodes = of_all_graphs(program.graph_module)
    calls = [node for node in nodes if str(node.target).startswith("aten.as_strided")]
    offsets = (
        given
        for node in calls
        for given in (*node.args[3:], node.kwargs.get("storage_offset"))
        if not isinstance(given, Sequence | None)
    )
    return bool(calls), next(offsets, None) is not None


def _check_constant(argument: ConstantArgument, given: object) -> None:
    # As text, 1 differs from 1.0 and 0.0 from -0.0, and NaN equals itself.
    if repr(given) != repr(argument.value):
        raise ValueError(
            f"argument {argument.name} was fixed at {argument.value!r} by the export, "
            f"but is {given!r}"
        )


def _addresses(tensor: torch.Tensor) -> range:
    if not tensor.numel():
        return range(0)
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return range(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size())
