"""The guard must raise before anything is allocated with the size that it rejects."""

# ruff: noqa
import torch


def program(x, k: torch.Tensor):
    if k > 2:
        raise ValueError("bad input")
    return torch.ones(torch.where(k > 2, 2**50, k + 1))


CALLS = [(torch.tensor([1.0, 2.0]), torch.tensor(1)), (torch.tensor([1.0, 2.0]), torch.tensor(3))]
