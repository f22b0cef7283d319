"""Eager fallback: runs a frame again as Python if its graph has raised or cannot be exact.

Dynamo makes a frame's stores after the graph, and a compiler may do so with writes in place. With a
break, the earlier ones had been made. So the graph is undone, and Python leaves its own state.
"""

from __future__ import annotations

import functools
import itertools
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import GraphModule, Node

from transpile.runtime._effects import batching, markers, message_buffer
from transpile.runtime._effects.message_values import Snapshot
from transpile.runtime._graph import original_graphs, random_ops
from transpile.runtime._graph.saved_state import State
from transpile.runtime._operators import audit, mutations, safe_operands
from transpile.runtime._private import (
    autograd,
    backend_chain,
    backends,
    breaks,
    bytecode,
    error_texts,
    frame_graphs,
    modes,
    nodes,
    releases,
    replays,
    surroundings,
    values,
)
from transpile.runtime._private.backend_chain import Compiled, Stage
from transpile.runtime._private.operators import EFFECT, FENCE, STORED
from transpile.runtime._private.terms import Term
from transpile.runtime._private.trace import Trace
from transpile.runtime._refusal import Refusal

_NOT_FAULTS = (torch.OutOfMemoryError, autograd.STOP_RECOMPUTATION)
_MOST_FAILURES_IN_A_ROW = 16
_logger = logging.getLogger("transpile.fallback")


@dataclass
class _Needs:
    after_stores: list[Node | None] = field(default_factory=list)
    """The last node before each site at which a Python object had been changed."""
    under_except: list[breaks.Site] = field(default_factory=list)
    is_required: bool = False
    is_installed: bool = False
    may_give_up: bool = False


def _needs(trace: Trace) -> _Needs:
    return trace.shared("fallback", _Needs)


def prepare(trace: Trace) -> None:
    needs = _needs(trace)
    bytecode.fall_back_if_none(trace, lambda: needs.is_installed)


def note_site(trace: Trace) -> None:
    if surroundings.touched_objects(trace) or surroundings.calls_after_graph(trace):
        _needs(trace).after_stores.append(trace.last_node)


def keep_handlers(trace: Trace) -> None:
    """The break under an `except` kept that `except` in Python, where it sees a graph's errors."""
    if surroundings.is_inside_except(trace) and not surroundings.break_is_fatal(trace):
        _needs(trace).under_except.append(breaks.site_of(trace))


def require(trace: Trace) -> None:
    """For a graph that may raise where the program goes on. It falls back, or is refused."""
    _needs(trace).is_required = True


def allow_none(trace: Trace) -> None:
    """For a wrapper that gives None, before the graph has run, for a call that Python must make."""
    _needs(trace).is_installed = True


def run_eagerly_if(trace: Trace, failed: Term) -> None:
    """On a call on which the 0-d `failed` is true, the frame runs as Python."""
    markers.check_surroundings(trace)
    snapshot = Snapshot(trace, may_run_any_code=False)
    marker = markers.emit(trace, trace.value(failed), snapshot, _give_up)
    replace_effect(trace, values.node_of(marker))


def replace_effect(trace: Trace, marker: Node) -> None:
    """On a call that would run this effect, the frame runs as Python instead."""
    require(trace)
    _needs(trace).may_give_up = True
    effect = markers.of(trace)[marker]
    markers.of(trace)[marker] = effect._replace(
        action=_give_up, description=f"fall back at {effect.description}", falls_back=True
    )


def may_give_up(trace: Trace) -> bool:
    """Whether one of the graph's effects may have the frame run as Python."""
    return _needs(trace).may_give_up


def _give_up(_: object) -> None:
    raise batching.Inexact


def plan(trace: Trace, module: GraphModule, written: list[Node], state: State) -> State | None:
    """Gives `state`, which a fallback must save, or None if the graph goes without one."""
    segments, needs = original_graphs.of(trace), _needs(trace)
    calls = [n for n in module.graph.nodes if nodes.is_call(n) and n.target not in (FENCE, STORED)]
    caught = list(filter(segments.catching, calls))
    _check_handlers(trace, calls, caught)
    _keep_eager_errors(trace, list(filter(segments.is_eager, calls)))
    exposed = _exposed_to_errors(trace, calls, written)
    is_all_watched = markers.has_messages(trace) or segments.has_eager_frames
    watched = calls if is_all_watched else [*exposed, *caught]
    if not (needs.is_required or any(map(_may_raise, watched))):
        return None
    if (reason := state.obstacle) is None:
        return state
    if needs.is_required:
        raise Refusal(f"some calls must be made again without the graph, but {reason}")
    for node in filter(_raises_on_values, exposed):
        raise Refusal(f"state would be lost if `{nodes.name_of(node)}` raised, and {reason}")
    return None


