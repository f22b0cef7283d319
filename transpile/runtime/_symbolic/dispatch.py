"""Sends each operation on a stand-in to its rewrite, and sees to it that no stand-in is left.

Whatever cannot be rewritten gives the sites behind it their breaks back, in a fresh trace.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from transpile.runtime._devices import gpu_floats, no_float64
from transpile.runtime._effects import eager_fallback, guards
from transpile.runtime._graph import node_tags, traced_numbers
from transpile.runtime._private import (
    backend_chain,
    breaks,
    hooks,
    nodes,
    surroundings,
    symbols,
    terms,
    values,
)
from transpile.runtime._private.backend_chain import Compiled, Stage
from transpile.runtime._private.terms import Operation
from transpile.runtime._private.trace import Trace
from transpile.runtime._private.values import Value
from transpile.runtime._prologue import slicing
from transpile.runtime._refusal import Refusal
from transpile.runtime._stand_ins import (
    DTYPES,
    Number,
    Sites,
    carried_by,
    carried_in,
    sites_of,
)
from transpile.runtime._symbolic import (
    arithmetic,
    growing_lists,
    mask_indexing,
    metadata_queries,
    operand_reads,
    row_operations,
    type_promotion,
)

_ASK_FOR_TYPE = (isinstance, type, hasattr, getattr, torch.is_tensor)
_CHECKS = {"_check", "_check_index", "_check_type", "_check_value", "_check_with"}
_MAKE_TENSORS = {"as_tensor", "full", "scalar_tensor", "tensor"}
_LEAVES = "leaves the graph as a float"


def begin(trace: Trace) -> None:
    """Must come before the first stand-in of a graph."""
    if trace.is_first("rewriting"):
        hooks.rewrite_operations(trace, _rewrite)
        hooks.replace_calls(trace, _replace_call)
        hooks.rewrite_operands(trace, "IS_OP", functools.partial(_refuse_identity, trace))
        symbols.watch_formatting(trace)
        breaks.when_complete(trace, functools.partial(_finish, trace), is_first=True)
        breaks.when_tracing_fails(trace, functools.partial(_give_up, trace))
        hooks.give_out_floats_despite_modes(trace)
        gpu_floats.watch(trace)
    growing_lists.begin(trace)


def check_surroundings(trace: Trace) -> None:
    if surroundings.is_in_transform(trace):
        raise Refusal("a value read from a tensor cannot be traced in `vmap`, `cond` or the like")
    eager_fallback.keep_handlers(trace)


@contextlib.contextmanager
def reading_operands(trace: Trace) -> Iterator[None]:
    """Inside, a tensor that is passed where a number is expected becomes a traced number."""
    begin(trace)
    readers = trace.shared("readers", list[breaks.Site])
    readers.append(breaks.site_of(trace))
    try:
        yield
    finally:
        readers.pop()


def _rewrite(trace: Trace, operation: Operation) -> Operation:
    sites = frozenset(trace.shared("readers", list[breaks.Site])[-1:])
    try:
        if mask_indexing.is_fill_by_flag(operation):
            return mask_indexing.fill_if(operation)
        if sites:
            operation = _with_operands_read(trace, operation, sites)
        carried = list(filter(None, map(carried_by, operation.terms)))
        sites = sites_of(operation)
        if not carried:
            return operation
        if not all(isinstance(each, Number) for each in carried):
            return row_operations.rewrite(trace, operation)
        # Dynamo gives a float out of a graph by way of a tensor.
        if surroundings.is_complete(trace) and (reason := _obstacle_to_leaving(trace, carried[0])):
            raise Refusal(reason)
        if surroundings.is_complete(trace) and not surroundings.is_exporting(trace):
            copy = carried[0].carrier.clone()  # its own would be on the CPU, and cost a sync
            copy.node.meta[_LEAVES] = True
            return Operation.call("detach", copy)
        if operation.name in _MAKE_TENSORS or any(map(terms.is_tensor, operation.terms)):
            return type_promotion.rewrite(trace, operation)
        return arithmetic.compute(trace, operation).stand_in()
    except breaks.RESTART:
        raise
    except Exception as error:
        if not sites:
            raise
        breaks.take_back(trace, sites, error)


def _refuse_identity(trace: Trace, pair: list[Value]) -> list[Value]:
    """Dynamo would take `flag is True` to be false, whatever the flag holds."""
    for number in filter(None, map(carried_in, filter(values.is_made_symbol, pair))):
        if all(values.type_of(value.realize()) in DTYPES for value in pair):
            breaks.take_back(trace, number.sites, Refusal("a traced number is compared with `is`"))
    metadata_queries.check_identity(trace, pair)
    return pair


def _replace_call(
    trace: Trace, function: Value, args: list[Value], kwargs: dict[str, Value]
) -> Value | None:
    """For the calls on a traced number that Dynamo answers without an operation of its kind."""
    number = next(filter(None, map(carried_in, filter(values.is_made_symbol, args[:2]))), None)
    if number is None or kwargs:
        return None
    real = values.as_object(function)
    with breaks.refusing(trace, number.sites):
        if any(real is asks for asks in _ASK_FOR_TYPE) and not number.has_one_type:
            raise Refusal("a number has another type on some calls, and the code asks for it")
        is_check = any(real is getattr(torch, name) for name in _CHECKS)
        if is_check and number.kind is bool and number.has_one_type:
            return guards.check_all(trace, function, args, trace.value(number.carrier))
    return None


def _with_operands_read(trace: Trace, operation: Operation, sites: Sites) -> Operation:
    while (operand := operand_reads.first_in(operation)) is not None:
        constant = slicing.constant_value(trace, operand.node)
        if constant is not None:
            number = constant.item()
        else:
            number = traced_numbers.read(trace, operand, sites).stand_in().add()
        operation = operand_reads.substituted(operation, operand, number)
    return operation


def _give_up(trace: Trace, _: BaseException) -> None:
    carried = filter(None, map(carried_by, trace.output.graph.nodes))
    if sites := frozenset().union(*(each.sites for each in carried)):
        breaks.take_back(trace, sites, Refusal("the code after it cannot be traced"))


def _finish(trace: Trace, module: GraphModule) -> None:
    stand_ins = list(filter(carried_by, module.graph.nodes))
    if not stand_ins:
        return
    for node in stand_ins:
        if reason := _obstacle(trace, node):
            breaks.take_back(trace, carried_by(node).sites, Refusal(reason))
    output = module.graph.output_node()
    results = nodes.results_of(module.graph)
    numbers = [position for position, result in enumerate(results) if carried_by(result)]
    for result in results:
        if any(_LEAVES in source.meta for source in result.all_input_nodes):
            node_tags.mark_as_read(
                result, functools.partial(torch.tensor, dtype=torch.float64, device="cpu")
            )
    if surroundings.is_exporting(trace) and not surroundings.is_traced_alone(trace):
        for node in (node for node in stand_ins if node.users):  # nothing runs after this graph
            node.op, node.target = "call_method", "item"
        stand_ins, numbers = list(filter(carried_by, stand_ins)), []
    for node in reversed(stand_ins):
        if node.users:
            with module.graph.inserting_before(output):
                copy = nodes.add(module.graph, torch.clone, node.all_input_nodes[0])
            output.replace_input_with(node, node_tags.mark_as_read(copy))
        module.graph.erase_node(node)
    module.recompile()
    if numbers and surroundings.is_exporting(trace):  # elsewhere they are read with the flags
        backend_chain.wrap(trace, Stage.EXPORTED_NUMBERS, functools.partial(_read_numbers, numbers))


def _obstacle(trace: Trace, node: Node) -> str | None:
    carried = carried_by(node)
    if not isinstance(carried, Number):
        is_assumed = nodes.is_assumed_about([carried.mask.size])
        return "masked rows leave the graph" if node.users or is_assumed else None
    is_used = any(user.op != "output" for user in node.users)
    if is_used or nodes.is_assumed_about([nodes.example(node)]):
        return "a number that was read from a tensor is needed in Python"
    return _obstacle_to_leaving(trace, carried) if node.users else None


def _obstacle_to_leaving(trace: Trace, number: Number) -> str | None:
    if surroundings.ends_in_break(trace):
        return "a number that was read from a tensor is needed at or after another graph break"
    if not number.has_one_type or number.estimate is not None:
        return "a number leaves the graph that has another type on some calls, or may be huge"
    if number.is_rounded:
        return str(no_float64.refusal(number.carrier.example.device))
    return None


def _read_numbers(positions: list[int], _: GraphModule, compiled: Compiled) -> Compiled:
    def run(*inputs: torch.Tensor) -> list[Any]:
        results = list(compiled(*inputs))
        for position in positions:
            results[position] = results[position].item()
        return results

    return run
