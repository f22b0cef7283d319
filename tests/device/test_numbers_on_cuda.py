"""Arithmetic on traced numbers is Python's own in the Triton kernels too."""

import itertools
import math

import pytest
import torch
from fake_device import simulate
from scalar_kernels import on_cuda

from transpile import runtime as rt


def as_tensors(x, *numbers):
    return [rt.lift(torch.tensor)(number, dtype=x.dtype, device=x.device) for number in numbers]


def rounded_once_each(x):
    a, b = rt.lift(x).tolist()
    sums = a * 0.1 - 0.3, b - a * a, -a, a - 0.0, a + 0
    return as_tensors(x, *sums, a / 10, a / 49, a * 0.7 // 0.1, a % 0.1)


def whole_powers(x):
    a, b = rt.lift(x).tolist()
    logs = rt.lift(math.log2)(2**b), rt.lift(math.log10)(10**b)
    return as_tensors(x, a**3, abs(a) ** 0.5, abs(a) ** -b, *logs, rt.lift(math.hypot)(a, 0.75 * a))


def with_sizes(x):
    a = rt.lift(x[0]).item()
    return as_tensors(x, a + x.shape[0] / 10, a * (x.shape[0] * 0.1 - 0.3))


def divided_ints(x):
    a, b = rt.lift(x).tolist()
    return as_tensors(x, a // b, a % b, a // -2)


@pytest.mark.parametrize(
    "program, columns, options",
    [
        (rounded_once_each, ([0.0, -0.0, 0.1, 3.0, 49.0, -0.3], [0.1, 1e30]), {}),
        (whole_powers, ([9.0, 49.0, 0.25], [1.0, 2.0, 3.0, 6.0]), {}),
        (with_sizes, ([0.0, 1.0], [0.0], [0.0]), {"dynamic": True}),
        (divided_ints, ([7, -7, -(2**63)], [2, -2, -7]), {}),
    ],
)
def test_results_are_those_of_python(program, columns, options):
    dtype = torch.float64 if type(columns[0][0]) is float else torch.int64

    def make_input():
        return torch.zeros(len(columns), dtype=dtype, device="cuda")

    compiled = on_cuda(program, make_input, torch.compile, **options)
    for items in itertools.product(*columns):
        expected = [result.item() for result in program(torch.tensor(items, dtype=dtype))]
        assert repr(compiled(items)) == repr(expected), items  # tells -0.0 from 0.0


def scales_by_a_step(step, x):
    return x * (rt.lift(step).item() / 49)


def test_a_cpu_number_that_goes_to_the_gpu_is_still_divided():
    def make():
        return torch.ones(()), torch.ones(8, device="cuda")

    run = simulate(scales_by_a_step, make, calls=1, mode="reduce-overhead")
    assert " / " in run.code[0].source and repr(1 / 49) not in run.code[0].source
    assert "'enable_fp_fusion': False" not in run.code[0].source  # it would slow every kernel


def meets_cpu_numbers(step, x):
    peak = rt.lift(x.max()).item()
    return x * (rt.lift(step).item() + peak) * rt.where(step > 0, lambda: peak, lambda: 1.0)


def test_a_number_is_not_fetched_to_meet_one_on_the_cpu():
    def make():
        return torch.ones(()), torch.ones(8, device="cuda")

    run = simulate(meets_cpu_numbers, make, calls=1, backend="eager")
    assert len(run.graphs) == 1 and "copy to cpu" not in run.waits


def returns_numbers(x):
    peak = rt.lift(x.max()).item()
    return x + 1, peak, peak * 2, peak > 1


def test_returned_numbers_cost_one_wait():
    run = simulate(returns_numbers, (torch.ones(8),), answer=1, backend="eager")
    assert len(run.graphs) == len(run.waits) == 1
    assert list(map(type, run.result[1:])) == [float, float, bool]
