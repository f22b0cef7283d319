"""A write through `.data` leaves the version counter of an argument as it was."""

# ruff: noqa
import torch


def program(x: torch.Tensor, y: torch.Tensor, k: torch.Tensor, m: torch.Tensor):
    a = x + y
    b = y + 1
    p = x.flatten() * 3
    places = (m & (a < -0.61)).flatten().nonzero()
    if len(places):
        p = x.flatten()[places[0, 0] : places[-1, 0] + 1]
    before = k + 1
    k.data.sub_(1)
    p = b.flatten()[:before]
    return a, p


CALLS = [
    (
        torch.tensor([[1.0, 2.0, 2.0], [0.25, 0.25, 0.5]], dtype=torch.float64),
        torch.tensor([[0.5, 2.0, 0.25], [0.5, 3.0, 0.25]], dtype=torch.float64),
        torch.tensor(0),
        torch.tensor([[False, False, True], [False, True, False]]),
    ),
    (
        torch.tensor([[-0.5, -2.0, -2.0], [-0.5, -0.25, -0.25]], dtype=torch.float64),
        torch.tensor([[-0.5, -2.0, -2.0], [-0.5, -0.25, -0.25]], dtype=torch.float64),
        torch.tensor(2),
        torch.tensor([[False, False, False], [False, False, False]]),
    ),
    (
        torch.tensor([[0.0, 0.0, 0.0], [0.0, 0.0, 0.0]], dtype=torch.float64),
        torch.tensor([[4.0, -2.0, 1.5], [0.25, 0.25, 0.0]], dtype=torch.float64),
        torch.tensor(4),
        torch.tensor([[True, False, False], [False, False, False]]),
    ),
    (
        torch.tensor([[0.0, 0.0, 0.0], [0.0, 0.0, 0.0]], dtype=torch.float64),
        torch.tensor([[0.0, 0.0, 0.0], [0.0, 0.0, 0.0]], dtype=torch.float64),
        torch.tensor(0),
        torch.tensor([[False, False, True], [False, True, False]]),
    ),
    (
        torch.tensor([[0.0, 0.0, 0.0], [0.0, 0.0, 0.0]], dtype=torch.float64),
        torch.tensor([[-1.0, -0.25, -0.5], [-0.25, -0.25, -0.5]], dtype=torch.float64),
        torch.tensor(0),
        torch.tensor([[True, True, True], [False, True, True]]),
    ),
    (
        (shared := torch.tensor([[0.0, 0.0, 0.0], [0.0, 0.0, 0.0]], dtype=torch.float64)),
        shared.view_as(shared),
        torch.tensor(4),
        torch.tensor([[False, False, False], [False, True, False]]),
    ),
]
USE = ["backward all"]
