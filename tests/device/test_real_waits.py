"""On a device: a repair waits no more often than the original, and spares a heavy arm."""

import pytest
import torch
from real_device import DEVICE, IS_CUDA, measured, needs_cuda, operators_in
from waiting_programs import (
    guard_before_lookups,
    layerdrop,
    one_number_used_four_times,
    plain_assert,
)

import transpile

pytestmark = needs_cuda


@pytest.mark.parametrize(
    "program", [layerdrop, guard_before_lookups, one_number_used_four_times, plain_assert]
)
def test_a_repair_adds_no_wait(program):
    inputs, waits = (torch.rand(8, 8, device=DEVICE), torch.ones((), device="cpu")), []
    for compiler in (torch.compile, transpile.compile):
        torch.compiler.reset()
        waits.append(measured(compiler(program), *inputs).waits)
    assert waits[1] <= waits[0]


def heavy(condition, x):
    if condition > 0:
        x = x @ x
    return x + 1


@pytest.mark.parametrize("place", ["cpu", DEVICE], ids=["on the host", "on the device"])
def test_a_heavy_arm_runs_only_when_taken(place):
    torch.compiler.reset()
    size = 8192 if IS_CUDA else 512
    x, compiled = torch.ones(size, size, device=DEVICE), transpile.compile(heavy)
    for sign in (1.0, -1.0):
        operators = operators_in(compiled, torch.tensor(sign, device=place), x)
        assert ("aten::mm" in operators) == (sign > 0)
