"""The prologue made the write of an arm that was not taken."""

# ruff: noqa
import torch


def program(x: torch.Tensor, k: torch.Tensor, m: torch.Tensor):
    if m.any():
        k += 1
    return x.repeat(k.item())


CALLS = [
    (torch.tensor([1.0, 2.0]), torch.tensor(1), torch.tensor([False, False])),
    (torch.tensor([1.0, 2.0]), torch.tensor(1), torch.tensor([True, False])),
]
