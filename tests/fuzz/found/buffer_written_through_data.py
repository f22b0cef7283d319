"""A write through `.data` leaves the version counter as it was."""

# ruff: noqa
import random

import torch


class program(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.head = torch.nn.Parameter(torch.full((), 1.25, dtype=torch.float64))
        self.register_buffer("steps", torch.tensor(0))

    def forward(self, x: torch.Tensor, y: torch.Tensor, k: torch.Tensor):
        a = x * 2
        b = x * y
        h = (self.head * x.detach()).square().sum()
        p = x.flatten() * 3
        p = b.flatten()[: self.steps]
        self.steps.data.add_(k.abs())
        if -0.61 < a.max() < 1.13:
            a = a * random.random()
        return a, p, h


CALLS = [
    (
        torch.tensor(3.0, dtype=torch.float64, requires_grad=True),
        torch.tensor(-2.0, dtype=torch.float64),
        torch.tensor(3),
    ),
    (
        torch.tensor(-2.0, dtype=torch.float64, requires_grad=True),
        torch.tensor(0.0, dtype=torch.float64),
        torch.tensor(2),
    ),
    (
        torch.tensor(0.0, dtype=torch.float64, requires_grad=True),
        torch.tensor(0.0, dtype=torch.float64),
        torch.tensor(-1),
    ),
    (
        torch.tensor(2.0, dtype=torch.float64, requires_grad=True),
        torch.tensor(-0.25, dtype=torch.float64),
        torch.tensor(2),
    ),
]
USE = ["retain 0", "backward 1", "refill arguments"]
