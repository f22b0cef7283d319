"""One variant of one model. It has a process to itself, since repairs and flags are global."""

from __future__ import annotations

import gc
import io
import os
import time
from collections.abc import Callable
from typing import Any

import torch

import transpile
from benchmarks import by_hand, cases, hooked, internals, models, timing
from benchmarks.cases import Case

SETTLING_CALLS = 4
"""Set-up on the first call, late repairs and CUDA-graph recording are over by then."""
TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-2}


class Subject:
    def __init__(
        self, case: Case, variant: str, batch: int, device: str, mode: str, cache: str
    ) -> None:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
        os.environ["TRITON_CACHE_DIR"] = os.path.join(cache, "triton")
        if variant == cases.REWRITTEN:
            hooked.import_again()
        elif variant == cases.HAND:
            by_hand.repair(case.model)
        elif variant == cases.FLAGS:
            internals.capture_data_dependent_values()
        self._case, self._variant, self._device, self._mode = case, variant, device, mode
        self._model = models.build(case.model, case.layers, case.training, device)
        self._inputs = models.inputs_for(case.model, batch, case.training, device)
        self._timed = self._step if case.training else self._forward
        self._clock = _device_clock if device == "cuda" else time.process_time
        self._call: Callable[..., Any] = self._model
        # The rate is tiny so that thousands of steps on one batch do not lead to denormals.
        self._optimizer = torch.optim.AdamW(self._model.parameters(), lr=1e-8, fused=True)
        torch.set_grad_enabled(case.training)
        torch.backends.cudnn.allow_tf32 = False  # it rounds by more than the tolerance
        if variant == cases.HAND and case.model in by_hand.CALLED_FIRST:
            self._forward()
        if variant == cases.NESTED:
            _mark_layers_as_regions(self._model)

    def start(self) -> dict[str, Any]:
        """Compiles, and reports what that took and what one call now launches."""
        clock = time.perf_counter if self._device == "cuda" else timing.cpu_with_children
        began = clock()
        if self._variant in (cases.OURS, cases.NESTED):
            self._call = transpile.compile(self._model, mode=self._mode)
        elif self._variant not in (cases.EAGER, cases.REWRITTEN):
            self._call = torch.compile(self._model, mode=self._mode)
        for _ in range(SETTLING_CALLS):
            self._results()
        seconds = clock() - began
        with internals.launches() as forward:
            self._forward()
        with internals.launches() as whole:
            self._results()
        if self._variant == cases.REWRITTEN:
            self._switch = hooked.Switch(self._results)
        self._compilations = internals.compilations()
        gc.collect()
        gc.freeze()
        return {
            "seconds": seconds,
            "graphs": forward["graphs"],
            "CUDA graphs": whole["CUDA graphs"],
            "cache": internals.disk_cache(),
        }

    def outcome(self) -> bytes:
        """The outputs, and the gradients if it trains."""
        saved = io.BytesIO()
        torch.save(self._results(), saved)
        return saved.getvalue()

    def check(self, expected: bytes) -> None:
        results, wanted = self._results(), torch.load(io.BytesIO(expected))
        tolerance = TOLERANCES[models.MODELS[self._case.model].dtype]
        if self._variant == cases.REWRITTEN and self._device == "cpu":  # CUDA sums in any order
            tolerance = 0
        torch.testing.assert_close(results, wanted, rtol=tolerance, atol=tolerance)

    def disturb(self) -> bool:
        """Makes the inputs take the other arm or fail the check. False if the model has neither."""
        disturb = models.MODELS[self._case.model].disturb
        if disturb:
            disturb(self._inputs)
        return disturb is not None

    def time(self) -> float:
        """Seconds for one call or one training step."""
        seconds = timing.per_call(self._timed, self._clock)
        if internals.compilations() != self._compilations:
            raise RuntimeError("it is still compiling")
        return seconds

    def overhead(self, rounds: int) -> dict[str, Any]:
        """Of the rewritten code, against the original in the same process."""
        ratios = self._switch.ratios(self._timed, rounds, self._clock)
        return {"functions": len(self._switch.forms), "ratios": ratios}

    def _forward(self) -> Any:
        if self._mode == "reduce-overhead":
            torch.compiler.cudagraph_mark_step_begin()
        return self._call(**self._inputs)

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


def _device_clock() -> float:
    torch.cuda.synchronize()
    return time.perf_counter()


def _mark_layers_as_regions(model: torch.nn.Module) -> None:
    stacks = (module for module in model.modules() if isinstance(module, torch.nn.ModuleList))
    for layer in {type(stack[0]) for stack in stacks}:
        layer.forward = torch.compiler.nested_compile_region(layer.forward)
