"""A graph that is compiled for two views of one tensor must not serve separate tensors."""

# ruff: noqa
import torch


def program(x: torch.Tensor, y: torch.Tensor, m: torch.Tensor):
    a = x * 2
    if len(m.nonzero()) < 1:
        y.add_(1)
    return a


MASK = torch.tensor([False, False])
CALLS = [
    ((s := torch.tensor([1.0, 2.0])), s.view(2), MASK),
    (torch.tensor([1.0, 2.0]), torch.tensor([3.0, 4.0]), MASK),
]
