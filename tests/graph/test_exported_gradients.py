"""An optimised program can still be trained, or is refused."""

import pytest
import torch
from torch import nn

from transpile.graph import Pipeline

X = torch.linspace(-2, 3, 8).view(4, 2)


class Holding(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.norm = function, nn.BatchNorm1d(2)
        self.weight, self.square = nn.Parameter(X[1] * 2), nn.Parameter(torch.ones(256, 256))
        self.register_buffer("mean", torch.ones(2))

    def forward(self, x):
        return self.function(self, x)


def written_after_the_block(self, x):
    with torch.no_grad():
        y = x * self.weight
    y += self.weight
    return y * 2 + self.weight


def moving_average(self, x):
    y = x * self.weight
    with torch.no_grad():
        self.mean.mul_(0.9).add_(y.mean(0) * 0.1)
    return y - self.mean


def copy_of_a_buffer(self, x):
    y = x * self.weight * self.mean.clone()
    self.mean += 1
    return y


def copy_of_the_input(self, x):
    return x.clone() * self.weight


def copy_for_the_caller(self, x):
    return (x * self.weight).sigmoid().clone()


def batch_norm(self, x):
    return self.norm(x * self.weight) ** 3


def select_without_gates(self, x):
    x = -x.repeat(24, 128).abs() - 1
    other = (x.abs() @ self.square).log() * self.weight[0]
    return torch.where(x.sum() < 0, (x @ self.square).relu(), other)


@pytest.mark.parametrize(
    "function",
    [
        written_after_the_block,
        moving_average,
        copy_of_a_buffer,
        copy_of_the_input,
        copy_for_the_caller,
        batch_norm,
        select_without_gates,
    ],
)
def test_two_steps_give_the_gradients_and_the_buffers_of_eager_mode(function):
    def steps(model):
        for _ in range(2):
            x = X.clone()
            y = model(x)
            if function is copy_of_the_input:
                x += 1
            if function is copy_for_the_caller:
                y += 1
            y.sum().backward()
        assert not any(buffer.requires_grad for buffer in model.buffers())
        return {name: p.grad for name, p in model.named_parameters()}, dict(model.named_buffers())

    program = Pipeline().run(torch.export.export(Holding(function), (X,)))
    torch.testing.assert_close(steps(program.module()), steps(Holding(function)))


def rounded_in_place(self, x):
    y = x * self.weight
    with torch.no_grad():
        y.round_()
    return y * 3 + self.weight


def clamped_weight(self, x):
    with torch.no_grad():
        self.weight.clamp_(-0.5, 0.5)
    return x * self.weight


def written_through_detach(self, x):
    y = (x * 2).detach()
    y += self.weight
    return y


@pytest.mark.parametrize("function", [rounded_in_place, clamped_weight, written_through_detach])
def test_a_write_that_autograd_does_not_see_is_refused_unless_frozen(function):
    program = torch.export.export(Holding(function), (X,))
    with pytest.raises(ValueError, match=r"test_exported_gradients.py:\d+: .*freeze=True"):
        Pipeline().run(program)
    assert torch.equal(Pipeline(freeze=True).run(program).module()(X), Holding(function)(X))
