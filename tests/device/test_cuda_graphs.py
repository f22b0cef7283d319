"""In generated code, a model with checks and logs is one CUDA graph with at most one wait.

PYTEST_DONT_REWRITE: the programs here must keep their own `assert` statements.
"""

import pytest
import small_models
import torch
from fake_device import simulate
from support.programs import rewritten
from torch import nn

import transpile
from transpile.graph import OperatorModule
from transpile.runtime._devices import syncs

operators = OperatorModule("fake_cuda_graphs", replace=True)


def square():
    return (torch.randn(8, 8, device="cuda"),)


def with_cuda_graphs(subject, inputs=square, **options):
    run = simulate(subject, inputs, transpile.compile, **(options or {"mode": "reduce-overhead"}))
    assert len(run.graphs) == 1 and not run.uncapturable
    return run


def checks_and_logs(x):
    h = (x @ x).relu()
    peak = h.max()
    print(f"peak {peak.item():.2f}")
    if h.isnan().any():
        raise ValueError(f"NaN in {h.shape}")
    h = torch.dropout(h[h.argmax(0)], 0.1, True)
    assert not h.isinf().any(), f"{h}"
    return h @ x


@pytest.mark.parametrize(
    "make",
    [
        lambda: (checks_and_logs, square),
        small_models.example,
        lambda: small_models.transformer("LLaVA", training=True),
        lambda: small_models.transformer("Llama"),
    ],
    ids=["checks and logs", "example", "LLaVA", "Llama with dynamic RoPE"],
)
def test_one_cuda_graph_and_one_wait(make):
    run = with_cuda_graphs(*make())
    assert (len(run.partitions), run.cuda_graphs, len(run.waits)) == (1, 1, 1)


@operators.operator(kernel=lambda x: x, pure=False, differentiable=False)
def tally(x):
    return x.clone()


def guards_a_histogram(x):
    h = x @ x
    if h.isnan().any():
        raise ValueError("nan")
    return h.histc(8) @ x


def tallies(x):
    return tally(x @ x) @ x


@pytest.mark.parametrize(
    "program, call", [(guards_a_histogram, "transpile_operators.run"), (tallies, "tally")]
)
def test_an_effect_inside_the_graph_is_outside_its_cuda_graphs(program, call):
    run = with_cuda_graphs(program)
    assert call in run.host_code and run.cuda_graphs == 2
    assert not any(f".{call}" in part or f"{call}(" in part for part in run.partitions)
    options = {"triton.cudagraphs": True, "graph_partition": False}
    assert with_cuda_graphs(program, options=options).cuda_graphs == 0


def layerdrop(x):
    return x if torch.rand((), device="cpu") < 0.1 else (x @ x).sin()


def test_a_cpu_condition_is_saved_for_backward_from_inside_the_cuda_graph():
    run = with_cuda_graphs(layerdrop, lambda: (square()[0].requires_grad_(),))
    (partition,) = run.partitions
    assert "transpile.stored" in partition and "upload" not in partition and not run.waits


def tempered(x, temperature):
    if temperature <= 0:
        raise ValueError("temperature")
    return (x + 1 if temperature > 1 else x) / temperature


def test_a_cpu_scalar_is_neither_recorded_nor_read_back():
    run = with_cuda_graphs(tempered, lambda: (*square(), torch.ones(())))
    assert (run.cuda_graphs, run.waits) == (1, [])


def shows_a_rate(x, rate):
    if x.isnan().any():
        raise ValueError(f"NaN at {rate}")
    return x * rate


def drops_at_a_rate(x, rate):
    return x if torch.rand((), device="cpu") < rate else x * rate


@pytest.mark.parametrize("program, waits", [(shows_a_rate, 1), (drops_at_a_rate, 0)])
def test_nor_is_a_changing_float(program, waits):
    rates = iter((0.25, 0.5))
    inputs = lambda: (*square(), next(rates))  # noqa: E731
    run = simulate(program, inputs, transpile.compile, mode="reduce-overhead")
    assert not run.uncapturable and len(run.waits) == waits


class Growing(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.ones(2))
        self.longest = None

    def forward(self, x):
        if x.max() > self.scale.max():
            self.register_buffer("scale", x * 2)
            self.longest = x + 1
        return x / self.scale


def in_an_eager_frame(x):
    for _ in range(2):
        if x.sum() > 100:
            break
        x = x * 2
    y = x + 1
    return y, y[:1]


@pytest.fixture
def replaying(monkeypatch):
    """A backend that, like a CUDA graph, gives each call's results in the same memory."""
    monkeypatch.setattr(syncs, "is_on_accelerator", lambda _: True)
    monkeypatch.setattr(syncs, "add_syncs", lambda *_: None)
    torch.compiler.reset()

    def cudagraphs(graph, _):
        memory = {}

        def replay(*inputs):
            made = enumerate(graph(*inputs))
            return [t if t is None else memory.setdefault(at, t).copy_(t) for at, t in made]

        return replay

    return cudagraphs


def test_what_an_arm_stores_outlives_the_next_replay(replaying):
    eager, model = Growing(), rewritten(Growing)()
    compiled, stored = torch.compile(model, backend=replaying, fullgraph=True), []
    for value in (3.0, 1.0, 7.0, 2.0, 20.0):
        x = torch.full((2,), value)
        torch.testing.assert_close(compiled(x), eager(x))
        stored.append([(one.scale, one.longest) for one in (model, eager)])
    for ours, expected in stored:
        torch.testing.assert_close(ours, expected)


def test_so_does_a_result_that_torch_would_have_made_in_eager_mode(replaying):
    compiled = torch.compile(rewritten(in_an_eager_frame), backend=replaying)
    inputs = [torch.full((2,), value) for value in (1.0, 2.0, 3.0)]
    results = list(map(compiled, inputs))
    torch.testing.assert_close(results, list(map(in_an_eager_frame, inputs)))
    assert all(view._base is whole for whole, view in results)
