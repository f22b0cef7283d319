"""Models that need a rewrite."""

import torch
from torch import nn


class SharedProduct(nn.Module):
    """The arms differ before and after the layer, and the second gives NaN when it is not taken."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(160, 160)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        if x.max() > 100:
            raise ValueError("the input is too large")
        self.calls += 1
        if x.mean() > self.layer.bias.mean():  # With a weight in it, it is not decided ahead.
            return self.layer(x.relu()).tanh()
        return self.layer((-x).sqrt()).sin() * 1


def arms():
    torch.manual_seed(0)
    return torch.rand(32, 160) + 0.1, -torch.rand(32, 160) - 0.1


def step(model, call, x):
    """The result and all gradients."""
    x = x.clone().requires_grad_()
    y = call(x)
    return y, torch.autograd.grad(y.square().sum(), [x, *model.parameters()])
