"""What is measured: the models, their modes, the batch sizes and the variants."""

from __future__ import annotations

from typing import NamedTuple

PINS = {"transformers": "5.17.0", "peft": "0.22.0", "diffusers": "0.43.0"}
BATCHES = {"small": 2, "large": 64}

EAGER, REWRITTEN = "eager", "rewritten eager"
TORCH, CONTROL, FLAGS = "torch.compile", "torch.compile again", "capture flags"
OURS, HAND = "ours", "by hand"
COMPILED = (TORCH, FLAGS, OURS, HAND)


class Case(NamedTuple):
    model: str
    training: bool = False
    layers: int = 2
    draws: bool = False
    """Its results depend on random numbers."""
    library: str = "transformers"
    """The one of `PINS` that it needs, besides transformers."""

    @property
    def name(self) -> str:
        depth = f", {self.layers} layer{'s' * (self.layers > 1)}" if self.layers != 2 else ""
        return f"{self.model}, {'training' if self.training else 'inference'}{depth}"


# OPT and BART break only in training.
CASES = (
    Case("Llama"),
    Case("Phi-3"),
    Case("Marian"),
    Case("XLM"),
    Case("CTRL"),
    Case("LLaVA"),
    Case("BART classifier"),
    Case("VideoMAE"),
    Case("Switch"),
    Case("OPT", training=True),
    Case("BART", training=True),
    Case("Llama", training=True),
    Case("XLM", training=True),
)
DEEP_CASES = (
    Case("OPT", training=True, layers=12),
    Case("Marian", layers=12),
    Case("BART with LoRA", training=True, layers=1, library="peft"),
    Case("Stack", layers=100),
)
"""Models that break in their layer loop, so that torch.compile compiles one layer for all."""
PRETRAINED_CASES = (
    Case("Whisper", training=True),
    Case("wav2vec2", training=True, draws=True),
    Case("SmolLM2"),
    Case("DDPM", draws=True, library="diffusers"),
)
