"""On a device: tracing sets off no assert, and numbers are Python's in Triton's kernels."""

import pytest
import torch
import torch.nn.functional as F
from real_device import DEVICE, measured, needs_cuda, operators_in

import transpile

pytestmark = needs_cuda


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()


def resizing(x):
    return F.interpolate(x, scale_factor=2) if x.sum() > 0 else x.repeat(1, 1, 2, 2)


def beyond_a_constant(x):
    if x.sum() > 100:
        x = x + torch.ones(2, device=x.device)[torch.tensor([5], device=x.device)].item()
    return x * 2


@pytest.mark.parametrize("program", [resizing, beyond_a_constant])
def test_tracing_leaves_the_device_usable(program):
    x, compiled = torch.rand(1, 1, 2, 2, device=DEVICE), transpile.compile(program, backend="eager")
    for sign in (1, -1):
        torch.testing.assert_close(compiled(sign * x), program(sign * x))


def above_a_share(count):
    return count + 1 if count.item() / 10 > 0.3 else count - 1


def whole_quotient(value):
    return value * int(value.item() / 49)


def product_and_difference(value):
    """0.1 * 10 rounds to 1. Fused with the subtraction, it leaves 5.6e-17."""
    return value + 1 if value.item() * 10 - 1 > 0 else value - 1


@pytest.mark.parametrize(
    ("program", "values"),
    [(above_a_share, [3, 4]), (whole_quotient, [49.0, 48.0]), (product_and_difference, [0.1, 0.2])],
)
def test_arithmetic_is_pythons(program, values):
    compiled = transpile.compile(program)
    for value in values:
        dtype = torch.int64 if isinstance(value, int) else torch.float64
        tensor = torch.tensor(value, dtype=dtype, device=DEVICE)
        run = measured(compiled, tensor)
        assert torch.equal(run.result, program(tensor)) and run.graphs == 1


def clamping(x, w):
    with torch.autocast(DEVICE, torch.float16):
        h = (x @ w) * 4
        if h.isinf().any():
            h = h.clamp(-1000, 1000)
        return h @ w


def test_a_branch_under_autocast_sees_the_overflow_and_copies_no_tensor_twice():
    compiled, w = transpile.compile(clamping), torch.eye(8, device=DEVICE)
    for value in (1.0, 3e4):
        x = torch.full((8, 8), value, device=DEVICE)
        torch.testing.assert_close(compiled(x, w), clamping(x, w))
    assert operators_in(compiled, x, w).count("transpile::stored") <= 1
