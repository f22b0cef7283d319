"""MPS has no float64, and a random generator of its own."""

import logging
import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from fake_device import simulate
from support.programs import assert_one_graph, rewritten
from torch._subclasses.fake_tensor import unset_fake_temporarily

import transpile
from transpile import runtime as rt

X = (torch.ones(8),)


def masked(x: torch.Tensor):
    chosen = x > 0
    moments = x[chosen].mean() + x[chosen].std()
    return moments + F.mse_loss(x[chosen], (x * 2)[chosen]) + x.sum() / len(x[chosen])


def chosen_numbers(x: torch.Tensor):
    length = x.norm()
    scale = 1 / length if length > 1 else 0.1
    return x * (0.5 if x.sum() > 0 else 1.0) + (0.3 if x.max() > 1 else 0) + x * scale


def read_numbers(x: torch.Tensor):
    first, second = rt.lift(x[:2]).tolist()
    count = rt.lift(int)((x > 0).sum())
    y = x / max(first, 1e-6) + min(0.1, -first)
    y = rt.where(rt.both(count, lambda: first > 0.1), lambda: y + 1, lambda: y * count)
    return y + (1 if x.sum() > 0 else 2), second, rt.lift(math.isnan)(first)


def compared_numbers(x: torch.Tensor):
    first = x[0].item()
    above = first > 0.1, first >= 0.1, first == 0.1, first != 0.1, 0.1 < first  # noqa: SIM300
    return x + 1, above, first < 0.7, first <= 0.7, first >= 0.7, first < 1e300, first >= 2**24 + 1


def meets_the_cpu(x: torch.Tensor):
    draw = torch.rand(())
    peak = x.max().item()
    return x * (draw.item() / 3) + (peak if draw > 0.5 else 0.1), draw.double() * peak


def wide_tensors(run):
    nodes = (node for module in run.graphs for node in module.graph.nodes)
    tensors = filter(torch.is_tensor, (node.meta.get("example_value") for node in nodes))
    return [t for t in tensors if t.is_mps and t.dtype in (torch.float64, torch.complex128)]


@pytest.mark.parametrize("program", [masked, chosen_numbers, read_numbers, meets_the_cpu])
def test_is_repaired_without_float64(program):
    run = simulate(rewritten(program), X, device="mps", calls=1, backend="eager")
    assert (len(run.graphs), wide_tensors(run)) == (1, [])


@pytest.mark.parametrize("program", [chosen_numbers, read_numbers, compared_numbers])
def test_float32_carriers_give_the_results_of_python(program, monkeypatch, without_prologue):
    monkeypatch.setattr("transpile.runtime._devices.no_float64._WITH_FLOAT64", ())
    firsts = 0.1, 0.7, 0.0, -3.0, 2.0**24, math.inf, math.nan
    assert_one_graph(program, [(torch.tensor([first, 0.5]),) for first in firsts])


def rate_of(x):
    return rt.where(x.sum() > 0, lambda: 0.1, lambda: 0.3)


@pytest.mark.parametrize(
    "program",
    [
        lambda x: x * (1 - rate_of(x)),
        lambda x: x * (rt.lift((x > 0).sum()).item() / 10),
        lambda x: x * (rate_of(x) > 0.1),
        lambda x: (x + 1, rate_of(x)),
        lambda x: rt.defer(print)(rate_of(x)),
        lambda x: x.cpu().double() * rate_of(x),
    ],
    ids=[
        "arithmetic",
        "a count is divided",
        "compared",
        "returned",
        "printed",
        "a float64 operand",
    ],
)
def test_what_needs_float64_keeps_its_break(program, caplog):
    with caplog.at_level(logging.INFO, "transpile.runtime"):
        run = simulate(program, X, device="mps", calls=1, backend="eager")
    assert "needs float64, which mps may not have" in caplog.text
    assert run.waits and not wide_tensors(run)


@pytest.fixture
def generator():
    """Stands for that of MPS, which is then the accelerator."""
    made, mps = torch.Generator(), torch.device("mps")
    with (
        mock.patch("torch.mps._get_default_mps_generator", return_value=made),
        mock.patch("torch.accelerator.current_accelerator", return_value=mps),
    ):
        yield made


def test_export_puts_the_generator_back(generator):
    class Draws(torch.nn.Module):
        def forward(self, x):
            torch.mps._get_default_mps_generator().manual_seed(1)
            return x + 1 if x.sum() > 0 else x - 1

    before = generator.get_state()
    transpile.export(Draws(), X)
    assert torch.equal(generator.get_state(), before)


def draws_and_selects(x):
    return torch.nonzero(torch.rand_like(x) > x).sum()


def test_the_retry_for_capture_flags_puts_the_generator_back(generator):
    """The first run moves the generator on and fails, as when a size is not what torch assumed."""

    def backend(module, _):
        def run(*inputs):
            with unset_fake_temporarily():
                generator.manual_seed(1)
            raise RuntimeError("Runtime assertion failed")

        return run

    before = generator.get_state()
    simulate(draws_and_selects, X, transpile.compile, device="mps", calls=1, backend=backend)
    assert generator.initial_seed() != 1 and torch.equal(generator.get_state(), before)
