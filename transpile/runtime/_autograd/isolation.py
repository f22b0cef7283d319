"""Isolates a compiled graph from autograd, and gives each result the edges of eager mode.

The graph runs on detached inputs. Each result then gets a node of its own, which leads only to the
inputs that it depends on, by way of a node for each group of them. The results' nodes collect their
gradients, and the first group to be reached runs the graph's backward, once for all of them.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from transpile.runtime._autograd.output_edges import EdgePlan
from transpile.runtime._autograd.recomputation import Checkpoint
from transpile.runtime._devices.host_reads import Flags
from transpile.runtime._effects import message_buffer
from transpile.runtime._private import autograd, frames
from transpile.runtime._private.backend_chain import Compiled

_FREED = (
    "Trying to backward through the graph a second time (or directly access saved tensors after "
    "they have already been freed). Saved intermediate values of the graph are freed when you call "
    ".backward() or autograd.grad(). Specify retain_graph=True if you need to backward through the "
    "graph a second time or if you need to access saved tensors after calling backward."
)
_CHANGED = (
    "one of the variables needed for gradient computation has been modified by an inplace operation"
)


class Call:
    """One call of an isolated graph. `inputs` is what the graph is to run on."""

    def __init__(self, plan: EdgePlan, compiled: Compiled, originals: Sequence[Any]) -> None:
        for earlier in list(plan.retained) if plan.retained else ():
            earlier._let_go()
        self._plan, self._compiled, self._originals = plan, compiled, list(originals)
        self.inputs = self._detached(originals)
        self._checkpoint: Checkpoint | None = None
        if (plan.eager_graph or plan.allows_two_passes) and not plan.state.obstacle:
            self._checkpoint = Checkpoint(self._originals, plan.state, plan.modes)
        self._inner: dict[int, Any] = {}
        """By position, the edges into the graph's own node."""
        self._nodes: dict[int, weakref.ref[Any]] = {}
        self._watched: dict[int, tuple[weakref.ref[Tensor], dict[int, Any]]] = {}
        self._backward, self._freed, self._freed_before = -1, 0, 0
        self._arrived: set[int] = set()
        self._waiting: dict[int, Tensor] = {}
        self._ready: dict[int, Tensor] = {}

    def connect(self, results: list[Any], flags: Flags, wants_all: bool) -> None:
        plan, self._flags = self._plan, flags
        self._edges = plan.edges(None if wants_all else flags)
        tracked = [at for at in plan.positions if results[at].requires_grad]
        if not tracked:
            return
        if not plan.knows_backend:
            plan.note_backend({at: results[at] for at in tracked}, self.inputs, self._checkpoint)
        self._take_edges(results)
        with autograd.gradients_on():
            self._add_nodes(results, results[tracked[0]].device)
            # A write may give an input a history that leads here, and so make a cycle.
            for index in plan.state.written:
                if not (old := self._originals[index]).requires_grad:
                    self._originals[index] = old.detach()
                elif not old.is_leaf:
                    self._originals[index] = old.clone()

    def _detached(self, inputs: Sequence[Any]) -> list[Any]:
        detached = list(inputs)
        for index in self._plan.inputs:
            detached[index] = inputs[index].detach().requires_grad_()
        return detached

    def _take_edges(self, results: list[Any]) -> None:
        for position in (*self._plan.positions, self._plan.gates.position):
            if position is not None and results[position].requires_grad:
                self._inner[position] = autograd.root_for(results[position])
                results[position] = results[position].detach()

    def _add_nodes(self, results: list[Any], device: torch.device) -> None:
        # The engine takes later nodes first, so every result is in before any group runs.
        links = [
            _inputs(self, group, device, *[self._originals[index] for index in group])
            for group in self._edges.groups
        ]
        made: dict[int, Tensor] = {}
        passes_results = self._plan.eager_graph is not None
        for result, (groups, earlier, _) in self._edges.results.items():
            if (position := self._plan.positions[result]) in self._inner:
                earlier = [one for one in earlier if one in made] if passes_results else []
                edges = [made[one] for one in earlier] + [links[group] for group in groups]
                made[result] = _result(self, result, earlier, [results[position]], *edges)
                results[position] = made[result]
                self._nodes[result] = weakref.ref(made[result].grad_fn)
                for one in set(earlier).difference(self._watched):
                    self._watched[one] = weakref.ref(made[one]), autograd.hooks_of(made[one])

    def receive(self, result: int, earlier: list[int], gradient: Tensor | None) -> list[Any]:
        """Returns the gradients of the `earlier` results, for those that anybody looks at."""
        if self._backward != autograd.current_backward():
            self._backward = autograd.current_backward()
            self._forget_gradients()
            self._freed_before = self._freed
            if len(self._edges.groups) > 1:  # `autograd.grad` may leave some of them uncollected
                autograd.after_backward(self._forget_gradients)
        self._arrived.add(result)
        if gradient is None:
            return [None] * len(earlier)
        saving = self._edges.results[result].saving
        if saving & self._freed_before or not self._originals:
            raise RuntimeError(_FREED)
        observed = list(filter(self._is_observed, earlier))
        if observed and (passed := self._recompute({result: gradient}, observed)):
            return [passed.get(one) for one in earlier]
        self._waiting[result] = gradient
        self._freed |= 0 if autograd.retains_graph() else saving
        return [None] * len(earlier)

    def gradients_of(self, group: list[int]) -> list[Tensor | None]:
        waiting, self._waiting = self._waiting, {}
        is_done = not waiting or (torch.is_grad_enabled() and self._recompute(waiting, []) == {})
        if not is_done:
            self._run_backward(waiting)
        # A parameter takes over a gradient that nothing else holds, and copies any other.
        return [self._ready.pop(index, None) for index in group]

    def _forget_gradients(self) -> None:
        self._arrived, self._waiting, self._ready = set(), {}, {}

    def _run_backward(self, waiting: dict[int, Tensor]) -> None:
        plan, indices = self._plan, self._inputs_reached(waiting)
        plan.retained.discard(self)
        if not self._inner:
            self._run_forward()
        given = {plan.positions[result]: gradient for result, gradient in waiting.items()}
        switches = plan.gates.switches(sum(1 << result for result in waiting), self._flags)
        if switches is not None and plan.gates.position in self._inner:
            given[plan.gates.position] = switches
        retain = autograd.retains_graph() or any(map(self._may_come_later, self._nodes))
        with _without_nan_check():
            found = autograd.run_backward(
                [self._inner[position] for position in given],
                list(given.values()),
                [self.inputs[index] for index in indices],
                retain,
            )
        if torch.is_grad_enabled():
            anchors = [*waiting.values(), *(self._originals[index] for index in indices)]
            found = tuple(g if g is None else _first_order([g], *anchors) for g in found)
        self._add(indices, found)
        if not retain:
            self._release()
        elif self._checkpoint and not autograd.retains_graph():
            plan.retained.add(self)

    def _release(self) -> None:
        self._plan.retained.discard(self)
        self._inner, self.inputs, self._originals, self._checkpoint = {}, [], [], None

    def _let_go(self) -> None:
        """A result that is only logged must not hold on to a whole step's activations."""
        if self._checkpoint and self._checkpoint.is_intact():
            self._inner, self.inputs = {}, []  # the graph can make them again
        else:
            self._release()

    def _run_forward(self) -> None:
        if not (self._checkpoint and self._checkpoint.is_intact()):
            raise RuntimeError(_CHANGED)
        self.inputs = self._detached(self._checkpoint.inputs({}))
        with self._checkpoint.as_before(), message_buffer.Messages() as messages:
            self._take_edges(list(self._compiled(*self.inputs)))
            messages.waiting.clear()

    def _may_come_later(self, result: int) -> bool:
        if (node := self._nodes[result]()) is None:
            return False
        is_allowed = not self._edges.results[result].saving & self._freed
        return is_allowed or (result not in self._arrived and autograd.will_run(node))

    def _inputs_reached(self, results: dict[int, Tensor]) -> list[int]:
        groups = {group for result in results for group in self._edges.results[result].groups}
        return [index for group in groups for index in self._edges.groups[group]]

    def _add(self, indices: list[int], gradients: Sequence[Tensor | None]) -> None:
        ready = self._ready
        for index, gradient in zip(indices, gradients, strict=True):
            if gradient is not None:
                ready[index] = ready[index] + gradient if index in ready else gradient

    def _is_observed(self, result: int) -> bool:
        reference, hooks = self._watched[result]
        if hooks or ((tensor := reference()) is not None and tensor.retains_grad):
            return True
        # The engine does not tell whether it is among those inputs, or only on the way to them.
        return autograd.has_chosen_inputs() and autograd.will_run(self._nodes[result]())

    def _recompute(self, given: dict[int, Tensor], stops: list[int]) -> dict[int, Any] | None:
        """In eager mode, up to the results in `stops`, whose gradients it returns. None if not."""
        graph, places = self._plan.eager_graph, self._plan.positions
        if not (graph and (checkpoint := self._checkpoint) and checkpoint.is_intact()):
            return None
        indices, creates_graph = self._inputs_reached(given), torch.is_grad_enabled()
        ends = {places[one]: self._watched[one][0]() if creates_graph else None for one in stops}
        with _without_nan_check():
            found = checkpoint.gradients(
                graph, {places[r]: g for r, g in given.items()}, indices, ends
            )
        self._add(indices, found[: len(indices)])
        return dict(zip(stops, found[len(indices) :], strict=True))


