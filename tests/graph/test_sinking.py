import pytest
import torch
import torch.nn.functional as F
from passing import operators, optimised, trace

from transpile.graph import Pipeline

torch.manual_seed(0)
X, W, V = torch.randn(96, 256), torch.randn(256, 256) / 16, torch.randn(256, 256) / 16
YES, NO = torch.tensor(True), torch.tensor(False)


def gate(taken, tensor):
    return torch.where(taken, tensor, tensor.detach())


def gated(c, x, w):
    then = (gate(c, x).abs().sqrt() @ gate(c, w).t()).relu()
    otherwise = (gate(~c, x).neg() @ gate(~c, w).t()).sqrt()
    return torch.where(c, then, otherwise)


@pytest.mark.parametrize(
    ("function", "products"),
    [
        (lambda c, x, w, v: torch.where(c, x.relu() @ w, x.sin() @ w), 1),
        (lambda c, x, w, v: torch.where(c, (x.relu() @ w).tanh(), (x.sin() @ w) + 1), 1),
        (lambda c, x, w, v: torch.where(c, (x @ w).tanh(), (x @ w).sin()), 1),
        (lambda c, x, w, v: torch.where(c, (x.exp() @ w).sin() @ v, (x @ w).cos() @ v), 2),
        # Joining both pairs that share a weight would make a cycle.
        (lambda c, x, w, v: torch.where(c, x @ w @ v, x @ v @ w), 3),
        (lambda c, x, w, v: torch.where(c.view(1, 1, 1), x.relu() @ w, x @ w), 1),
        (lambda c, x, w, v: torch.where(c, x @ w, x @ v), 1),
        # Selecting the weights would cost more than the product.
        (lambda c, x, w, v: torch.where(c, x[:1] @ w, x[:1] @ v), 2),
        # Each element has its own condition.
        (lambda c, x, w, v: torch.where(x > 0, x.relu() @ w, x.sin() @ w), 2),
        # A product may round otherwise on other strides.
        (lambda c, x, w, v: torch.where(c, x @ w, x @ v.t()), 2),
    ],
)
def test_what_both_arms_do_is_done_once(function, products):
    assert optimised(function, YES, X, W, V)["mm"] == products


def test_an_arm_that_matters_elsewhere_stays():
    def function(c, x, w):
        then = x.relu() @ w
        return torch.where(c, then, x @ w) + then

    assert optimised(function, YES, X, W)["mm"] == 2


def test_an_arm_stays_if_its_values_could_make_an_operator_fail():
    def function(c, x, w):
        rows = (x.mul(0) @ w).long()
        return torch.where(c, x[0][rows], (x * 999) @ w)

    assert optimised(function, YES, X, W)["mm"] == 2


def test_nothing_moves_ahead_of_the_assertion_that_protects_it():
    def function(c, x, w, rows):
        then = (x @ w).tanh()
        torch.ops.aten._assert_async.msg(rows.max() < len(x), "bad rows")
        return torch.where(c, then, (x[rows] @ w).sin())

    module = Pipeline().run(trace(function, YES, X, W, torch.arange(96)))
    with pytest.raises(RuntimeError, match="bad rows"):
        module(YES, X, W, torch.arange(96) + 1)


def test_a_chain_of_elif_becomes_one_product():
    def function(k, x, w):
        y = x @ w
        for case in range(5):
            y = torch.where(k == case, ((x + case + 1) @ w).tanh(), y)
        return y

    for k in (0, 3, 4):
        assert optimised(function, torch.tensor(k), X, W)["mm"] == 1


def test_cheap_operators_sink_only_if_the_select_gets_no_larger():
    left = optimised(lambda c, a, b: torch.where(c, a.abs().exp(), b.abs().exp()), YES, W, V)
    assert left == dict(where=1, abs=1, exp=1)
    assert optimised(lambda c, a, b: torch.where(c, a.sum(), b.sum()), YES, W, V)["sum"] == 2
    assert optimised(lambda c, a, b: torch.where(c, a * 3, b * 5), YES, W, V)["mul"] == 2


def test_convolutions_and_attention_sink():
    x, w = torch.randn(2, 32, 16, 16), torch.randn(32, 32, 3, 3)

    def function(c, x, w):
        arms = (F.conv2d(y, w, padding=1) for y in (x.relu(), x.sin()))
        then, otherwise = (F.scaled_dot_product_attention(y, x, x) for y in arms)
        return torch.where(c, then + 1, otherwise)

    left = optimised(function, YES, x, w)
    assert left["convolution"] == 1
    assert left["_scaled_dot_product_flash_attention_for_cpu"] == 1


@pytest.mark.parametrize("c", [YES, NO])
def test_gates_are_seen_through_and_still_stop_nan(c):
    x, w = (X.clone() if c else -X.abs()).requires_grad_(), W.abs().requires_grad_()
    module = Pipeline().run(trace(gated, c, x, w))
    assert operators(module)["mm"] == 1
    expected, actual = (torch.autograd.grad(f(c, x, w).sum(), (x, w)) for f in (gated, module))
    assert all(gradient.isfinite().all() for gradient in actual)
    torch.testing.assert_close(actual, expected)


def test_a_frozen_graph_loses_its_gates():
    left = optimised(gated, YES, X, W, freeze=True)
    assert (left["mm"], left["where"], left["detach"]) == (1, 2, 0)
