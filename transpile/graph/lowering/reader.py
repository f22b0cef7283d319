"""Reads one functional graph into slots and instructions."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, Literal

import torch
from torch.fx import GraphModule, Node

from transpile.graph._private.schemas import higher_order_name, schema_of
from transpile.graph.lowering.extents import InputSizes
from transpile.graph.lowering.locations import Locations
from transpile.graph.lowering.opset import identify
from transpile.graph.lowering.program import (
    Instruction,
    LoweredProgram,
    Port,
    Slot,
    SlotType,
    slots_in,
)
from transpile.graph.operators.extensions import extension_of

_NUMBERS: dict[Any, torch.dtype] = {
    (bool, torch.SymBool): torch.bool,
    (int, torch.SymInt): torch.int64,
    (float, torch.SymFloat): torch.float64,
}


class Reader:
    def __init__(
        self, module: GraphModule, sizes: InputSizes, locations: Locations, place: str | None = None
    ) -> None:
        self._module, self._sizes, self._locations, self._place = module, sizes, locations, place
        self._types: list[SlotType] = []
        self._instructions: list[Instruction] = []
        self._values: dict[Node, Any] = {}

    def add_input(self, node: Node) -> Slot:
        slot = self._values[node] = self._new_slot(node.meta.get("val"))
        return slot

    def fix_input(self, node: Node, value: object) -> None:
        self._values[node] = value

    def read(self) -> Sequence[Any]:
        """Returns the graph's outputs: slots, and the constants among them."""
        for node in self._module.graph.nodes:
            if node.op == "get_attr":
                self._values[node] = self._attribute(node)
            elif node.target is operator.getitem and self._is_item(node):
                whole, index = self._resolved(node.args)
                self._values[node] = whole[index]
            elif node.op not in ("placeholder", "output"):
                self._values[node] = self._call(node)
        outputs = self._resolved(self._module.graph.output_node().args[0])
        return outputs if isinstance(outputs, tuple) else (outputs,)

    def program(
        self, inputs: Sequence[Port], outputs: Sequence[Port], state: Mapping[str, torch.Tensor]
    ) -> LoweredProgram:
        parts = tuple(self._types), tuple(inputs), tuple(outputs), tuple(self._instructions)
        return LoweredProgram(*parts, MappingProxyType(dict(state)))

    def _is_item(self, node: Node) -> bool:
        whole, index = self._resolved(node.args)
        return isinstance(whole, tuple) and type(index) is int

    def _attribute(self, node: Node) -> object:
        found = operator.attrgetter(str(node.target))(self._module)
        return self._constant(found) if isinstance(found, torch.Tensor) else found

    def _constant(self, value: object) -> Any:
        return self._add("constant", "known", {"value": value}, value, self._place)

    def _call(self, node: Node) -> Any:
        target, args, example = node.target, node.args, _example(node)
        # Instructions are in order already, so the token that orders effects is left out.
        has_token = higher_order_name(target) == "with_effects"
        if has_token:
            target, args, example = args[1], args[2:], example[1:]  # type: ignore[assignment]
        location = self._locations.of(node) or self._place
        given = _by_name(target, args, node.kwargs)
        arguments = {name: self._resolved(value) for name, value in given.items()}
        modules = {name: item for name, item in arguments.items() if isinstance(item, GraphModule)}
        regions = tuple(self._region(module, location) for module in modules.values())
        arguments = {name: item for name, item in arguments.items() if name not in modules}
        name, is_known = identify(target, _number_dtype(example) is not None)
        kind: Any = "known" if is_known else "unsupported"
        if name.startswith("auto_functionalized"):
            name = str(arguments.pop("0"))
        elif extension := extension_of(target):
            name, kind = extension.name, "extension"
            arguments = {
                name: item
                for name, item in arguments.items()
                if name in extension.attributes or isinstance(item, Slot)
            }
        outputs = self._add(name, kind, arguments, example, location, regions)
        return (None, *outputs) if has_token else outputs

    def _add(
        self,
        name: str,
        kind: Literal["known", "extension", "unsupported"],
        arguments: dict[str, Any],
        example: object,
        location: str | None,
        regions: tuple[LoweredProgram, ...] = (),
    ) -> Any:
        outputs = self._new_slots(example)
        slots = tuple(slots_in(outputs))
        types = tuple(self._types[slot] for slot in slots)
        frozen = MappingProxyType(arguments)
        self._instructions.append(
            Instruction(name, kind, frozen, slots, types, location, regions, self._sizes)
        )
        return outputs

    def _region(self, module: GraphModule, place: str | None) -> LoweredProgram:
        inner = Reader(module, self._sizes, self._locations, place)
        placeholders = module.graph.find_nodes(op="placeholder")
        inputs = [Port("argument", node.name, inner.add_input(node)) for node in placeholders]
        results = [item for item in inner.read() if item is not None]
        slots = [item if isinstance(item, Slot) else inner._constant(item) for item in results]
        outputs = [Port("result", str(at), slot) for at, slot in enumerate(slots)]
        return inner.program(inputs, outputs, {})

    def _resolved(self, value: Any) -> Any:
        if isinstance(value, Node):
            return self._values[value]
        if isinstance(value, list | tuple):
            return tuple(self._resolved(item) for item in value)
        if isinstance(value, Mapping):
            return MappingProxyType({key: self._resolved(item) for key, item in value.items()})
        return value

    def _new_slots(self, example: object) -> Any:
        if isinstance(example, list | tuple):
            return tuple(self._new_slots(item) for item in example)
        return None if example is None else self._new_slot(example)

    def _new_slot(self, example: object) -> Slot:
        self._types.append(self._type(example))
        return Slot(len(self._types) - 1)

    def _type(self, example: object) -> SlotType:
        if not isinstance(example, torch.Tensor):
            dtype = _number_dtype(example)
            return SlotType(dtype, is_number=dtype is not None)
        if example.layout != torch.strided or example.is_nested:
            return SlotType(None)
        strides, offset = example.stride(), example.storage_offset()
        is_fixed = all(isinstance(number, int) for number in (*strides, offset))
        extents = tuple(map(self._sizes.extent, example.shape))
        layout = (strides, int(offset)) if is_fixed else None
        return SlotType(example.dtype, extents, _layout=layout)


def _example(node: Node) -> Any:
    """What the node gives. One that torch has no example for is opaque, if it is used at all."""
    example = node.meta.get("val")
    return object() if example is None and node.users else example


def _number_dtype(example: object) -> torch.dtype | None:
    return next((dtype for kinds, dtype in _NUMBERS.items() if isinstance(example, kinds)), None)


def _by_name(target: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    if (schema := schema_of(target)) is None:
        names = {
            "cond": ("predicate", "if_true", "if_false", "operands"),
            "while_loop": ("test", "body", "carried", "operands"),
        }.get(higher_order_name(target) or "", map(str, range(len(args))))
        return {**dict(zip(names, args, strict=False)), **kwargs}
    given = {**schema.defaults, **dict(zip(schema.parameters, args, strict=False)), **kwargs}
    return {name: given.get(name) for name in schema.parameters}
