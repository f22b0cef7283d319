"""One call with two views of a tensor must not leave a graph for them that later calls use."""

# ruff: noqa
import torch


def program(x: torch.Tensor, y: torch.Tensor):
    a = x * 2
    y.neg_()
    if y.sum() > 0:
        a = a.repeat(2)
    return a


CALLS = [
    (torch.tensor([1.0, 2.0]), torch.tensor([3.0, 4.0])),
    ((s := torch.tensor([1.0, 2.0])), s.view(2)),
    (torch.tensor([1.0, 2.0]), torch.tensor([-3.0, -4.0])),
]
