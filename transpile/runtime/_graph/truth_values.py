"""The truth of a condition, as a tensor."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import guard_or_false

from transpile.runtime._devices import syncs
from transpile.runtime._graph import traced_numbers
from transpile.runtime._private import nodes, surroundings, values
from transpile.runtime._private.trace import Trace
from transpile.runtime._private.values import Value
from transpile.runtime._prologue import slicing
from transpile.runtime._refusal import Refusal
from transpile.runtime._stand_ins import Number, carried_in, optional_in

_SAME_VALUE = {"clone", "detach", "reshape", "squeeze"}
_MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}


def depends_on_tensor(condition: Value) -> bool:
    is_number = isinstance(carried_in(condition), Number)
    return values.is_tensor(condition) or is_number or surroundings.is_exported_unknown(condition)


def truth_of(trace: Trace, condition: Value, is_read: bool = True) -> Value:
    """A new 0-d boolean tensor, which later writes to `condition` do not reach.

    `is_read` says whether the original brings a tensor to the host for this.
    """
    if isinstance(number := carried_in(condition), Number):
        return trace.emit(torch.ne, trace.value(traced_numbers.truth(number)), 0)
    if optional := optional_in(condition):  # its carrier has the truth of its default
        condition = trace.value(optional.carrier)
    if values.is_symbol(condition):
        is_flag = isinstance(values.example(condition), torch.SymBool)
        truth = condition if is_flag else trace.emit(operator.ne, condition, 0)
        condition = trace.emit(torch.scalar_tensor, truth, dtype=torch.bool, device="cpu")
    if not values.is_plain_tensor(condition):
        raise Refusal("the condition is of a tensor subclass")
    if is_read and not is_compound(trace, condition):
        syncs.note_read(trace, values.node_of(condition))
    if values.example(condition).dim():
        condition = trace.emit("reshape", condition, ())
    return trace.emit(torch.ne, condition, 0)


def static_truth(trace: Trace, value: Value) -> bool:
    """For a value that depends on no tensor. Dynamo guards on the answer."""
    truth = trace.call(bool, value)
    known = values.example(truth) if values.is_symbol(truth) else values.as_immutable(truth)
    if known is values.ABSENT:
        raise Refusal("the truth of an operand is not known while tracing")
    return bool(known)


def as_compound(trace: Trace, predicate: Value) -> Value:
    if values.is_tensor(predicate):
        trace.shared("compound", set[Node]).add(values.node_of(predicate))
    return predicate


def is_compound(trace: Trace, condition: Value) -> bool:
    """Whether the original asked a tensor for its truth on the way to `condition`."""
    return values.node_of(condition) in trace.shared("compound", set[Node])


def known_truth(trace: Trace, predicate: Value) -> bool | None:
    """The value of a result of `truth_of`, if it is the same on every call."""
    node = values.node_of(predicate)
    constant = slicing.constant_value(trace, node)
    return _truth_of_draw(trace, node.all_input_nodes[0]) if constant is None else bool(constant)


def _truth_of_draw(trace: Trace, node: Node) -> bool | None:
    """A uniform draw lies in [0, 1), so it is never below a rate of 0."""
    node = _origin_of(node)
    name = nodes.name_of(node)
    if not nodes.is_call(node) or name not in _MIRRORED or len(node.args) != 2 or node.kwargs:
        return None
    draw, rate = node.args
    if _is_draw(rate):
        draw, rate, name = rate, draw, _MIRRORED[name]
    if not (_is_draw(draw) and _is_unwritten(nodes.example(node))):
        return None
    if isinstance(rate, Node):
        constant = slicing.constant_value(trace, rate)
        rate = nodes.example(rate) if constant is None else constant.item()
    if not isinstance(rate, int | float | torch.SymFloat):
        return None
    # The draw may be exactly 0, and never 1.
    low_test = operator.le if name in ("lt", "ge") else operator.lt
    if guard_or_false(low_test(rate, 0)):
        return name in ("gt", "ge")
    return name in ("lt", "le") if guard_or_false(rate >= 1) else None


def _is_draw(value: Any) -> bool:
    node = _origin_of(value) if isinstance(value, Node) else None
    return bool(node and node.target is torch.rand and _is_unwritten(nodes.example(node)))


def _origin_of(node: Node) -> Node:
    while nodes.is_call(node) and node.all_input_nodes and _is_unwritten(nodes.example(node)):
        name, source = nodes.name_of(node), node.all_input_nodes[0]
        dtypes = (nodes.example(node).dtype, getattr(nodes.example(source), "dtype", None))
        is_widened = name == "to" and dtypes[0] in (torch.float64, dtypes[1])
        if not (name in _SAME_VALUE or is_widened) or not torch.is_tensor(nodes.example(source)):
            break
        node = source
    return node


def _is_unwritten(value: object) -> bool:
    return isinstance(value, torch.Tensor) and not nodes.version(value)
