"""A batched tensor hides that it needs gradients, so the untaken arm had no gate and gave NaN."""

# ruff: noqa
import torch


def scaled(t: torch.Tensor, size: torch.Tensor):
    if size > 1:
        t = t.sqrt()
    return t * 2


def program(x: torch.Tensor, k: torch.Tensor):
    return torch.vmap(scaled, (0, None))(x, k)


CALLS = [(torch.tensor([-1.0, 2.0], requires_grad=True), torch.tensor(0))]
