"""`torch.autograd.grad` in a forward, and one tensor twice in an `autograd.Function`."""

import pytest
import torch
from support.programs import assert_kept, assert_one_graph, compare, rewritten
from torch import nn

from transpile.runtime._private.unsupported_calls import TRACES_GRAD

ROWS = [(torch.randn(2, 3),), (torch.randn(2, 3),)]
TRACKED = [(torch.randn(2, 3, requires_grad=True),)]
traces_grad = pytest.mark.skipif(not TRACES_GRAD, reason="this torch keeps the break, or is wrong")


class Forces(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(3, 4), nn.SiLU(), nn.Linear(4, 1))

    def forward(self, x):
        x.requires_grad_(True)
        energy = self.net(x).sum()
        return energy, -torch.autograd.grad(energy, x, create_graph=True)[0]


class Penalty(Forces):
    def forward(self, x):
        mixed = (0.3 * x + 0.7 * x.flip(0)).requires_grad_()
        score = self.net(mixed)
        (slope,) = torch.autograd.grad(
            outputs=score, inputs=mixed, grad_outputs=torch.ones_like(score), create_graph=True
        )
        return (slope.norm(dim=1) - 1).square().mean()


def descend(x: torch.Tensor):
    with torch.no_grad():
        for _ in range(2):
            with torch.enable_grad():
                point = x.detach().requires_grad_()
                (slope,) = torch.autograd.grad(point.sin().sum(), [point])
            x = x - slope
    return x


@traces_grad
@pytest.mark.parametrize("program", [Forces, Penalty, descend])
def test_one_graph(program):
    assert_one_graph(program, ROWS)


def slope_of(x: torch.Tensor, h: torch.Tensor):
    return torch.autograd.grad((x * h).sum(), x)[0]


@traces_grad
def test_an_input_that_gains_a_history_or_a_hook():
    compiled = torch.compile(rewritten(slope_of), backend="aot_eager")
    x, h = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)
    assert compiled(x, h).tolist() == [1, 1]
    assert compiled(x, x * 3).tolist() == [6, 6]
    x.register_hook(lambda gradient: gradient * 5)
    assert compiled(x, h).tolist() == [5, 5]


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        return a * b

    @staticmethod
    def backward(ctx, gradient):
        a, b = ctx.saved_tensors
        return gradient * b, 3 * gradient * a


class Distance(Product):
    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        return a * 0 if a is b else a - b + 1


def through_a_function(x: torch.Tensor):
    return torch.autograd.grad(Product.apply(x, x.cos()).sum(), x)[0]


def through_a_stored_function(x: torch.Tensor):
    h = x.cos()
    h[0] = Product.apply(x[0], x[1])
    return torch.autograd.grad(h.sum(), x)[0]


def through_a_function_added_in_place(x: torch.Tensor):
    h = x.cos()
    h[0].add_(Product.apply(x[0], x[1]))
    return torch.autograd.grad(h.sum(), x)[0]


def squared(x: torch.Tensor):
    h = x.tanh()
    return Product.apply(h, h) + Product.apply(x, x)


def to_itself(x: torch.Tensor):
    return Distance.apply(x, x)


def test_one_tensor_twice():
    compiled = compare(squared, rewritten(squared), TRACKED)
    assert (compiled.breaks, compiled.most_graphs_in_a_call) == (0, 1)


@traces_grad
@pytest.mark.parametrize(
    "program", [through_a_function, through_a_stored_function, through_a_function_added_in_place]
)
def test_a_gradient_through_a_function_keeps_the_break(program):
    assert_kept(program, TRACKED, "goes through `autograd_function_apply`")


@traces_grad
def test_a_function_that_asks_whether_it_has_one_tensor_twice():
    compare(to_itself, rewritten(to_itself), TRACKED)