def _without_nan_check() -> contextlib.AbstractContextManager[object]:
    """An arm that was not taken may hold NaN. The gradients that leave the graph are checked."""
    if torch.is_anomaly_enabled():
        return torch.autograd.set_detect_anomaly(True, check_nan=False)
    return contextlib.nullcontext()


class _Inputs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, group: list[int], device: torch.device, *_: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.call, ctx.group = call, group
        return torch.empty(0, dtype=torch.float32, device=device)  # it picks the engine's thread

    @staticmethod
    @frames.never_compiled
    def backward(ctx: Any, *_: Any) -> tuple[Tensor | None, ...]:
        return None, None, None, *ctx.call.gradients_of(ctx.group)


class _Result(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, call: Call, result: int, earlier: list[int], value: list[Tensor], *edges: Tensor
    ) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.call, ctx.result, ctx.earlier, ctx.links = call, result, earlier, len(edges)
        return value[0]

    @staticmethod
    @frames.never_compiled
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        passed = ctx.call.receive(ctx.result, ctx.earlier, gradients[0])
        return None, None, None, None, *passed, *[None] * (ctx.links - len(passed))


class _FirstOrder(torch.autograd.Function):
    """Lies on every way from a gradient to what it depends on, so that none is missed silently."""

    @staticmethod
    def forward(ctx: Any, gradient: list[Tensor], *_: Tensor) -> Tensor:
        return gradient[0].detach()

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        raise RuntimeError(
            "torch.compile with aot_autograd does not currently support double backward"
        )


_first_order, _inputs, _result = map(autograd.applier, (_FirstOrder, _Inputs, _Result))
