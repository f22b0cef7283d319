"""A draw that `ahead` marks is still a draw, so a second rewrite leaves its branch alone."""

# ruff: noqa
import numpy
import torch


class program(torch.nn.Module):
    def forward(self, x: torch.Tensor):
        if is_large(x * 2):
            x = x * float(numpy.random.choice(3))
        return x + 1


def is_large(t: torch.Tensor):
    return bool((t > 1).any())


CALLS = [(torch.zeros(3),), (torch.ones(3),)]
