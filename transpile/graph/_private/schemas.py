"""Operator overloads and their schemas."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
from torch._decomp import get_decompositions as get_decompositions
from torch._library.utils import is_impure
from torch._ops import OpOverload, OpOverloadPacket
from torch.fx import Node

Overload = OpOverload
Packet = OpOverloadPacket

CONTROL_FLOW = ("cond", "invoke_subgraph", "while_loop")
"""The higher-order operators that do nothing but run their subgraphs."""


class Schema(NamedTuple):
    namespace: str
    name: str
    tags: frozenset[torch.Tag]
    parameters: tuple[str, ...]
    defaults: dict[str, Any]
    written: tuple[str, ...]
    is_view: bool
    has_result: bool


def schema_of(target: object) -> Schema | None:
    return _schema(target) if isinstance(target, Overload) else None


@functools.cache
def _schema(target: Any) -> Schema:
    schema = target._schema
    return Schema(
        namespace=target.namespace,
        name=target.overloadpacket.__name__,
        tags=frozenset(target.tags),
        parameters=tuple(one.name for one in schema.arguments),
        defaults={a.name: a.default_value for a in schema.arguments if a.has_default_value()},
        written=tuple(a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write),
        is_view=target.is_view,
        has_result=bool(schema.returns),
    )


def aten_name(node: Node) -> str:
    """Such as "add", for a call of any overload from ATen or prims. Otherwise empty."""
    schema = schema_of(node.target)
    return schema.name if schema and schema.namespace in ("aten", "prims") else ""


def overloads_of(packet: Packet) -> list[Overload]:
    """Leaves out the overloads that only TorchScript has, such as `add` of two lists."""
    found = [getattr(packet, name) for name in packet.overloads()]
    return [op for op in found if torch._C._dispatch_has_kernel(op.name())] or found


def arguments_of(node: Node) -> dict[str, Any]:
    """By name, with the defaults. Empty unless the node calls an operator."""
    if (schema := schema_of(node.target)) is None:
        return {}
    return {
        **schema.defaults,
        **dict(zip(schema.parameters, node.args, strict=False)),
        **node.kwargs,
    }


def has_effect(target: Any) -> bool:
    """Random draws aside."""
    return is_impure(target, impure_random=False)


def higher_order_name(target: object) -> str | None:
    return target.name() if isinstance(target, torch._ops.HigherOrderOperator) else None
