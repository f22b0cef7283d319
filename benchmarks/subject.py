"""One variant of one model. It has a process to itself, since repairs and flags are global."""

from __future__ import annotations

import gc
import io
import os
from typing import Any

import numpy
import torch

import transpile
from benchmarks import (
    agreement,
    by_hand,
    cases,
    depth,
    hooked,
    internals,
    memory,
    models,
    pretrained,
    timing,
)
from benchmarks.cases import Case
from benchmarks.workload import Call

SETTLING_CALLS = 4
"""Set-up on the first call, late repairs and CUDA-graph recording are over by then."""
TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-2}
_WORKLOADS = depth.WORKLOADS | pretrained.WORKLOADS
_SEEDS = 50


class Subject:
    def __init__(
        self, case: Case, variant: str, batch: int, device: str, mode: str, cache: str
    ) -> None:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
        os.environ["TRITON_CACHE_DIR"] = os.path.join(cache, "triton")
        os.environ["TRANSPILE_CACHE_DIR"] = os.path.join(cache, "transpile")
        if variant == cases.REWRITTEN:
            hooked.import_again()
        elif variant == cases.HAND:
            by_hand.repair(case.model)
        elif variant == cases.FLAGS:
            internals.capture_data_dependent_values()
        self._case, self._variant, self._device, self._mode = case, variant, device, mode
        self._workload = _WORKLOADS.get(case.model, models.workload)(case, batch, device)
        self._model = self._workload.model
        self._seed: int | None = None
        self._timed = self._step if case.training else self._forward
        self._clock = timing.clock_for(device)
        self._call: Call = self._model
        # The rate is tiny so that thousands of steps on one batch do not lead to denormals.
        self._optimizer = torch.optim.AdamW(self._model.parameters(), lr=1e-8, fused=True)
        torch.set_grad_enabled(case.training)
        torch.backends.cudnn.allow_tf32 = False  # it rounds by more than the tolerance
        if variant == cases.HAND and case.model in by_hand.CALLED_FIRST:
            self._forward()

    def draw_as_eager_mode(self) -> None:
        """Comes before `start`. transpile has to keep NumPy's stream by itself."""
        internals.draw_as_eager_mode(numpy_too=self._variant != cases.OURS)

    def start(self) -> dict[str, Any]:
        """Compiles, and reports what that took and what one call now launches."""
        clock = timing.cpu_with_children
        began = clock()
        if self._variant == cases.OURS:
            self._call = transpile.compile(self._model, mode=self._mode)
        elif self._variant not in (cases.EAGER, cases.REWRITTEN):
            self._call = torch.compile(self._model, mode=self._mode)
        for _ in range(SETTLING_CALLS):
            self._results()
        seconds = clock() - began
        if self._case.draws:
            self._choose_seed()
        with internals.launches() as forward:
            self._forward()
        with internals.launches() as whole:
            began = clock()
            self._results()
            seconds -= SETTLING_CALLS * (clock() - began)  # at real sizes, running takes a while
        if whole["errors"]:  # or eager mode would be checked against itself
            raise RuntimeError("a graph raised, and the call fell back to eager mode")
        if self._variant == cases.REWRITTEN:
            self._switch = hooked.Switch(self._results)
        self._compilations = internals.compilations()
        gc.collect()
        gc.freeze()
        return {
            "seconds": seconds,
            "graphs": forward["graphs"] / self._workload.calls,
            "CUDA graphs": whole["CUDA graphs"] / self._workload.calls,
            "cache": internals.disk_cache(),
        }

    def outcome(self) -> bytes:
        """The outputs, and the gradients if it trains."""
        saved = io.BytesIO()
        torch.save(self._results(), saved)
        return saved.getvalue()

    def check(self, expected: bytes) -> None:
        results, wanted = self._results(), torch.load(io.BytesIO(expected))
        if self._workload.is_scaled:
            agreement.assert_close_at_scale(results, wanted)
            return
        tolerance = TOLERANCES[next(self._model.parameters()).dtype]
        if self._variant == cases.REWRITTEN and self._device == "cpu":  # CUDA sums in any order
            tolerance = 0
        torch.testing.assert_close(results, wanted, rtol=tolerance, atol=tolerance)

    def check_finite(self) -> None:
        """All that can be asked of results whose random numbers are not eager mode's."""
        for name, value in self._results().items():
            if not value.isfinite().all():
                raise AssertionError(f"{name} is not finite")

    def disturb(self) -> bool:
        """Makes the inputs take the other arm or fail the check. False if the model has neither."""
        if disturb := self._workload.disturb:
            disturb(self._workload.inputs)
        return disturb is not None

    def time(self) -> float:
        """Seconds for one call or one training step."""
        seconds = timing.per_call(self._timed, self._clock)
        self._require_steady_state()
        return seconds / self._workload.calls

    def memory(self) -> int:
        """Peak bytes, gradients included, besides the weights and the optimizer's state."""
        self._optimizer.zero_grad()
        peak = memory.peak(self._timed, self._device)
        self._require_steady_state()
        return peak

    def overhead(self, rounds: int) -> dict[str, Any]:
        """Of the rewritten code, against the original in the same process."""
        ratios = self._switch.ratios(self._timed, rounds, self._clock)
        return {"functions": len(self._switch.forms), "ratios": ratios}

    def _choose_seed(self) -> None:
        """Variants draw different numbers, so each takes a seed of its own for the same work."""
        for seed in range(_SEEDS):
            self._seed = seed
            self._results()
            if self._workload.is_typical():
                return
        raise RuntimeError(f"none of {_SEEDS} seeds gives a typical step")

    def _require_steady_state(self) -> None:
        if internals.compilations() != self._compilations:
            raise RuntimeError("it is still compiling")
        if not self._workload.is_typical():
            raise RuntimeError("the same seed gave another amount of work")

    def _forward(self) -> Any:
        if self._seed is not None:
            torch.manual_seed(self._seed)
            numpy.random.seed(self._seed)
        if self._mode == "reduce-overhead":
            torch.compiler.cudagraph_mark_step_begin()
        return self._workload.run(self._call, self._workload.inputs)

    def _step(self) -> None:
        self._optimizer.zero_grad()
        self._forward().loss.backward()
        self._optimizer.step()

    def _results(self) -> dict[str, torch.Tensor]:
        self._optimizer.zero_grad()
        outputs = self._forward()
        results = {name: value for name, value in outputs.items() if torch.is_tensor(value)}
        if self._case.training:
            outputs.loss.backward()
            parameters = self._model.named_parameters()
            results |= {name: p.grad for name, p in parameters if p.grad is not None}
        return {name: value.detach().to("cpu", copy=True) for name, value in results.items()}
