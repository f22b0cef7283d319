"""Assumptions about unbacked sizes: that one is above 1, bounds a slice, or is a whole number.

The graph asserts each, and a call that fails one runs in eager mode. Too many end the graph.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule

from transpile.live._dynamo import unbacked
from transpile.runtime._effects import eager_fallback
from transpile.runtime._private import (
    backend_chain,
    frame_graphs,
    hooks,
    nodes,
    surroundings,
    terms,
    values,
)
from transpile.runtime._private.backend_chain import Compiled, Stage
from transpile.runtime._private.terms import Operation
from transpile.runtime._private.trace import Trace
from transpile.runtime._private.values import Value
from transpile.runtime._stand_ins import carried_in

_BINCOUNTS = "bincount", torch.bincount
_VARIANCES = "std", "std_mean", "var", "var_mean"
_LARGEST_INT = 2.0**62
_COST_OF_A_MISS = 16
"""In calls that the graph completes. A miss wastes part of a call, and is not compiled."""
_MOST_MISSES = 8
"""Beyond those that other calls have made up for."""
TOO_MANY_MISSES = "too many calls have sizes that the graph is not for, and run in eager mode"


def begin(trace: Trace, give_up: Callable[[str], None]) -> None:
    unbacked.assume_several(trace, functools.partial(eager_fallback.require, trace))
    hooks.replace_calls(trace, _truncated)
    hooks.rewrite_operations(trace, _keep_rank)
    hooks.rewrite_operations(trace, _keep_bins)
    hooks.rewrite_operations(trace, _keep_bounds)
    hooks.rewrite_operations(trace, _keep_degrees_of_freedom)
    if not surroundings.break_is_fatal(trace):
        watch = functools.partial(_counting_misses, give_up, frame_graphs.discarder(trace))
        backend_chain.wrap(trace, Stage.GRAD_FN_NAMES, watch)


def squeezed_sizes(shape: Any, named: list[Any]) -> list[Any]:
    """The sizes that `squeeze` looks at, given its further arguments."""
    axes = [axis for one in named for axis in (one if isinstance(one, tuple | list) else [one])]
    is_known = (
        shape and axes and all(type(a) is int and -len(shape) <= a < len(shape) for a in axes)
    )
    return [shape[axis] for axis in axes] if is_known else list(shape)


def _truncated(trace: Trace, function: Value, args: list[Value], kwargs: object) -> Value | None:
    """`int(mask.float().sum())`. torch's algebra is sound on the int, and not on the float."""
    if not values.builtin_among(function, (int,)) or len(args) != 1 or kwargs:
        return None
    if carried_in(tensor := args[0].realize()):
        return None
    read = values.node_of(tensor) if values.is_symbol(tensor) else None
    if read and read.target == "item" and read is trace.newest_node():
        tensor = trace.value(terms.of(read.all_input_nodes[0]))
    if not values.is_plain_tensor(tensor):
        return None
    example = values.example(tensor)
    if not (example.is_floating_point() and unbacked.is_known(example.numel() == 1)):
        return None
    number = trace.term(tensor).detach().reshape(())
    fits = number.float().abs() < _LARGEST_INT  # false for NaN
    eager_fallback.run_eagerly_if(trace, ~fits)
    return trace.call(function, trace.value(torch.where(fits, number, 0).long()))


def _keep_rank(trace: Trace, operation: Operation) -> Operation:
    """torch takes it for granted that `squeeze` finds no unknown size to be 1."""
    if (
        operation.name.startswith("squeeze")
        and operation.args
        and terms.is_tensor(operation.args[0])
    ):
        tensor, *named = *operation.args, *operation.kwargs.values()
        for size in filter(unbacked.symbols_in, squeezed_sizes(tensor.example.shape, named)):
            unbacked.assume(size != 1)
    return operation


def _keep_bins(trace: Trace, operation: Operation) -> Operation:
    """Code that gives `bincount` a `minlength` counts known classes, and may go on to list them."""
    count = operation.argument(2, "minlength") if operation.target in _BINCOUNTS else None
    if type(count) is not int or count < 2:
        return operation
    bins = trace.term(trace.emit(torch.ops.aten.bincount, *operation.args, **operation.kwargs))
    eager_fallback.require(trace)
    unbacked.assume(bins.example.shape[0] == count)
    return Operation.call("narrow", bins, 0, 0, count)


def _keep_bounds(trace: Trace, operation: Operation) -> Operation:
    """A slice that may be clipped gets a new symbol, on which AOTAutograd's backward fails."""
    is_lookup = operation.target in (operator.getitem, operator.setitem)
    if not (is_lookup and terms.is_tensor(operation.args[0])):
        return operation
    tensor, index, *_ = operation.with_terms(lambda term: term.example).args
    has_gradients = any(nodes.needs_gradient(term.node) for term in operation.terms)
    parts = index if isinstance(index, tuple) else [index]
    by_axis = itertools.takewhile(lambda part: type(part) in (int, slice), parts)
    for size, part in zip(tensor.shape, by_axis, strict=False):
        if isinstance(part, slice) and part.step is None:
            start, stop = (0 if part.start is None else part.start), part.stop
            tests = _within(start, size if stop is None else stop, size)
            # A prefix is often longer than the tensor, and without gradients that is no harm.
            if tests and (has_gradients or unbacked.symbols_in(start)):
                eager_fallback.require(trace)
                for test in tests:
                    unbacked.assume(test)
    return operation


def _within(start: Any, stop: Any, size: Any) -> list[Any]:
    """What is not known yet of `0 <= start <= stop <= size`, if it depends on data and may hold."""
    are_ints = all(isinstance(bound, int | torch.SymInt) for bound in (start, stop))
    if not (are_ints and unbacked.symbols_in([start, stop])):
        return []
    tests = [start >= 0, stop >= 0, start <= stop, stop <= size]
    if any(unbacked.is_known(torch.sym_not(test)) for test in tests):
        return []
    is_from_end = any(
        unbacked.is_known(bound <= 0) for bound in (start, stop) if unbacked.symbols_in(bound)
    )
    return [] if is_from_end else [test for test in tests if not unbacked.is_known(test)]


def _keep_degrees_of_freedom(trace: Trace, operation: Operation) -> Operation:
    """The backward graph of a variance divides by them in Python, where 0 raises."""
    tensor = operation.argument(0, "input")
    if operation.name in _VARIANCES and terms.is_tensor(tensor) and tensor.example.requires_grad:
        axes = operation.argument(1, "dim")
        count = math.prod(squeezed_sizes(tensor.example.shape, [axes]))
        if unbacked.symbols_in(count):
            eager_fallback.require(trace)
            unbacked.assume(count > max(operation.kwargs.get("correction") or 1, 1))
    return operation


def _counting_misses(
    give_up: Callable[[str], None], discard: Callable[[], None], _: GraphModule, compiled: Compiled
) -> Compiled:
    debt = 0

    def run(*inputs: Any) -> Any:
        nonlocal debt
        results = compiled(*inputs)
        debt = max(debt - 1, 0) if results is not None else debt + _COST_OF_A_MISS
        if debt > _MOST_MISSES * _COST_OF_A_MISS:
            give_up(TOO_MANY_MISSES)
            discard()
        return results

    return run
