"""Helpers for the tests of registered operators."""

import itertools

import torch

from transpile.graph import OperatorModule

_numbers = itertools.count()
OPAQUE = {"pure": True, "differentiable": False}


def fresh_module():
    torch.compiler.reset()
    return OperatorModule(f"tested{next(_numbers)}")


def same(x):
    return x


def whole(function, backend="aot_eager", **options):
    return torch.compile(function, backend=backend, fullgraph=True, **options)


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)
