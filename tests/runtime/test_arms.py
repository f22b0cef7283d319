"""Which arms may both run, and which results may be selected."""

import collections
import random

import pytest
import torch
import torch.nn.functional as F
from support.programs import (
    BOTH_SIGNS,
    BOTH_SIGNS_TRACKED,
    POSITIVE,
    assert_kept,
    assert_one_graph,
    run,
)
from support.programs import rewritten as new
from support.torch_releases import misses_float16_overflow
from torch import nn

from transpile.runtime._private.supported import RELEASE

Pair = collections.namedtuple("Pair", "first second")


def other_shape(x):
    return x.mean(0, keepdim=True) if x.sum() > 0 else x * 2


def other_dtype(x):
    return x.double() if x.sum() > 0 else x * 2


def other_strides(x):
    square = x.outer(x + 1)
    return (square.t() * 2 if x.sum() < 99 else square * 2).t().view(-1)


def shape_error(x):
    return x @ torch.ones(5) if x.sum() > 99 else x.sum()


def python_error(x, table=None):
    try:
        y = x * table["scale"] if x.sum() > 99 else x * 2
    except TypeError:
        y = x * 0
    return y


def lookup(x):
    index = x.long() * 2 + 9
    return x[index] if index.max() < 3 else x * 2


def integer_division(x):
    n = x.long()
    return 6 // n if n.all() else n * 2


def factorisation(x):
    return torch.linalg.cholesky(x.diag()) if x.min() > 0 else x.diag()


def empty_reduction(x):
    return x[:0].max() if x.sum() > 99 else x.sum()


def jitter():
    return random.uniform(1, 1)


def python_random(x):
    return x + jitter() if x.sum() > 0 else x * 2


def rectify(x):
    return F.relu(x, inplace=True)


def hidden_write(x):
    h = x - 2
    y = rectify(h) if x.sum() > 0 else h * 2
    return y + h


def track(x):
    return x.requires_grad_()


# Before 2.13, Dynamo cannot trace `requires_grad_` at all.
ON_A_TENSOR = (
    "on a module, a class or a tensor" if RELEASE >= (2, 12) else "`requires_grad` changes"
)


def changes_property(x):
    h = x * 1
    y = track(h).detach() if x.sum() > 0 else h * 2
    return y + h.requires_grad


def take(source):
    return next(source)


def advances_generator(x):
    numbers = (x * n for n in range(3))
    y = take(numbers) if x.sum() > 0 else x * 2
    return y + next(numbers)


def advances_iterator(x):
    numbers = iter([x, x * 2])
    y = take(numbers) + 1 if x.sum() > 0 else x * 2
    return y + next(numbers)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def own_backward(x):
    return Reverse.apply(x) if x.sum() > 0 else x * 2


def right_side_can_fail(x):
    index = x.long()[:1] * 9 + 10
    return x + 1 if index.max() < 3 and x[index].sum() < 0 else x - 1


def tensor_or_text(x, default="none"):
    return x + 1 if x.sum() > 0 else default


def halve(x):
    return recursive(x / 2)


def recursive(x):
    return halve(x) if x.max() > 1 else x * 1


def overflows_half(x):
    h = x.half()
    return h.masked_fill(h > 0, -1e9) if x.sum() > 99 else h * 2


def mixes_dtypes(x):
    return (x.double()[None] @ torch.eye(3)).float()[0] if x.sum() > 99 else x * 2


def shared_list(x):
    first, second = [x], [x * 2]
    chosen = first if x.sum() > 0 else second
    chosen.append(x)
    return len(first) * x


class Statistics(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(1))
        self.register_buffer("variance", torch.ones(1))

    def forward(self, x):
        x = x[:, None]
        return F.batch_norm(x, self.mean, self.variance, training=True) if x.sum() > 0 else x * 2


@pytest.mark.parametrize(
    "program, reason",
    [
        (other_shape, "shape"),
        (other_dtype, "dtype"),
        (other_strides, "strides"),
        (shape_error, "raises"),
        (python_error, "raises"),
        (factorisation, "strides"),
        (empty_reduction, "max"),
        (python_random, "an arm changes"),
        (changes_property, ON_A_TENSOR),
        (advances_generator, "generator"),
        (advances_iterator, "an arm changes"),
        (tensor_or_text, "not a tensor"),
        (recursive, "recursive"),
        (overflows_half, "dtypes"),
        (mixes_dtypes, "dtypes"),
        (shared_list, "not a tensor"),
    ],
)
def test_refused(program, reason):
    assert_kept(program, BOTH_SIGNS, reason)


