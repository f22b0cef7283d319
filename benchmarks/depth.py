"""Models whose structure, and not their size, makes them slow to compile."""

from __future__ import annotations

import torch

from benchmarks import models
from benchmarks.cases import Case
from benchmarks.workload import Workload


class _Layer(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.linear = torch.nn.Linear(models.WIDTH, models.WIDTH)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        hidden = hidden + self.linear(hidden).tanh()
        if hidden.abs().max() > 6:  # true in some of the layers
            hidden = hidden / 2
        return hidden


class _Stack(torch.nn.Module):
    def __init__(self, layers: int) -> None:
        super().__init__()
        self.layers = torch.nn.ModuleList(_Layer() for _ in range(layers))

    def forward(self, hidden: torch.Tensor) -> dict[str, torch.Tensor]:
        for layer in self.layers:
            hidden = layer(hidden)
        return {"hidden": hidden}


def _stack(case: Case, batch: int, device: str) -> Workload:
    torch.manual_seed(0)
    hidden = torch.randn(batch, models.TOKENS, models.WIDTH).to(device)
    model = _Stack(case.layers).to(device).eval()
    return Workload(model, {"hidden": hidden}, lambda inputs: inputs["hidden"].mul_(8))


def _lora(case: Case, batch: int, device: str) -> Workload:
    import peft

    bart = models.workload(case._replace(model="BART"), batch, device)
    bart.model.gradient_checkpointing_enable()
    # By default one factor starts at zero, so any gradient of the other would be zero too.
    config = peft.LoraConfig(
        task_type="SEQ_2_SEQ_LM", target_modules=["q_proj", "v_proj"], init_lora_weights=False
    )
    return bart._replace(model=peft.get_peft_model(bart.model, config).train(), is_scaled=True)


WORKLOADS = {"Stack": _stack, "BART with LoRA": _lora}
