"""Published checkpoints at their real sizes, in float32, on made-up inputs.

Each has its own batch size, to keep a step near a second on one core.
"""

from __future__ import annotations

import copy
from typing import Any

import torch

from benchmarks.cases import Case
from benchmarks.workload import Call, Inputs, Workload

_PROMPT, _LABELS, _SAMPLES_PER_SECOND = 32, 12, 16_000
_LOOP = 10
"""Calls in a loop. More than Dynamo's 8 recompilations, so that a graph for each would show."""


def _load(architecture: str, name: str, device: str, **config: Any) -> Any:
    import transformers

    transformers.logging.disable_progress_bar()
    model = getattr(transformers, architecture).from_pretrained(name, dtype=torch.float32, **config)
    torch.manual_seed(0)
    return model.to(device)


def _whisper(case: Case, batch: int, device: str) -> Workload:
    """Whisper pads every clip to 30 seconds. Its config has no dropout, layerdrop or masking."""
    name = "openai/whisper-tiny"
    model = _load("WhisperForConditionalGeneration", name, device, use_cache=False).train()
    frames = 2 * model.config.max_source_positions
    inputs = {
        "input_features": torch.randn(1, model.config.num_mel_bins, frames, device=device) / 2,
        "labels": torch.randint(model.config.eos_token_id, (1, _LABELS), device=device),
    }
    return Workload(model, inputs, is_scaled=True)


def _wav2vec2(case: Case, batch: int, device: str) -> Workload:
    """Two clips of a second, with dropout, layerdrop and SpecAugment."""
    model = _load("Wav2Vec2ForCTC", "facebook/wav2vec2-base-960h", device).train()
    model.freeze_feature_encoder()
    torch.nn.init.uniform_(model.wav2vec2.masked_spec_embed)  # the checkpoint lacks it
    inputs = {
        "input_values": torch.randn(2, _SAMPLES_PER_SECOND, device=device),
        "labels": torch.randint(1, model.config.vocab_size, (2, _LABELS), device=device),
    }
    layers = model.wav2vec2.encoder.layers

    def is_typical() -> bool:
        gradients = (layer.final_layer_norm.weight.grad for layer in layers)
        skipped = sum(gradient is None or not gradient.any() for gradient in gradients)
        return skipped == round(model.config.layerdrop * len(layers))

    return Workload(model, inputs, is_typical=is_typical, is_scaled=True)


def _smollm(case: Case, batch: int, device: str) -> Workload:
    """Greedy decoding. As in `generate`, the prompt is not for the compiled model."""
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e5}
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = _load("LlamaForCausalLM", name, device, rope_parameters=rope)
    prompt = torch.randint(model.config.vocab_size, (1, _PROMPT + 1), device=device)
    with torch.no_grad():
        filled = model(prompt[:, :-1]).past_key_values

    def decode(call: Call, inputs: Inputs) -> dict[str, torch.Tensor]:
        cache, token, scores = copy.deepcopy(filled), prompt[:, -1:].clone(), []
        for position in range(inputs["start"], inputs["start"] + _LOOP):
            positions = torch.full((1, 1), position, device=device)
            logits = call(input_ids=token, position_ids=positions, past_key_values=cache).logits
            score, token = logits.max(-1)
            scores.append(score)
        # To keep all logits would take more memory than the model does.
        return {"scores": torch.cat(scores), "last logits": logits}

    def cross_context(inputs: Inputs) -> None:
        inputs["start"] = model.config.max_position_embeddings - _LOOP // 2

    return Workload(model, {"start": _PROMPT}, cross_context, decode, _LOOP, is_scaled=True)


class _Denoiser(torch.nn.Module):
    """The body of the loop in diffusers' DDPM pipeline."""

    def __init__(self, name: str) -> None:
        import diffusers

        super().__init__()
        self.unet = diffusers.UNet2DModel.from_pretrained(name)
        self.scheduler = diffusers.DDPMScheduler.from_pretrained(name)
        self.scheduler.set_timesteps(_LOOP)

    def forward(self, image: torch.Tensor, timestep: torch.Tensor) -> torch.Tensor:
        return self.scheduler.step(self.unet(image, timestep).sample, timestep, image).prev_sample


def _ddpm(case: Case, batch: int, device: str) -> Workload:
    model = _Denoiser("google/ddpm-cifar10-32").to(device).eval()

    def sample(call: Call, inputs: Inputs) -> dict[str, torch.Tensor]:
        image = inputs["noise"]
        for timestep in model.scheduler.timesteps:
            image = call(image, timestep).clone()
        return {"image": image}

    torch.manual_seed(0)
    noise = torch.randn(1, 3, 32, 32, device=device)
    return Workload(model, {"noise": noise}, run=sample, calls=_LOOP, is_scaled=True)


WORKLOADS = {"Whisper": _whisper, "wav2vec2": _wav2vec2, "SmolLM2": _smollm, "DDPM": _ddpm}
