"""An arm that is not taken spoils no gradient and raises for no size, whatever the example was."""

import pytest
import torch
from support.exports import both_modes, built, exported, marked_line
from support.programs import NEGATIVE, POSITIVE
from torch import nn
from torch.export import Dim

import transpile
from transpile.graph import Pipeline

ZERO = torch.zeros(3)


def trained(module, start):
    """The result, the buffers, and the gradients with zeros for None."""
    torch.manual_seed(1)
    leaves = [start.clone().requires_grad_(), *module.parameters()]
    result = module(leaves[0])
    result = result[0] if isinstance(result, tuple) else result
    gradients = torch.autograd.grad(result.sum(), leaves, materialize_grads=True)
    return result, gradients, list(module.buffers())


def assert_trains_right(program, strict=False, inputs=(POSITIVE, ZERO, NEGATIVE), **options):
    with torch.no_grad():
        module = exported(program, strict, **options).module()
    eager = built(program)
    for x in inputs:
        torch.testing.assert_close(trained(module, x), trained(eager, x))


def normalises(x):
    length = x.norm()
    return x / length if length > 0 else x


class SkipsNaN(nn.Module):
    """All that comes before the branch gets a gradient only from one arm."""

    def __init__(self):
        super().__init__()
        self.linear, self.drop = nn.Linear(3, 3), nn.Dropout()

    def forward(self, x):
        h = self.drop(self.linear(x.log()))
        h[1:] += x[:2].sqrt()
        if not h.isfinite().all():
            return x * 2
        return h


@both_modes
@pytest.mark.parametrize("program", [normalises, SkipsNaN])
def test_gradients_that_the_example_did_not_need(program, strict):
    assert_trains_right(program, strict)


def test_the_passes_keep_the_gates():
    assert_trains_right(normalises, pipeline=Pipeline())


def writes_what_was_saved(x):
    h = x.exp()
    square = h * h
    if x.min() > 50:
        h += x.log()
    return h + square


def may_make_no_turn(x):
    while x.sum() > 4:
        x = x.sqrt()
    return x


def gives_two_results_from_a_cond(x):
    root = x.sqrt()
    if x.min() > 0:
        y, unused = root * x.detach().histc(1), (x - x).sqrt()
    else:
        y, unused = x * 2, x * 3
    return y, unused


@pytest.mark.parametrize(
    "program", [writes_what_was_saved, may_make_no_turn, gives_two_results_from_a_cond]
)
def test_gradients_around_writes_loops_and_conds(program):
    assert_trains_right(program)


def cannot_be_repeated(x):
    noisy = torch.rrelu(x.log(), training=True)
    return noisy if x.min() > 0 else x  # here


def test_a_gradient_that_cannot_be_kept_is_refused_unless_frozen():
    with pytest.raises(RuntimeError, match=r"(?s)`rrelu`.*freeze=True") as raised:
        exported(cannot_be_repeated, strict=True)
    assert marked_line(cannot_be_repeated) in str(raised.value)
    frozen = exported(cannot_be_repeated, pipeline=Pipeline(freeze=True)).module()
    assert torch.equal(frozen(NEGATIVE), NEGATIVE)


def with_any_length(program, strict):
    shapes = ({0: Dim("length")},)
    return transpile.export(built(program), (torch.ones(5),), dynamic_shapes=shapes, strict=strict)


def needs_elements(x):
    y = x - x.max() if x.any() else x
    return y * x[1] / (x.shape[0] - 1) if x.sum() > 1 else y


@both_modes
def test_sizes_of_0_and_1(strict):
    module = with_any_length(needs_elements, strict).module()
    for x in (POSITIVE[:0], POSITIVE[:1] / 9, POSITIVE):
        torch.testing.assert_close(module(x), needs_elements(x))


def test_an_arm_that_takes_any_size_stays_a_select():
    assert "cond" not in str(with_any_length(normalises, strict=False).graph)


def needs_four(x):
    return x * x[3] if x.sum() > 9 else x  # here


@both_modes
def test_an_arm_that_needs_a_larger_size_is_refused(strict):
    with pytest.raises(RuntimeError, match="a size of at least 4") as raised:
        with_any_length(needs_four, strict)
    assert marked_line(needs_four) in str(raised.value)
