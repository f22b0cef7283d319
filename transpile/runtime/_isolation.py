"""Isolates a compiled graph from autograd, and gives each result the edges of eager mode.

The graph runs on detached inputs. Each result then gets a node of its own, which leads only to the
inputs that it depends on, by way of a node for each group of them. The results' nodes collect their
gradients, and the first group to be reached runs the graph's backward, once for all of them.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from transpile.runtime import _held
from transpile.runtime._outputs import Flags
from transpile.runtime._private import autograd, nodes
from transpile.runtime._private.hooks import Compiled
from transpile.runtime._wiring import Wiring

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

    def __init__(self, wiring: Wiring, compiled: Compiled, originals: Sequence[Any]) -> None:
        for earlier in list(wiring.retained) if wiring.retained else ():
            earlier._let_go()
        self._wiring, self._compiled, self._originals = wiring, compiled, list(originals)
        self.inputs = self._detached(originals)
        may_repeat = wiring.can_recompute or wiring.allows_two_passes
        self._can_repeat = may_repeat and not wiring.state.obstacle
        saves = self._can_repeat and not wiring.state.is_empty
        self._saved = wiring.state.save(originals) if saves else None
        self._inner: dict[int, Any] = {}
        """By position, the edges into the graph's own node."""
        self._nodes: dict[int, weakref.ref[Any]] = {}
        self._watched: dict[int, tuple[weakref.ref[Tensor], dict[int, Any]]] = {}
        self._backward, self._freed = -1, 0
        self._arrived: set[int] = set()
        self._waiting: dict[int, Tensor] = {}
        self._ready: dict[int, Tensor] = {}

    def connect(self, results: list[Any], flags: Flags | None) -> None:
        wiring, self._edges = self._wiring, self._wiring.edges(flags)
        tracked = [at for at in wiring.positions if results[at].requires_grad]
        if not tracked:
            return
        if not wiring.knows_backend:
            check = functools.partial(self._draws_as_eager, {at: results[at] for at in tracked})
            wiring.note_backend([results[position] for position in tracked], self.inputs, check)
        self._versions = self._current_versions() if self._can_repeat else None
        self._take_edges(results)
        with autograd.gradients_on():
            self._add_nodes(results, results[tracked[0]].device)
            # A write may give an input a history that leads here, and so make a cycle.
            for index in wiring.state.written:
                if not (old := self._originals[index]).requires_grad:
                    self._originals[index] = old.detach()
                elif not old.is_leaf:
                    self._originals[index] = old.clone()

    def _detached(self, inputs: Sequence[Any]) -> list[Any]:
        detached = list(inputs)
        for index in self._wiring.inputs:
            detached[index] = inputs[index].detach().requires_grad_()
        return detached

    def _take_edges(self, results: list[Any]) -> None:
        for position in (*self._wiring.positions, self._wiring.gates.position):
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
        passes_results = self._wiring.can_recompute
        for result, (groups, earlier, _) in self._edges.results.items():
            if (position := self._wiring.positions[result]) in self._inner:
                earlier = [one for one in earlier if one in made] if passes_results else []
                edges = [made[one] for one in earlier] + [links[group] for group in groups]
                made[result] = _result(self, result, earlier, [results[position]], *edges)
                results[position], self._nodes[result] = made[result], weakref.ref(
                    made[result].grad_fn
                )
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
        passed: dict[int, Tensor] = {}
        if gradient is not None:
            saving = self._edges.results[result].saving
            if saving & self._freed_before or not self._originals:
                raise RuntimeError(_FREED)
            observed = list(filter(self._is_observed, earlier))
            if observed and self._can_recompute():
                passed = self._recompute({result: gradient}, observed)
            else:
                self._waiting[result] = gradient
                self._freed |= 0 if autograd.retains_graph() else saving
        return [passed.get(one) for one in earlier]

    def gradients_of(self, group: list[int]) -> list[Tensor | None]:
        waiting, self._waiting = self._waiting, {}
        if waiting and torch.is_grad_enabled() and self._can_recompute():
            self._recompute(waiting, [])
        elif waiting:
            self._run_backward(waiting)
        # A parameter takes over a gradient that nothing else holds, and copies any other.
        return [self._ready.pop(index, None) for index in group]

    def _forget_gradients(self) -> None:
        self._arrived, self._waiting, self._ready = set(), {}, {}

    def _run_backward(self, waiting: dict[int, Tensor]) -> None:
        wiring, indices = self._wiring, self._inputs_reached(waiting)
        wiring.retained.discard(self)
        if not self._inner:
            self._run_forward()
        given = {wiring.positions[result]: gradient for result, gradient in waiting.items()}
        switches = wiring.gates.switches(sum(1 << result for result in waiting))
        if switches is not None and wiring.gates.position in self._inner:
            given[wiring.gates.position] = switches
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
        elif self._can_repeat and not autograd.retains_graph():
            wiring.retained.add(self)

    def _release(self) -> None:
        self._wiring.retained.discard(self)
        self._inner, self.inputs, self._originals, self._saved = {}, [], [], None

    def _let_go(self) -> None:
        """A result that is only logged must not hold on to a whole step's activations."""
        if self._is_unchanged():
            self._inner, self.inputs = {}, []  # the graph can make them again
        else:
            self._release()

    def _run_forward(self) -> None:
        if not self._is_unchanged():
            raise RuntimeError(_CHANGED)
        self.inputs = self._detached(self._as_they_came(self._originals))
        with self._as_before(), _held.Messages() as messages:
            self._take_edges(list(self._compiled(*self.inputs)))
            messages.waiting.clear()

    def _as_they_came(self, inputs: Sequence[Any]) -> list[Any]:
        """With copies of those that the graph writes."""
        restored = list(inputs)
        for index, contents in self._saved.tensors.items() if self._saved else ():
            with torch.enable_grad():
                restored[index] = inputs[index].clone()
            restored[index].data.copy_(contents)
        return restored

    @contextlib.contextmanager
    def _as_before(self) -> Iterator[None]:
        draws = self._saved.same_draws() if self._saved else contextlib.nullcontext()
        with draws, self._wiring.modes.restored():
            yield

    def _draws_as_eager(self, results: dict[int, Tensor]) -> bool:
        """A backend may draw other random numbers than eager mode, as Inductor does."""
        after = self._saved.generator_states()  # type: ignore[union-attr]
        inputs = [one.detach() if torch.is_tensor(one) else one for one in self._originals]
        with self._as_before():
            again = self._wiring.recomputation.run(self._as_they_came(inputs), {})  # type: ignore[union-attr]
            is_alike = all(map(torch.equal, after, self._saved.generator_states()))  # type: ignore[union-attr]
        return is_alike and all(
            torch.allclose(again[at], result, rtol=1e-2, atol=1e-3, equal_nan=True)
            for at, result in results.items()
        )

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

    def _can_recompute(self) -> bool:
        return self._wiring.can_recompute and self._is_unchanged()

    def _is_unchanged(self) -> bool:
        return self._versions == self._current_versions()

    def _current_versions(self) -> list[int]:
        saved = self._saved.tensors if self._saved else ()
        return nodes.versions(t for index, t in enumerate(self._originals) if index not in saved)

    def _recompute(self, given: dict[int, Tensor], observed: list[int]) -> dict[int, Tensor]:
        """Stops at the `observed` results, and returns their gradients."""
        wiring, indices, ends = self._wiring, self._inputs_reached(given), dict[int, Tensor]()
        creates_graph = torch.is_grad_enabled()

        def stop_at(result: int) -> Callable[[Tensor], Tensor]:
            def replace(value: Tensor) -> Tensor:
                real = self._watched[result][0]() if creates_graph else None
                ends[result] = _entry(value.detach().requires_grad_() if real is None else real)
                return ends[result]

            return replace

        inputs = [one.detach() if torch.is_tensor(one) else one for one in self._originals]
        with torch.enable_grad():
            starts = [_entry(self._originals[index]) for index in indices]
            for index, start in zip(indices, starts, strict=True):
                inputs[index] = start
        replaced = {wiring.positions[result]: stop_at(result) for result in observed}
        with self._as_before():
            results = wiring.recomputation.run(self._as_they_came(inputs), replaced)  # type: ignore[union-attr]
        with _without_nan_check():
            found = torch.autograd.grad(
                [results[wiring.positions[result]] for result in given],
                [*starts, *ends.values()],
                list(given.values()),
                create_graph=creates_graph,
                allow_unused=True,
            )
        self._add(indices, found[: len(starts)])
        return dict(zip(ends, found[len(starts) :], strict=True))


def _entry(tensor: Tensor) -> Tensor:
    """A node at which a gradient can be taken without running the hooks of `tensor`."""
    with torch.enable_grad():
        return tensor.view_as(tensor) if tensor.layout == torch.strided else tensor.clone()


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
    @autograd.uncompiled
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
    @autograd.uncompiled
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
