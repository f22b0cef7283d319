"""Puts a trace's draws into its prologue in order, and commits them when its graph is called."""

from __future__ import annotations

import contextlib
import functools
import random
from collections.abc import Callable, Iterator
from typing import Any

from torch.fx import GraphModule, Node

from transpile.runtime._ahead import variants
from transpile.runtime._effects import eager_fallback, markers
from transpile.runtime._graph import traced_numbers
from transpile.runtime._graph.saved_state import State
from transpile.runtime._operators import mutations
from transpile.runtime._private import (
    backend_chain,
    breaks,
    guard_inputs,
    hooks,
    nodes,
    surroundings,
    values,
)
from transpile.runtime._private.backend_chain import Compiled, Stage
from transpile.runtime._private.trace import Trace
from transpile.runtime._private.values import Value
from transpile.runtime._prologue import slicing
from transpile.runtime._prologue.draws import SOURCE, Draws
from transpile.runtime._prologue.program import Code, Step
from transpile.runtime._refusal import Refusal
from transpile.runtime._symbolic import dispatch

_MARK = "_transpile_draws"


def of(trace: Trace) -> Chain:
    return trace.shared("draws", lambda: Chain(trace))


class Chain:
    """Each call that may draw is a step that depends on the one before."""

    def __init__(self, trace: Trace) -> None:
        self._trace, self._program = trace, slicing.of(trace).program
        self._last: Step | None = None
        self._offered = 0
        self._sites: list[breaks.Site] = []
        self._marks = 0
        self._effects: dict[Node, int] = {}
        """For each guard and message before a draw, the mark at which it stands."""

    def next_operand(self) -> Code:
        """An expression for the `Draws` of a further step. If that is used, `append` follows."""
        if surroundings.is_inside_arm(self._trace) or surroundings.is_in_transform(self._trace):
            raise Refusal("it draws in an arm or under `checkpoint`, which may skip or repeat it")
        self._offered += 1
        is_marked = bool(self._last and self._new_effects())
        given = self._last, self._offered, is_marked
        return self._program.call(_continued, [Code("_draws"), *given], {}, True)

    def append(self, site: Trace, step: Step) -> None:
        new = self._new_effects()
        self._marks += bool(self._last and new)
        self._effects |= dict.fromkeys(new, self._marks)
        self._sites.append(breaks.site_of(site))
        if self._last is None:
            position = self._program.output(self._program.add("_draws"))
            hooks.before_graph_ends(site, self._check)
            breaks.when_complete(site, self._prepare, is_first=True)
            breaks.last_of_all(site, lambda _: self._wrap(position))
            backend_chain.compile_under(site, self._keeping_generators)
        self._last = step

    def _new_effects(self) -> list[Node]:
        effects = markers.of(self._trace).items()
        return [node for node, one in effects if one.may_raise and node not in self._effects]

    def _check(self) -> None:
        trace = self._trace
        with breaks.refusing(trace, self._sites):
            if not nodes.tensors_of(filter(nodes.is_call, trace.output.graph.nodes)):
                raise Refusal("it draws in a frame that has no graph")
            changed = map(values.type_of, surroundings.touched_objects(trace))
            has_own = surroundings.draws_in_python(trace) or random.Random in changed
            if has_own and self._program.draws.has_used_python:
                raise Refusal("Dynamo makes another call of Python's `random`, in its own order")
        effects = markers.of(trace)
        for node, mark in self._effects.items():
            if effect := effects.get(node):
                action = functools.partial(_marking_errors, effect.action, mark)
                effects[node] = effect._replace(action=action)

    def _prepare(self, module: GraphModule) -> None:
        """If an operator raises, only a run in Python shows which draws came before it."""
        if not State.of(self._trace, module, mutations.inputs_written(module.graph)).obstacle:
            eager_fallback.require(self._trace)

    @contextlib.contextmanager
    def _keeping_generators(self) -> Iterator[None]:
        """Dynamo runs the new guard at once, and needs it to give what was traced."""
        try:
            yield
        finally:
            self._program.draws.rewind()

    def _wrap(self, position: int) -> None:
        wrapper = functools.partial(_committing, variants.history_of(self._trace), position)
        backend_chain.wrap(self._trace, Stage.EAGER_FALLBACK, wrapper)


def is_drawn(step: Step) -> bool:
    return SOURCE in step.sources


def number_of(site: Trace, _: Step, scalar: Value) -> Value:
    """A float is another on each call, so it stays in the tensor that the prologue gives."""
    dispatch.begin(site)
    number = traced_numbers.read(site, site.term(scalar), frozenset([breaks.site_of(site)]))
    return site.run(number.stand_in())


def _continued(draws: Draws, earlier: object, ordinal: int, is_marked: bool) -> Draws:
    if is_marked:
        draws.mark()
    return draws


def _marking_errors(action: Callable[[Any], None], mark: int, inputs: Any) -> None:
    try:
        action(inputs)
    except BaseException as error:
        vars(error)[_MARK] = mark
        raise


def _committing(history: object, position: int, _: GraphModule, compiled: Compiled) -> Compiled:
    latest, is_first = guard_inputs.latest, True

    def run(*inputs: Any) -> Any:
        nonlocal is_first
        draws = latest.values[position] if latest.owner is history else None
        if draws is None:
            return compiled(*inputs)
        # An earlier trace may have drawn, which Dynamo undoes only after it has run the guard.
        was_first, is_first = is_first, False
        if was_first and draws.are_stale():
            latest.owner = None
            return None
        draws.commit()
        try:
            results = compiled(*inputs)
        except BaseException as error:
            if (mark := vars(error).pop(_MARK, None)) is not None:
                draws.rewind(mark)
            raise
        if results is None:  # The frame now runs as Python.
            draws.rewind()
        return results

    return run
