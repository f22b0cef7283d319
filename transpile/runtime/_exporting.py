"""What the runtime does differently in an export, which must stand without this process."""

from __future__ import annotations

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from transpile.runtime import _effects, _wording
from transpile.runtime._private import breaks, exports, hooks, nodes, surroundings, values
from transpile.runtime._private.trace import Trace
from transpile.runtime._private.values import Value
from transpile.runtime._refusal import ExportRefusal, Refusal
from transpile.runtime._snapshot import Snapshot

_weakened: contextvars.ContextVar[list[str]] = contextvars.ContextVar("weakened gradients")
_STORED = "its result is stored in `{}`, which an exported program would not keep"


def add_assertion(trace: Trace, failed: Value, make: Callable[[], object], thunk: Any) -> Value:
    """`make` gives the exception or the message. `thunk` is the code behind it, if there is any."""
    place, code = surroundings.site(trace), thunk and values.code_of(thunk)
    holds = trace.emit(torch.logical_not, failed)
    trace.emit(nodes.ASSERT_ASYNC, holds, _wording.of(make, code, place.line, place.function))
    return holds


def message_of(trace: Trace, thunk: Value) -> Callable[[], object]:
    """What `thunk` gives, as far as that is known without data."""
    if values.as_immutable(thunk) is None:
        return lambda: None
    last = next(iter(reversed(trace.graph.nodes)))
    try:
        with _effects.harmlessly(trace):
            recipe = Snapshot(trace, may_run_any_code=True).result_of(thunk)
    except Refusal as refusal:
        if any(nodes.is_call(node) and nodes.name_of(node) != "detach" for node in _after(last)):
            raise
        return functools.partial(_fail, str(refusal))
    return functools.partial(recipe, _wording.NO_INPUTS)


def _fail(reason: str) -> None:
    raise Refusal(reason)


def _after(start: Node) -> list[Node]:
    return [node for node in start.graph.nodes if node > start]


def fetch_ahead_of(predicate: Node) -> None:
    """Strict export fetches a parameter where it is first used. Gates and copies come earlier."""
    for node in _after(predicate):
        if node.op == "get_attr" and torch.is_tensor(nodes.example(node)):
            predicate.prepend(node)


@contextlib.contextmanager
def supervised() -> Iterator[list[str]]:
    """For a caller that checks the model's state itself. Lists what weakens the gradients."""
    token = _weakened.set([])
    try:
        yield _weakened.get()
    finally:
        _weakened.reset(token)


def weaken_gradients(trace: Trace, refusal: Refusal) -> None:
    """Raises `refusal`, which is only about gradients, unless this is an export.

    There the site goes on, with the gradients that `torch.cond` would give.
    """
    if not surroundings.is_exporting(trace):
        raise refusal
    _weakened.get([]).append(str(refusal))


def refuse_stored(trace: Trace, selects: list[Node]) -> None:
    """Export would drop such a store, or make it in place, and so into every alias."""

    def check(_: GraphModule) -> None:
        inputs = [node for node in trace.output.graph.nodes if not nodes.is_call(node)]
        older = _storages_in(list(map(nodes.example, inputs)))
        stored = [n for n in surroundings.stored_tensors(trace) if not _storages(n) & older]
        if nodes.ancestors(stored).intersection(selects):
            raise Refusal("its result is stored, and an exported program would not keep that")

    if _weakened.get(None) is None and not surroundings.is_traced_alone(trace):
        breaks.when_complete(trace, check)


def refuse_recorded_store(file: str, line: int, before: Node) -> None:
    """The same for a site that was traced alone, and has added the nodes after `before`."""
    added = _after(before)

    def check(graph: Graph) -> None:
        older = _storages_in([exports.held_by(n) for n in graph.nodes if not nodes.is_call(n)])
        for name, tensor, node in exports.tensors_of_model():
            if not _storages_in(tensor) & older and nodes.ancestors([node]).intersection(added):
                raise ExportRefusal(file, line, _STORED.format(name))

    if _weakened.get(None) is None:
        exports.when_recorded(check)


def watch_copy(trace: Trace, place: Any, select: Node, source: Node, is_seen: bool) -> None:
    """A site that is traced alone cannot see later writes. Looks for them when export is done."""
    graph = select.graph
    ends = list(graph.find_nodes(op="placeholder")), nodes.results_of(graph)
    copies, originals = (
        [at for at, end in enumerate([*ends[0], *ends[1]]) if _storages(end) & _storages(node)]
        for node in (select, source)
    )

    def wrap(_: GraphModule, compiled: hooks.Compiled) -> hooks.Compiled:
        def run(*inputs: Any) -> Any:
            results = compiled(*inputs)
            held = [*inputs, *results]
            copy, original = (_storages_in([held[at] for at in s]) for s in (copies, originals))
            check = functools.partial(
                _check_copy, place, exports.last_node(), copy, original, is_seen
            )
            exports.when_recorded(check)
            return results

        return run

    if copies:
        hooks.wrap_compiled(trace, wrap)


def _storages(node: Node) -> set[object]:
    return _storages_in(nodes.example(node))


def _storages_in(value: object) -> set[object]:
    return set(map(nodes.storage, nodes.tensors_in(value)))


def _check_copy(
    place: Any, site: Node, copy: set[object], original: set[object], is_seen: bool, graph: Graph
) -> None:
    def memory(some: list[Node]) -> set[object]:
        return _storages_in(list(map(exports.held_by, some)))

    later = _after(site)
    written = memory([target for node in later for target in exports.written_by(node)])
    reachable = [node for node in graph.nodes if not nodes.is_call(node)]
    reachable += [source for node in later for source in node.all_input_nodes]
    if written & (copy | original) and (is_seen or original & memory(reachable)):
        reason = "the result would be a copy, and it or its original is written later"
        raise ExportRefusal(place.filename, place.line, reason)
