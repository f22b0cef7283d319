"""Makes a graph with a repair round its 16-bit values as eager mode does.

Inductor keeps such intermediates in float32, where they do not overflow. A break stored those that
crossed it, and a frame that torch left uncompiled stored them all. Without that,
`if isinf(h).any():` would miss the very overflow that it is there for.
"""

from __future__ import annotations

import functools

import torch
from torch.fx import GraphModule, Node

from transpile.runtime._private import backends, breaks, nodes, releases, surroundings, terms
from transpile.runtime._private.terms import Operation, Term
from transpile.runtime._private.trace import Trace
from transpile.runtime._refusal import Refusal

_NARROW = (torch.float16, torch.bfloat16)
_SCALINGS = {"div", "divide", "imul", "itruediv", "mul", "multiply", "true_divide", "truediv"}


def watch(trace: Trace) -> None:
    """For a graph that has lost a break."""
    if trace.is_first("rounding") and not surroundings.is_exporting(trace):
        # Other steps hold lists of nodes, which would lack the new ones.
        breaks.last_of_all(trace, functools.partial(_finish, trace))


def is_narrow(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype in _NARROW


def in_float32(operation: Operation) -> Operation:
    """For an operation on a 16-bit tensor and a wider 0-d one, which must not be rounded."""
    replay = operation.replay()
    wide = operation.with_terms(lambda term: term.float() if is_narrow(term.example) else term)
    if any(call.written for call in replay.calls or []):
        return Operation.call("copy_", operation.args[0], wide.add())
    return Operation.call("to", wide.add(), replay.result.dtype)


def _finish(trace: Trace, module: GraphModule) -> None:
    narrow = [node for node in nodes.of_all_graphs(module) if is_narrow(nodes.example(node))]
    if not narrow:
        return
    is_inductor = backends.inductor_option(trace, "emulate_precision_casts") is not None
    may_overflow = any(t.is_cpu and t.dtype == torch.float16 for t in nodes.tensors_of(narrow))
    if is_inductor and may_overflow and not releases.ROUNDS_ON_THE_CPU:
        reason = "in this torch, Inductor would miss an overflow of float16 on the CPU"
        breaks.take_back_all(trace, Refusal(reason))
    backends.set_inductor_options(trace, emulate_precision_casts=True)
    for node in filter(_keeps_its_factor_wide, narrow):
        _widen(node)
    for part in nodes.graph_modules(module):
        part.recompile()


def _keeps_its_factor_wide(node: Node) -> bool:
    """Eager kernels read a 0-d factor on the CPU as a number, and Inductor would now round it."""
    if not nodes.is_call(node) or nodes.name_of(node).strip("_") not in _SCALINGS or node.kwargs:
        return False
    first, second = (nodes.example(a) if isinstance(a, Node) else None for a in node.args)
    if second is not None and is_narrow(second) and not second.is_cpu:
        first, second = second, first
    is_number = isinstance(second, torch.Tensor) and second.dim() == 0 and second.is_cpu
    return is_narrow(first) and is_number and not is_narrow(second)


def _widen(node: Node) -> None:
    operands: tuple[Term, ...] = torch.fx.map_arg(node.args, terms.of)
    with node.graph.inserting_before(node):
        last = in_float32(Operation(node.target, operands, {})).with_terms(lambda term: term.node)
    node.op, node.target, node.args = last.kind, last.target, last.args
