"""On a device: a model with checks and logs is one CUDA graph, and waits at most once."""

import copy

import pytest
import small_models
import torch
from real_device import DEVICE, IS_CUDA, measured, needs_cuda, step
from torch import nn

import transpile
from transpile.graph import OperatorModule

pytestmark = needs_cuda
operators, tallies = OperatorModule("real_cuda_graphs"), []


@pytest.fixture(autouse=True)
def _inference():
    torch.compiler.reset()
    with torch.no_grad():
        yield


def with_cuda_graphs(subject):
    return transpile.compile(subject, mode="reduce-overhead")


def assert_one_cuda_graph(run):
    assert (run.graphs, run.cuda_graphs) == (1, int(IS_CUDA)) and run.waits <= 1, run


def straight(x):
    return (x @ x).sin()


def test_the_counts_see_a_replay_and_a_wait():
    x, compiled = torch.rand(8, 8, device=DEVICE), torch.compile(straight, mode="reduce-overhead")
    run = measured(lambda: (compiled(x).sum().item(), x.tolist()))
    assert (run.graphs, run.cuda_graphs, run.waits) == (1, int(IS_CUDA), 2 * IS_CUDA)


def checked(x):
    h = (x @ x).relu()
    print("peak", round(h.max().item()))
    if torch.isnan(h).any():
        raise ValueError("nan")
    print("checked")
    return (h @ x) * (1 / h.sum().item())


def test_checks_and_messages(capsys):
    x, compiled = torch.ones(8, 8, device=DEVICE), with_cuda_graphs(checked)
    assert_one_cuda_graph(measured(compiled, x))
    capsys.readouterr()
    result = step(compiled, x * 2)
    assert capsys.readouterr().out == "peak 32\nchecked\n"
    torch.testing.assert_close(result, checked(x * 2))
    with pytest.raises(ZeroDivisionError):
        step(compiled, x * 0)
    with pytest.raises(ValueError, match="NaN"):  # from `round`, which comes before the guard
        step(compiled, x * torch.nan)
    torch.testing.assert_close(step(compiled, x), checked(x))


@operators.operator(kernel=lambda x: x, pure=False, differentiable=False)
def tally(x):
    tallies.append(x.sum().item())
    return x.clone()


def test_an_impure_operator_runs_on_every_call():
    compiled = torch.compile(lambda x: tally(x * 2) + 1, mode="reduce-overhead")
    tallies.clear()
    for value in range(6):
        assert step(compiled, torch.full((1,), float(value), device=DEVICE)) == 2 * value + 1
    assert tallies == [0, 2, 4, 6, 8, 10]


def test_the_example():
    model, (x, positions) = small_models.example(DEVICE)
    eager, compiled = copy.deepcopy(model), with_cuda_graphs(model)
    assert_one_cuda_graph(measured(compiled, x, positions))
    with pytest.raises(ValueError, match="negative position: -1"):
        step(compiled, x, positions - 1)
    for shift in (20, 0, 20):
        torch.testing.assert_close(
            step(compiled, x, positions + shift), eager(x, positions + shift)
        )


def test_llava():
    model, inputs = small_models.transformer("LLaVA", device=DEVICE)
    compiled, expected = with_cuda_graphs(model), model(**inputs).logits
    run = measured(compiled, **inputs)
    torch.testing.assert_close(run.result.logits, expected, rtol=1e-4, atol=1e-4)
    assert_one_cuda_graph(run)
    small_models.models.MODELS["LLaVA"].disturb(inputs)
    with pytest.raises((ValueError, RuntimeError)) as raised:
        step(compiled, **inputs)
    assert "CUDA" not in str(raised.value)


def test_llama_with_dynamic_rope():
    model, inputs = small_models.transformer("Llama", device=DEVICE)
    eager, compiled = copy.deepcopy(model), with_cuda_graphs(model)
    assert_one_cuda_graph(measured(compiled, **inputs))
    for shift in (0, 200, 200, 100, 300, 0, 0):
        shifted = inputs | {"position_ids": inputs["position_ids"] + shift}
        logits = step(compiled, **shifted).logits
        torch.testing.assert_close(logits, eager(**shifted).logits, rtol=1e-3, atol=1e-3)


class Growing(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.ones(4, device=DEVICE))

    def forward(self, x):
        if x.max() > self.scale.max():
            self.register_buffer("scale", x * 2)
        return x / self.scale


def test_a_selected_store_outlives_the_next_replay():
    eager, model = Growing(), Growing()
    compiled, stored = with_cuda_graphs(model), []
    for value in (0.5, 3.0, 1.0, 7.0, 2.0, 20.0, 1.0, 50.0, 1.0):
        x = torch.full((4,), value, device=DEVICE)
        torch.testing.assert_close(step(compiled, x), eager(x))
        stored.append((model.scale, eager.scale))
    for ours, expected in stored:
        torch.testing.assert_close(ours, expected)
