"""What the runtime does differently in an export, which must stand without this process."""

from __future__ import annotations

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from transpile.runtime._effects import assertion_text, markers
from transpile.runtime._effects.message_values import Snapshot
from transpile.runtime._export import gradient_gates
from transpile.runtime._operators import audit
from transpile.runtime._private import (
    backend_chain,
    breaks,
    exports,
    nodes,
    recorded_nodes,
    recording,
    surroundings,
    values,
)
from transpile.runtime._private.backend_chain import Compiled, Stage
from transpile.runtime._private.recorded_nodes import memory_of
from transpile.runtime._private.trace import Trace
from transpile.runtime._private.values import Value
from transpile.runtime._refusal import ExportRefusal, Refusal

_supervisor: contextvars.ContextVar[Supervisor] = contextvars.ContextVar("supervisor")
_STORED = "its result is stored in `{}`, which an exported program would not keep"


def add_assertion(trace: Trace, failed: Value, make: Callable[[], object], thunk: Any) -> None:
    """`make` gives the exception or the message. `thunk` is the code behind it, if there is any."""
    place, code = surroundings.site(trace), thunk and values.code_of(thunk)
    holds = trace.emit(torch.logical_not, failed)
    trace.emit(nodes.ASSERT_ASYNC, holds, assertion_text.of(make, code, place.line, place.function))


def message_of(trace: Trace, thunk: Value) -> Callable[[], object]:
    """What `thunk` gives, as far as that is known without data."""
    if values.as_immutable(thunk) is None:
        return lambda: None
    last = next(iter(reversed(trace.graph.nodes)))
    try:
        with markers.harmlessly(trace):
            recipe = Snapshot(trace, may_run_any_code=True).result_of(thunk)
    except Refusal as refusal:
        if any(nodes.name_of(n) != "detach" for n in filter(nodes.is_call, nodes.after(last))):
            raise
        return functools.partial(_fail, str(refusal))
    return functools.partial(recipe, assertion_text.NO_INPUTS)


def _fail(reason: str) -> None:
    raise Refusal(reason)


def fetch_ahead_of(predicate: Node) -> None:
    """Strict export fetches a parameter where it is first used. Gates and copies come earlier."""
    for node in nodes.after(predicate):
        if node.op == "get_attr" and torch.is_tensor(nodes.example(node)):
            predicate.prepend(node)


@dataclass
class Supervisor:
    """A caller that checks the model's state itself."""

    keeps_gradients: bool
    """False if the program is to be frozen."""
    narrowing: list[tuple[str, int]] = field(default_factory=list)
    """The sites whose arms have made export assume something about a size."""


@contextlib.contextmanager
def supervised(supervisor: Supervisor) -> Iterator[None]:
    token = _supervisor.set(supervisor)
    try:
        yield
    finally:
        _supervisor.reset(token)


def gate_when_recorded(trace: Trace, taken: tuple[Node, Node], selects: list[Node]) -> None:
    """Which tensors will need gradients is not known yet, so all arms get gates."""
    place, supervisor = surroundings.site(trace), _supervisor.get(None)

    def add_note(module: GraphModule) -> None:
        with taken[0].graph.inserting_after(max(selects)):
            arguments: Any = place.filename, place.line, *taken, *selects
            taken[0].graph.call_function(gradient_gates.note_site, arguments)
        module.recompile()

    if selects and (supervisor is None or supervisor.keeps_gradients):
        breaks.when_complete(trace, add_note)


def gate_loop(trace: Trace, selects: list[Node]) -> None:
    """A loop that makes no iteration is an arm that is not taken."""
    iterates: Any = selects[0].args[0]
    with trace.graph.inserting_after(iterates):
        skips = nodes.add(trace.graph, torch.logical_not, iterates)
    gate_when_recorded(trace, (iterates, skips), selects)


