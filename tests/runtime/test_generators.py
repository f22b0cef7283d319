"""torch leaves a frame in eager mode if it breaks with a generator under way.

So a gradient penalty works there, and a repair has to keep it working.
"""

import pytest
import torch
from torch._dynamo.utils import counters

import transpile

LAYER = torch.nn.Linear(2, 2)


def quantifies(x):
    return x.sin() if any(row.sum() > 0 for row in (x, -x)) else x.cos()


def checks_weights(x):
    assert all(weight.isfinite().all() for weight in LAYER.parameters()), "diverged"
    return x.sin()


def branches_in_it(x):
    a, b = (row if row.sum() > 0 else -row for row in (x, 2 * x))
    return (a * b).sin()


def _signed_sum(rows):
    if LAYER.bias.sum() > 0:
        return sum(rows)
    return -sum(rows)


def passes_it_on(x):
    return _signed_sum(row * 2 for row in (x, x)).sin()


def holds_it(x):
    weights = LAYER.parameters()
    if x.sum() > 0:
        x = x * 2
    return (x * sum(weight.sum() for weight in weights)).sin()


def holds_it_in_zip(x):
    pairs = zip((row * 2 for row in (x, x)), (1, 2), strict=True)
    if x.sum() > 0:
        x = x * 2
    return (x * sum(row * scale for row, scale in pairs)).sin()


def holds_it_in_filter(x):
    weights = filter(lambda weight: weight.requires_grad, LAYER.parameters())
    if x.sum() > 0:
        x = x * 2
    return (x * sum(weight.sum() for weight in weights)).sin()


def holds_it_in_containers(x):
    groups = [{"params": LAYER.parameters()}]
    if x.sum() > 0:
        x = x * 2
    return (x * sum(weight.sum() for weight in groups[0]["params"])).sin()


def prints_it_from_a_variable(x):
    shapes = (row.shape for row in (x, x))
    print(*shapes)
    return x.sin()


def prints_it_through_map(x):
    print(*map(len, LAYER.parameters()), sep=", ")
    return x.sin()


def prints_its_items(x):
    print(*(row.detach().sum() for row in (x, x)))
    return x.sin()


def prints_its_numbers(x):
    print(max(row.sum().item() for row in (x, x)))
    return x.sin()


def prints_its_text(x):
    print(", ".join(f"{loss:.3f}" for loss in (x.sum(), x.mean())))
    return x.sin()


def second_derivative(function):
    torch._dynamo.reset()
    counters.clear()
    x = torch.tensor([1.0, 2.0], requires_grad=True)
    (slope,) = torch.autograd.grad(function(x).sum(), x, create_graph=True)
    slope.square().sum().backward()
    return x.grad


@pytest.mark.parametrize(
    "program",
    [
        quantifies,
        checks_weights,
        branches_in_it,
        passes_it_on,
        holds_it,
        holds_it_in_zip,
        holds_it_in_filter,
        holds_it_in_containers,
        prints_it_from_a_variable,
        prints_it_through_map,
        prints_its_items,
        prints_its_numbers,
        prints_its_text,
    ],
)
def test_a_gradient_penalty_works(program):
    expected = second_derivative(program)
    found = second_derivative(transpile.compile(program, backend="aot_eager"))
    torch.testing.assert_close(found, expected)
    assert counters["stats"]["unique_graphs"] == 1


def has_finished_it(x):
    rows = (row.sin() for row in (x, x))
    x = sum(rows)
    return x.sin() if x.sum() > 0 else x.cos()


def compares_its_sum(x):
    return x.sin() if sum(row.sum() for row in (x, x)) > 0 else x.cos()


def quantifies_a_list(x):
    return x.sin() if any([x.sum() > 0, x.min() > 0]) else x.cos()


def prints_its_sum(x):
    print(f"{sum(row.sum() for row in (x, x)).item():.3f}")
    return x.sin()


def prints_a_list(x):
    parts = ["shape", x.shape]
    print(*parts)
    print("sum", x.sum().item(), *parts)
    return x.sin()


@pytest.mark.parametrize(
    "program", [has_finished_it, compares_its_sum, quantifies_a_list, prints_its_sum, prints_a_list]
)
def test_a_frame_that_torch_resumes_is_not_isolated(program):
    with pytest.raises(RuntimeError, match="double backward"):
        second_derivative(transpile.compile(program, backend="aot_eager"))
