"""A graph that is compiled for separate tensors must not miss a write through a view."""

# ruff: noqa
import torch


def program(x: torch.Tensor, y: torch.Tensor, m: torch.Tensor):
    y.add_(1)
    n = len(m.nonzero())
    return x * (n + 1)


MASK = torch.tensor([False, False])
CALLS = [
    (torch.tensor([1.0, 2.0]), torch.tensor([3.0, 4.0]), MASK),
    ((s := torch.tensor([1.0, 2.0])), s.view(2), MASK),
]
