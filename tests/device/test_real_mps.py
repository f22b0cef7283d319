"""On Apple's GPU, which has no float64."""

import pytest
import torch
from real_device import DEVICE, IS_CUDA

import transpile

MPS = "mps" if IS_CUDA else DEVICE
pytestmark = pytest.mark.skipif(
    MPS == "mps" and not torch.backends.mps.is_available(), reason="needs MPS"
)


def masked_mean(x):
    return x[x > 0].mean()


def masked_loss(x):
    return torch.nn.functional.mse_loss(x[x > 0], (x * 2)[x > 0])


def chosen_number(x):
    return x * (0.5 if x.sum() > 0 else 1.0)


@pytest.mark.parametrize("program", [masked_mean, masked_loss, chosen_number])
def test_a_repair_needs_no_float64(program):
    torch.compiler.reset()
    compiled = transpile.compile(program, backend="aot_eager")
    for values in ([1.0, -2.0, 3.0], [1.0, -5.0, 2.0]):
        x = torch.tensor(values, device=MPS)
        torch.testing.assert_close(compiled(x), program(x))
