"""Puts each batch of guards and messages where it runs: in the graph, or in the code around it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from torch.fx import Graph, GraphModule, Node

from transpile.runtime._devices.host_reads import Scalars
from transpile.runtime._effects import batching, eager_fallback, guard_ordering, scheduling
from transpile.runtime._effects.batching import Rollback, Step
from transpile.runtime._effects.scheduling import Batch, Scheduled
from transpile.runtime._graph import assignment_checks
from transpile.runtime._graph.extra_outputs import Outputs
from transpile.runtime._graph.saved_state import State
from transpile.runtime._private import (
    autograd,
    backend_chain,
    backends,
    disk_cache,
    modes,
    nodes,
    operators,
    partitions,
    releases,
    terms,
)
from transpile.runtime._private.backend_chain import Compiled, Stage
from transpile.runtime._private.trace import Trace
from transpile.runtime._refusal import Refusal


class Placed(NamedTuple):
    first: list[Step]
    """To run ahead of the graph, on its inputs."""
    last: list[Step]
    """To run after it, on its inputs and its results."""
    may_give_up: bool
    """Whether one of those may have the frame run again as Python."""
    sync_count: int
    """How often the graph itself reads from an accelerator for its effects."""
    wrap: backend_chain.Wrapper | None
    """To go around the graph and those steps."""


def place(trace: Trace, outputs: Outputs, written: list[Node], state: State) -> Placed:
    module = outputs.module
    leading, batches = scheduling.of(trace, module, written, state)
    wrap = _rolling_back(state, batches)
    step = functools.partial(_step, outputs.inputs if wrap else None)
    inner = [batch for batch in batches if batch.before]
    assigned = assignment_checks.targets(module.graph)
    if any(batch.rolled_back_to and batch.written & assigned for batch in inner):
        raise Refusal("a tensor's `.data` is assigned, and a later check could not roll back to it")
    tokens: list[Node] = []
    sync_count = sum(_insert(module.graph, batch, step, tokens) for batch in inner)
    if inner:
        _allow_in_graph(trace, module)
        raising = [token for token, batch in zip(tokens, inner, strict=True) if batch.raising]
        guard_ordering.protect(trace, raising, module, written)

    def place_of(node: Node) -> int:
        if source := scheduling.input_of(node):
            return outputs.inputs.index(source)
        return len(outputs.inputs) + outputs.position_of(node)

    last = [one for batch in batches if not batch.before for one in batch.effects]
    return Placed(
        [step(one, {}, outputs, place_of) for one in leading],
        [step(one, one.copies, outputs, place_of) for one in last],
        eager_fallback.may_give_up(trace),
        sync_count,
        wrap,
    )


def _step(
    inputs: list[Node] | None,
    one: Scheduled,
    contents: dict[Node, Node],
    scalars: Scalars,
    place_of: Callable[[Node], int],
) -> Step:
    """`inputs` is None for a graph that has nothing to roll back."""
    rollback = None
    if inputs is not None and not one.effect.falls_back:
        places = {inputs.index(target): place_of(copy) for target, copy in contents.items()}
        rollback = Rollback(places, frozenset(map(inputs.index, one.written)), one.has_drawn)
    return Step(
        one.effect.action,
        scalars.flag_of(one.when) if one.when else None,
        list(map(place_of, one.tensors)),
        list(map(place_of, one.sizes)),
        list(map(scalars.number_of, one.numbers)),
        rollback,
    )


def _insert(graph: Graph, batch: Batch, step: Callable[..., Step], tokens: list[Node]) -> bool:
    """Adds the batch's node to the graph and to `tokens`. Returns whether it syncs."""
    scalars = Scalars()
    tensors: dict[Node, int] = {}
    sizes: dict[Node, int] = {}

    def place_of(node: Node) -> int:
        if terms.is_tensor(terms.of(node)):
            return tensors.setdefault(node, len(tensors))
        return sizes.setdefault(node, -1 - len(sizes))

    with graph.inserting_before(batch.before):
        targets = sorted(batch.written) if batch.raising else []
        now = {target: terms.of(target).detach().node for target in targets}
        steps = [step(one, now | one.copies, scalars, place_of) for one in batch.effects]
        reader = scalars.pack(place_of)
        layout = [one[1:] for one in steps], reader.flags, [at for at, _ in reader.numbers]
        key = operators.register(
            repr([[one.effect.description for one in batch.effects], reader.places, layout]),
            [one.effect.identity for one in batch.effects],
            functools.partial(batching.run_in_graph, steps, reader),
        )
        earlier = tokens[-1] if tokens else None
        tokens.append(nodes.add(graph, operators.EFFECT, None, key, [*tensors], [*sizes], earlier))
    return scalars.sync_count


def _allow_in_graph(trace: Trace, module: GraphModule) -> None:
    if backends.fails_on_effects(trace):
        raise Refusal("in this torch, Inductor's lite mode cannot hold it while gradients are on")
    partitions.keep_out_of_cuda_graphs(operators.EFFECT)
    if autograd.active_ddp() is not None:
        backends.keep_effect_token_inside(trace)
    backend_chain.compile_under(trace, functools.partial(disk_cache.allowing, module))
    if not releases.ENDS_AUTOCAST_ON_FAILURE:
        backend_chain.wrap(trace, Stage.AUTOCAST, modes.restored_on_failure)
    if any(map(nodes.needs_gradient, module.graph.nodes)):
        backend_chain.wrap(trace, Stage.SYSTEM_ERRORS, _despite_warnings)


def _despite_warnings(_: GraphModule, compiled: Compiled) -> Compiled:
    """An autograd node that raises after an operator has warned comes out as a SystemError."""

    def run(*inputs: Any) -> Any:
        try:
            return compiled(*inputs)
        except SystemError as error:
            cause = error.__cause__ or error
        raise cause

    return run


def _rolling_back(state: State, batches: list[Batch]) -> backend_chain.Wrapper | None:
    raising = [one for batch in batches for one in batch.rolled_back_to]
    rewinds = raising and not raising[0].has_drawn and state.devices
    if not (rewinds or (raising and state.written)):
        return None
    generators = state.without(state.written) if rewinds else None
    return functools.partial(batching.rolling_back, list(state.written), generators)