def minding_sizes_of_arm(trace: Trace, taken: Node) -> contextlib.AbstractContextManager[None]:
    """A site that is traced alone has sizes of its own, so its caller minds those of the export."""
    if not surroundings.is_exporting(trace) or surroundings.is_traced_alone(trace):
        return contextlib.nullcontext()
    return minding_sizes(nodes.example(taken), *surroundings.site(trace)[:2])


@contextlib.contextmanager
def minding_sizes(predicate: torch.Tensor, file: str, line: int) -> Iterator[None]:
    """What an arm needs of a size, export demands of every call, even in a `torch.cond`."""
    before = exports.claims_about_sizes(predicate)
    yield
    after = exports.claims_about_sizes(predicate)
    for size, least in after.least.items():
        if least > before.least.get(size, least):
            raise Refusal(
                f"an arm needs a size of at least {least}, which export demands even where that "
                f"arm is not taken. If the size has a `Dim`, give that a `min` of {least}"
            )
    if after.guards > before.guards and (supervisor := _supervisor.get(None)):
        supervisor.narrowing.append((file, line))


def refuse_stored(trace: Trace, selects: list[Node]) -> None:
    """Export would drop such a store, or make it in place, and so into every alias."""

    def check(_: GraphModule) -> None:
        inputs = [node for node in trace.output.graph.nodes if not nodes.is_call(node)]
        older = audit.storages_of(inputs)
        stored = surroundings.stored_tensors(trace)
        stored = [node for node in stored if not audit.storages_of([node]) & older]
        if nodes.ancestors(stored).intersection(selects):
            raise Refusal("its result is stored, and an exported program would not keep that")

    if _supervisor.get(None) is None and not surroundings.is_traced_alone(trace):
        breaks.when_complete(trace, check)


def refuse_recorded_store(file: str, line: int, before: Node) -> None:
    """The same for a site that was traced alone, and has added the nodes after `before`."""
    added = nodes.after(before)

    def check(graph: Graph) -> None:
        older = memory_of(*(node for node in graph.nodes if not nodes.is_call(node)))
        for name, tensor, node in recording.tensors_of_model():
            if nodes.storage(tensor) not in older and nodes.ancestors([node]).intersection(added):
                raise ExportRefusal(file, line, _STORED.format(name))

    if _supervisor.get(None) is None:
        recording.when_recorded(check)


def watch_copy(trace: Trace, place: Any, select: Node, source: Node, is_seen: bool) -> None:
    """A site that is traced alone cannot see later writes. Looks for them when export is done."""
    graph = select.graph
    ends = list(graph.find_nodes(op="placeholder")), nodes.results_of(graph)
    copies, originals = (
        [at for at, end in enumerate([*ends[0], *ends[1]]) if audit.storages_of([end]) & memory]
        for memory in (audit.storages_of([select]), audit.storages_of([source]))
    )

    def wrap(_: GraphModule, compiled: Compiled) -> Compiled:
        def run(*inputs: Any) -> Any:
            results = compiled(*inputs)
            held = [*inputs, *results]
            copy, original = (nodes.storages_in([held[i] for i in s]) for s in (copies, originals))
            check = functools.partial(
                _check_copy, place, recording.last_node(), copy, original, is_seen
            )
            recording.when_recorded(check)
            return results

        return run

    if copies:
        backend_chain.wrap(trace, Stage.EXPORTED_COPIES, wrap)


def _check_copy(
    place: Any, site: Node, copy: set[object], original: set[object], is_seen: bool, graph: Graph
) -> None:
    later = nodes.after(site)
    written = memory_of(*(target for node in later for target in recorded_nodes.written_by(node)))
    reachable = [node for node in graph.nodes if not nodes.is_call(node)]
    reachable += [source for node in later for source in node.all_input_nodes]
    if written & (copy | original) and (is_seen or original & memory_of(*reachable)):
        reason = "the result would be a copy, and it or its original is written later"
        raise ExportRefusal(place.filename, place.line, reason)
