"""The prologue wrote to the caller's tensor, which it was given as `out`."""

# ruff: noqa
import torch


def program(x: torch.Tensor, k: torch.Tensor):
    torch.add(k, 1, out=k)
    return x[:k] * 2


CALLS = [(torch.tensor([1.0, 2.0, 3.0, 4.0]), torch.tensor(0))]
