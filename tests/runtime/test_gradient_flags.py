"""Changes of `requires_grad`, `Variable` and the typed constructors."""

import pytest
import torch
from support.programs import BOTH_SIGNS, assert_one_graph, compare, rewritten, tracked
from torch import nn
from torch.autograd import Variable

ROWS = [(torch.randn(2, 3),), (torch.randn(2, 3),)]


class OnAView(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.unused = nn.Linear(3, 2), nn.Linear(3, 2)

    def forward(self, x):
        h = x[:, None]
        same = h.float()
        h.requires_grad = True
        return self.layer(h), h * 2, h.detach() + same.requires_grad


class Frozen(OnAView):
    def __init__(self):
        super().__init__()
        self.requires_grad_(False)


class Freezes(OnAView):
    def forward(self, x):
        for parameter in self.layer.parameters():
            parameter.requires_grad = False
        return self.layer(x) + self.unused(x)


def on_an_input(x: torch.Tensor):
    rows = x.shape[0]
    x.float().requires_grad = True
    x.requires_grad = True
    return x.sin() * rows


def on_what_has_it(x: torch.Tensor):
    mask = x > 0
    mask.requires_grad = False
    x.requires_grad = True
    return x * mask


def of_factories(x: torch.Tensor):
    total = torch.zeros(3, requires_grad=True) + x.new_tensor([1.0], requires_grad=True)
    return total + x, torch.tensor(0.0, requires_grad=True)


def in_a_loop(x: torch.Tensor):
    for _ in range(2):
        noise = Variable(torch.FloatTensor(x.size()).fill_(2), requires_grad=False)
        x = x * noise + isinstance(x, Variable)
    return x


def resized(x: torch.Tensor):
    scale = nn.Parameter(torch.ones(3))
    noise = x.data.new()
    noise.resize_as_(x).normal_()
    return scale * noise + torch.arange(3, out=torch.LongTensor())


@pytest.mark.parametrize(
    "program", [OnAView, Frozen, Freezes, on_an_input, of_factories, in_a_loop, resized]
)
def test_one_graph(program):
    assert_one_graph(program, ROWS)


def test_a_flag_that_is_already_set():
    assert_one_graph(on_what_has_it, [(tracked(1.0, -1.0),)])


def test_an_input_that_is_no_leaf_still_raises():
    compiled = torch.compile(rewritten(on_what_has_it), backend="aot_eager")
    compiled(tracked(1.0, -1.0))
    with pytest.raises(RuntimeError, match="leaf variables"):
        compiled(tracked(1.0, -1.0) * 2)


def leaf_is_returned(x: torch.Tensor):
    h = x.sin()
    h.requires_grad = True
    return h, h * 3


def test_a_leaf_that_outlives_the_graph_gets_its_gradient():
    leaf, result = torch.compile(rewritten(leaf_is_returned), backend="aot_eager")(torch.ones(2))
    result.sum().backward()
    assert leaf.grad.tolist() == [3.0, 3.0]


def used_before(x: torch.Tensor):
    early = x.cos()
    x.requires_grad = True
    return early, x.sin()


def in_an_arm(x: torch.Tensor):
    h = x.sin()
    if h.sum() > 0:
        h.requires_grad_()
    return h * 2


def after_a_guard(x: torch.Tensor):
    if (x > 0).sum() < 2:
        raise ValueError("too few")
    x.requires_grad = True
    return x * 2


def on_an_integer(x: torch.Tensor):
    return Variable(x.long(), requires_grad=True) * 2


def hooked(x: torch.Tensor):
    h = x.sin().requires_grad_()
    h.register_hook(lambda gradient: gradient * 2)
    return h * 3


def test_a_hook_on_a_new_leaf():
    compare(hooked, rewritten(hooked), BOTH_SIGNS, backend="eager")


def new_parameter(x: torch.Tensor):
    return nn.Parameter(x.sin()), x.cos()


@pytest.mark.parametrize(
    "program", [used_before, in_an_arm, after_a_guard, on_an_integer, new_parameter]
)
def test_what_cannot_be_exact_behaves_as_before(program):
    compare(program, rewritten(program), BOTH_SIGNS)
