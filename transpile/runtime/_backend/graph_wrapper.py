"""The Python wrapper around a repaired graph, which makes up for what its graph breaks did.

Each step looks for its own cause in the finished graph. A graph that has none runs bare.
A graph that loses breaks without a site needs `prepare`, and then `restore` from a finalizer.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch.fx import GraphModule

from transpile.runtime._autograd import gradient_masking, isolation, output_edges
from transpile.runtime._autograd.gradient_flow import Flow
from transpile.runtime._backend import (
    cuda_graphs,
    deferred_writes,
    repeated_layers,
    stale_reads,
    stored_values,
)
from transpile.runtime._branches import lazy_modules
from transpile.runtime._devices import syncs
from transpile.runtime._devices.host_reads import Flags, Reader
from transpile.runtime._effects import batching, eager_fallback, message_buffer, placement
from transpile.runtime._graph import (
    aliasing,
    assignment_checks,
    data_assignments,
    original_graphs,
    random_ops,
)
from transpile.runtime._graph.extra_outputs import Outputs
from transpile.runtime._graph.saved_state import State
from transpile.runtime._operators import mutations
from transpile.runtime._private import (
    autograd,
    backend_chain,
    backends,
    bernoulli_lowering,
    breaks,
    nodes,
    surroundings,
)
from transpile.runtime._private.backend_chain import Compiled, Stage
from transpile.runtime._private.trace import Trace
from transpile.runtime._refusal import Refusal


def note_site(trace: Trace) -> None:
    if surroundings.is_exporting(trace):
        return
    if trace.is_first("boundary of sites"):
        prepare(trace)
        breaks.after_other_checks(
            trace, functools.partial(_restore_or_refuse, trace), is_first=True
        )
    lazy_modules.watch(trace)
    original_graphs.note_site(trace)
    eager_fallback.note_site(trace)


def prepare(trace: Trace) -> None:
    """Must come before the end of a trace whose graph may be given to `restore`."""
    if trace.is_first("boundary"):
        eager_fallback.prepare(trace)


def _restore_or_refuse(trace: Trace, module: GraphModule) -> None:
    if breaks.standing(trace):
        with breaks.refusing(trace):
            restore(trace, module)


def restore(trace: Trace, module: GraphModule) -> None:
    """For a finished graph, ahead of the backend. After a Refusal, the graph is of no use."""
    if not trace.is_first("boundary restored"):
        return
    if surroundings.ends_in_break(trace) and original_graphs.of(trace).is_eager_frame(trace):
        # The rest would be compiled by itself, where nothing makes up for that.
        raise Refusal("torch leaves this frame in eager mode, and it has another graph break")
    assignment_checks.check(trace, module.graph)
    outputs, written = Outputs(module), mutations.inputs_written(module.graph)
    has_gradients = any(map(nodes.needs_gradient, [*outputs.nodes, *written]))
    recipes = aliasing.numbers(outputs)
    state = State.of(trace, module, written)
    effects = placement.place(trace, outputs, written, state)
    writes = deferred_writes.defer(outputs, written, has_gradients)
    undeferred = state.without([write.target for write in writes])
    fallback = eager_fallback.plan(trace, module, written, undeferred)
    lasting = cuda_graphs.lasting_memory(trace, outputs)
    recipes |= aliasing.recipes(outputs, lasting)
    copied = cuda_graphs.positions_of(outputs, lasting)
    random_ops.give_out_unused(outputs)
    plan = None
    if has_gradients:
        output_edges.check_subgraphs(module)
        flow = Flow(module.graph)
        flow.mark_unreached(outputs.nodes)
        plan = output_edges.EdgePlan(trace, outputs, flow, state)
        plan = plan if plan.is_needed else None
    else:
        outputs.finish()
    syncs.add_syncs(trace, effects.sync_count + outputs.sync_count)
    stale_reads.prevent(module, [outputs.inputs[at] for at in undeferred.written], has_gradients)

    if has_eager_stream := random_ops.are_all_eager(trace, module):
        backends.set_inductor_options(trace, fallback_random=True)
    else:
        random_ops.keep_cpu_stream(trace, module)
    if not all(map(syncs.is_on_accelerator, random_ops.of(module))):
        bernoulli_lowering.make_functional(trace)
    repeated_layers.share(trace, has_eager_stream)
    stored_values.realize(trace)
    if has_gradients:
        backends.forbid_donated_buffers(trace)
    if has_gradients and written:
        backends.cache_apart(trace, "saved reads")
    has_effects, has_outputs = effects.first or effects.last, len(outputs.nodes) > outputs.count
    if plan or recipes or copied or has_effects or has_outputs:
        steps = _Steps(outputs.count, outputs.reader, effects, plan, writes, copied, recipes)
        backend_chain.wrap(trace, Stage.GRAPH_WRAPPER, lambda _, f: functools.partial(steps.run, f))
    if effects.wrap:
        backend_chain.wrap(trace, Stage.ROLLBACK, effects.wrap)
    data_assignments.keep_versions(trace, outputs.inputs, written)
    eager_fallback.install(trace, fallback)


@dataclass(frozen=True)
class _Steps:
    count: int
    reader: Reader
    effects: placement.Placed
    plan: output_edges.EdgePlan | None
    writes: list[deferred_writes.Write]
    copied: list[int]
    recipes: dict[int, aliasing.Recipe]

    def run(self, compiled: Compiled, *inputs: Any) -> list[Any]:
        plan, call = self.plan, None
        if self.effects.first:
            batching.run(self.effects.first, inputs, (), ())
        # Such a DDP raises if a parameter gets no gradient, so both arms' go on getting one.
        wants_all = bool(plan) and autograd.expects_all_gradients()
        if plan and plan.isolates(inputs, wants_all):
            call = isolation.Call(plan, compiled, inputs)
        results = list(compiled(*(call.inputs if call else inputs)))
        flags, numbers = self.reader.read(results)
        if self.effects.last:
            self._run_effects(inputs, results, flags, numbers)
        if call:
            call.connect(results, flags, wants_all)
        elif plan:
            gradient_masking.attach(plan, results, flags, wants_all)
        for write in self.writes:
            write.make(inputs, results, flags)
        if self.copied:
            cuda_graphs.copy(results, self.copied, is_isolated=bool(call))
        given, made = results[: self.count], aliasing.Call(inputs, results, flags, numbers)
        for position, recipe in self.recipes.items():
            if (original := recipe(made)) is not None:
                given[position] = original
        return given

    def _run_effects(
        self, inputs: Sequence[Any], results: list[Any], flags: Flags, numbers: list[Any]
    ) -> None:
        if not self.effects.may_give_up:
            message_buffer.release()
        try:
            batching.run(self.effects.last, [*inputs, *results], flags, numbers)
        except BaseException as error:
            for write in self.writes:
                if not batching.restores(error, write.target):
                    write._replace(is_tracked=False).make(inputs, results, flags)
            raise