@pytest.mark.parametrize(
    "program", [lookup, integer_division, hidden_write, right_side_can_fail, Statistics]
)
def test_made_harmless(program):
    assert_one_graph(program, BOTH_SIGNS)


def test_autograd_function_is_refused():
    assert_kept(own_backward, BOTH_SIGNS_TRACKED, "cannot be seen")


def by_truth(x, flag: torch.Tensor):
    y = x.sum() if flag else x.mean()
    return y * 10 if not flag else y


def containers(x):
    if x.sum() > 0:
        result = Pair(x + 1, {"a": [x * 2], "size": len(x)})
    else:
        result = Pair(x - 1, {"a": [x * 3], "size": len(x)})
    return result.first, result.second


def writes_to_own_tensor(x):
    if x.sum() > 0:
        y = x.log()
        y[0] = 5
        y += F.relu(x * 2, inplace=True)
    else:
        y = x * 2
    return y


def divides_by_constant(x):
    n = x.long()
    return n // 2 + n % 3 if x.sum() > 0 else (n / n).long().clamp(0, 1) * 0


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = nn.Sequential(
            *(nn.Conv1d(1, 4, 2), nn.BatchNorm1d(4), nn.GELU(), nn.Dropout(), nn.MaxPool1d(2)),
            *(nn.Flatten(), nn.LayerNorm(4), nn.Linear(4, 3), nn.Softmax(-1)),
        )
        self.eval()

    def forward(self, x):
        h = x[None, None, None]
        if x.sum() > 0:
            return self.block(h[0]).view(3)
        return F.scaled_dot_product_attention(h, h, h).view(3)


@pytest.mark.parametrize("program", [containers, writes_to_own_tensor, divides_by_constant, Layers])
def test_selected(program):
    assert_one_graph(program, BOTH_SIGNS_TRACKED)


def test_any_tensor_with_one_element_is_a_condition():
    flags = [0.25, -0.0, float("nan"), [[2]], [False]]
    assert_one_graph(by_truth, [(POSITIVE, torch.tensor(flag)) for flag in flags])


@pytest.mark.parametrize("flag", [torch.ones(2), torch.ones(0), [], 3, None])
def test_other_conditions_keep_their_meaning(flag):
    calls = [(POSITIVE, flag)]
    expected, compiled = run(by_truth, calls).calls[0], run(new(by_truth), calls, "eager").calls[0]
    assert (compiled["error"], compiled["result"]) == (expected["error"], expected["result"])


def by_size(x):
    return x[1:] / x.shape[0] if x.sum() > 0 else x[:-1] * (x.shape[0] // 2)


def test_dynamic_shapes_share_one_graph():
    calls = [(torch.linspace(-1, end, size),) for size, end in [(4, 3), (7, 0), (9, 3)]]
    assert len(assert_one_graph(by_size, calls, dynamic=True).graphs) == 1


def floors(x):
    return x // 2 if x.sum() > 99 else x * 2


def spoils_its_gradient(x):
    if x.sum() > 99:
        y = x.exp()
        x = y.mul_(2)
    return x * 2


@pytest.mark.parametrize(
    "program, reason", [(floors, "no derivative"), (spoils_its_gradient, "its gradient needs")]
)
def test_an_arm_whose_backward_cannot_run_is_refused(program, reason):
    assert_kept(program, BOTH_SIGNS_TRACKED, reason)


def clamps_overflow(x):
    h = x + x * 3
    if h.isinf().any() or h.isnan().any():
        h = h.nan_to_num(posinf=9.0, neginf=-9.0)
    return h


def rejects_overflow(x):
    h = x + x * 3
    if not h.isfinite().all():
        raise OverflowError
    return h / 8


@misses_float16_overflow
@pytest.mark.parametrize("program", [clamps_overflow, rejects_overflow])
def test_float16_overflow_is_seen_under_inductor(program):
    calls = [(torch.tensor([1.0, v], dtype=torch.half, requires_grad=True),) for v in (2, -3e4)]
    assert_one_graph(program, calls, backend="inductor")


class RefusedForGood(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(3))

    def forward(self, x):
        if not x.sum() > 0:
            self.mean = self.mean * 0.9 + x
        self.mean.add_(1)
        return x + self.mean


def has_the_same_empty_arm(x):
    if not x.sum() > 0:
        x = x + 1
        x = x * x
    return x.sin()


def test_a_refusal_of_one_unless_leaves_the_others_alone():
    assert_kept(RefusedForGood, BOTH_SIGNS, "would be a copy")
    assert_one_graph(has_the_same_empty_arm, BOTH_SIGNS)
