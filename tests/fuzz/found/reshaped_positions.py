"""AOTAutograd gave a tensor from the prologue sizes of its own, which no guard could name."""

# ruff: noqa
import torch


def program(x: torch.Tensor):
    p = (x > 0).nonzero().flatten()
    return p.reshape(-1, 2).sum(1)


CALLS = [(torch.tensor([1.0, 2.0, -3.0]),)]