def _check_handlers(trace: Trace, calls: list[Node], caught: list[Node]) -> None:
    """A compiler may drop or move an operator, and its error with it."""
    sites = [site for site in breaks.standing(trace) if site in _needs(trace).under_except]
    catching = original_graphs.of(trace).catching
    exposed = calls if sites else [n for n in caught if any(f.is_eager for f in catching(n))]
    for node in filter(_may_raise, exposed):
        refusal = Refusal(f"an `except` would no longer see an error of `{nodes.name_of(node)}`")
        if sites:  # The others may keep their repairs.
            breaks.take_back(trace, sites, refusal)
        raise refusal


def _keep_eager_errors(trace: Trace, calls: list[Node]) -> None:
    """Inductor's own check of an index ends the process, if it fails in a parallel loop.

    A factorisation has torch's kernel anyway, and Inductor would drop its check if it were marked.
    So has a draw, and under `fallback_random` Inductor fails on a second one that is marked.
    """
    lookups = []
    for node in filter(_raises_on_values, itertools.filterfalse(random_ops.may_draw, calls)):
        if not any(map(safe_operands.is_factorisation, _failing_calls(node) or ())):
            lookups.append(node)
        elif not releases.KEEPS_LINALG_ERRORS:
            raise Refusal("this torch would drop the error of a failed factorisation")
    is_inductor = backends.inductor_option(trace, "cpp.threads") is not None
    if lookups and is_inductor and not releases.LEAVES_NODES_TO_EAGER_KERNELS:
        raise Refusal("in this torch, a bad index in Inductor's kernel would end the process")
    for node in lookups:
        nodes.leave_to_eager_kernel(node)
    if tag := " ".join(node.name for node in lookups):
        backends.cache_apart(trace, tag)
        # It loses the alias that such an `index_put_` gives, and would reuse that memory.
        backends.set_inductor_options(trace, allow_buffer_reuse=False)


def _exposed_to_errors(trace: Trace, calls: list[Node], written: list[Node]) -> list[Node]:
    """The calls whose errors would lose state that the breaks kept."""
    segments, starts = original_graphs.of(trace), list[Node]()
    is_anywhere = segments.has_eager_frames or segments.are_unknown
    if mutations.has_changed_objects(trace):
        may_be_eager = is_anywhere or any(map(original_graphs.may_fail_backend, calls))
        if may_be_eager or None in _needs(trace).after_stores:
            return calls
        starts += filter(None, _needs(trace).after_stores)
    memory = audit.storages_of(written)
    writers = (node for node in calls if memory and memory & mutations.written_by_any([node]))
    if first := next(writers, None):
        starts += [first] if is_anywhere else [e for e in segments.ends if e >= first]
    start = min(starts, default=None)
    return [node for node in calls if start and node > start]


def _failing_calls(node: Node) -> list[replays.Call] | None:
    calls = [] if node.target is EFFECT else audit.calls_of(node)
    return calls and audit.failing_calls(nodes.name_of(node), calls)


def _may_raise(node: Node) -> bool:
    failing = _failing_calls(node)
    return failing is None or any(
        safe_operands.raises_on_values(call) or not audit.is_random(call) for call in failing
    )


def _raises_on_values(node: Node) -> bool:
    return any(map(safe_operands.raises_on_values, _failing_calls(node) or ()))


def install(trace: Trace, state: State | None) -> None:
    """Its wrappers give None for a call that Python must make."""
    has_eager_frames = original_graphs.of(trace).has_eager_frames
    _needs(trace).is_installed |= bool(state or has_eager_frames)
    if state:
        undone = functools.partial(_undone_on_failure, state, frame_graphs.withdrawer(trace))
        backend_chain.wrap(trace, Stage.EAGER_FALLBACK, undone)
    if has_eager_frames:
        backend_chain.wrap(trace, Stage.EAGER_FALLBACK, _unless_in_forward_mode)


def _unless_in_forward_mode(_: GraphModule, compiled: Compiled) -> Compiled:
    """A compiled graph has no forward-mode derivative."""
    return lambda *inputs: None if autograd.is_in_forward_mode() else compiled(*inputs)


def _undone_on_failure(
    state: State, withdraw: Callable[[str], None], module: GraphModule, compiled: Compiled
) -> Compiled:
    save_modes, failures = modes.saver_for(module), 0

    def run(*inputs: Any) -> Any:
        nonlocal failures
        saved = state.save(inputs) if state.written or state.devices else None
        restore_modes = save_modes and save_modes()
        with message_buffer.Messages() as messages:
            try:
                results, failures = compiled(*inputs), 0
                return results
            except Exception as error:
                if messages.has_raised or isinstance(error, _NOT_FAULTS):
                    raise
                messages.waiting.clear()
                _logger.info("a graph raised %r, so this call runs in eager mode", error)
                if (failures := failures + 1) == _MOST_FAILURES_IN_A_ROW:
                    withdraw(f"the repaired graph keeps raising {error_texts.of(error)}")
        if restore_modes:
            restore_modes()
        if saved:
            saved.restore(inputs)
        return None

    return run
