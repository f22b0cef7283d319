"""Python numbers that change from call to call, in a form that costs no recompilation.

An int becomes a SymInt. A float, also one that is computed from such an int, becomes a traced
number, since a backend makes a constant of a SymFloat for all but a few operators.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch

from transpile.runtime._ahead import python_reads
from transpile.runtime._graph import traced_numbers
from transpile.runtime._private import breaks, dynamic_numbers, hooks, surroundings, terms
from transpile.runtime._private.terms import Operation, Term
from transpile.runtime._private.trace import Trace
from transpile.runtime._private.values import Value
from transpile.runtime._stand_ins import Number, carried_by
from transpile.runtime._symbolic import arithmetic, dispatch
from transpile.runtime._unsupported import substitution


def replace(trace: Trace, read: dynamic_numbers.Read) -> Value | None:
    if type(read.value) is float:
        is_possible = not surroundings.is_in_transform(trace)
        return _attempt(trace, functools.partial(_float, read)) if is_possible else None
    if trace.is_first("changing ints"):
        hooks.rewrite_operations(trace, _rewrite)
    return read.as_symbol()


def _attempt(trace: Trace, substitute: Callable[[Trace], Value]) -> Value | None:
    file, line = surroundings.site(trace)[:2]
    return substitution.attempt(trace, substitute, (breaks.CHANGING_NUMBER, f"{file}:{line}"))


def _begin(site: Trace) -> frozenset[breaks.Site]:
    dispatch.begin(site)
    python_reads.begin(site)  # for a branch on the number
    site.loses_frame = True  # at the recompile limit
    return frozenset([breaks.site_of(site)])


def _float(read: dynamic_numbers.Read, site: Trace) -> Value:
    carrier = read.as_input(site).reshape(())
    value = site.run(Number(carrier, _begin(site)).stand_in())
    # They serve every later read, so they must not be part of an arm.
    for node in site.term(value).node, carrier.node:
        list(site.graph.find_nodes(op="placeholder"))[-1].append(node)
    return value


def _rewrite(trace: Trace, operation: Operation) -> Operation:
    numbers = [term.example for term in operation.terms]
    if not all(isinstance(number, torch.SymInt) for number in numbers):
        return operation
    if any(map(carried_by, operation.terms)) or surroundings.is_complete(trace):
        return operation
    if not any(dynamic_numbers.behind(trace, number) for number in numbers):
        return operation
    if not isinstance(operation.replay().result, torch.SymFloat):
        return operation
    return _attempt(trace, functools.partial(_computed, operation)) or operation


def _computed(operation: Operation, site: Trace) -> Operation:
    sites, host = _begin(site), terms.make(site.graph, torch.empty, (), device="cpu")

    def traced(term: Term) -> Term:
        number = traced_numbers.of(term, host)
        return Number(number.carrier, sites, number.bits).stand_in().add()

    return arithmetic.compute(site, operation.with_terms(traced)).stand_in()
