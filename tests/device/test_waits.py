"""A repair never waits for the device more often than the original.

PYTEST_DONT_REWRITE: the programs here must keep their own `assert` statements.
"""

import functools
import math

import pytest
import torch
from fake_device import simulate
from torch import nn
from waiting_programs import (
    guard_before_lookups,
    layerdrop,
    one_number_used_four_times,
    plain_assert,
)

import transpile


def inputs(size=8):
    return torch.randn(size, size, device="cuda"), torch.ones((), device="cpu")


def item_of_a_number(x, limit):
    return x[x[0].argmax().item()]


def item_at_a_cpu_index(x, limit):
    return x * x[limit.long().item()]


class Stores(nn.Module):
    def forward(self, x, limit):
        if x.sum() > 0:
            self.first, self.second = "a", "b"
            x = x * 2
        return x


@pytest.mark.parametrize(
    "program, waits, backend",
    [
        (layerdrop, 0, "inductor"),
        (guard_before_lookups, 0, "inductor"),
        (plain_assert, 0, "inductor"),
        (one_number_used_four_times, 1, "inductor"),
        (item_of_a_number, 1, "eager"),
        (item_at_a_cpu_index, 0, "eager"),
        (Stores(), 1, "eager"),
    ],
)
def test_a_repair_adds_no_wait(program, waits, backend):
    run = simulate(program, inputs, transpile.compile, backend=backend, calls=1)
    assert (len(run.graphs), len(run.waits)) == (1, waits), run.waits


def checks_on_both_sides(x, limit):
    n = x.norm().item() + 1
    return (x * (1 / n)).histc() * math.log(n)


def guard_on_some_calls(x, limit):
    if limit > 0:
        x = x * 2
        if x.isnan().any():
            raise ValueError("nan")
    return x + 1


def short_circuit(x, limit):
    if limit > 0 and x.sum() > 0:
        x = x * 2
    return x + 1


def heavy_or_the_input(x, limit):
    return x @ x if x.sum() > 0 else x


@pytest.mark.parametrize(
    "program", [checks_on_both_sides, guard_on_some_calls, short_circuit, heavy_or_the_input]
)
def test_a_repair_that_would_add_one_is_refused(program, caplog):
    large = functools.partial(inputs, 8192)
    with caplog.at_level("INFO", "transpile.runtime"):
        ours = simulate(program, large, transpile.compile, backend="eager")
    assert len(ours.waits) <= len(simulate(program, large, backend="eager").waits)
    assert "host-device sync" in caplog.text


def assert_and_guard(x, limit):
    assert (x >= 0).all(), "negative"
    if x.isnan().any():
        raise ValueError("nan")
    return x + 1


def test_a_plain_assert_shares_a_wait_that_is_there_anyway():
    with pytest.raises(AssertionError, match="negative"):
        simulate(assert_and_guard, inputs, transpile.compile, backend="eager", answer=1)


def heavy(x, limit):
    if limit > 0:
        x = x @ x
    return x + 1


def test_a_heavy_arm_under_a_cpu_condition_runs_only_when_taken():
    run = simulate(heavy, lambda: inputs(8192), transpile.compile)
    (graph,) = run.graphs
    assert "run_if" in graph.code and "@" not in graph.code and not run.waits


class Layer(nn.Linear):
    def forward(self, x):
        return nn.functional.dropout(x @ self.weight)


class Layerdrop(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Layer(8, 8) for _ in range(3))

    def forward(self, x, limit):
        for layer in self.layers:
            if torch.rand([], device="cpu") < 0.1:
                continue
            x = layer(x)
        return x


def test_layerdrop_with_dropout_decides_on_the_host_and_compiles_one_layer():
    with torch.no_grad():
        run = simulate(Layerdrop(), inputs, transpile.compile, calls=1)
    assert (len(run.graphs), run.waits) == (1, [])
    assert run.host_code.count("= torch.ops.transpile.rand.default(") == 3
    assert sum("rand" in kernel for kernel in run.kernels) == 1
