"""A number that changes costs a few compilations, also in a model that has no graph break."""

import copy
import enum
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import transpile

CALLS = 11
"""More than Dynamo's recompile limit."""


class Scheduled(nn.Module):
    def __init__(self, use):
        super().__init__()
        self.linear, self.use, self.temperature, self.step = nn.Linear(4, 4), use, 2.0, 0

    def forward(self, x):
        return self.use(self, self.linear(x))


def annealed(self, y):
    self.temperature = max(0.2, self.temperature * 0.7)
    return torch.add(y, y.sigmoid().pow(1 / self.temperature), alpha=self.temperature)


def gumbel(self, y):
    self.temperature *= 0.9
    return F.gumbel_softmax(y, tau=self.temperature)


def through_zero(self, y):
    self.temperature -= 0.25
    return y.sigmoid().pow(1 / self.temperature)


def with_a_threshold(self, y):
    self.temperature *= 0.8
    if self.temperature > 0.5:
        return y.abs().pow(self.temperature)
    return y.clamp(min=self.temperature)


def clipped(self, y):
    self.temperature *= 0.9
    if y.abs().max() > self.temperature:
        y = y * self.temperature
    return y


def counter(self, y):
    self.step += 1
    return y + self.step


def warm_up(self, y):
    self.step += 1
    return y * min(1, self.step / 7)


def cosine(self, y):
    self.step += 1
    return y.clamp(max=0.99**self.step) * math.cos(math.pi * self.step / 20)


def countdown(self, y):
    self.step += 1
    return y * (100 // (9 - self.step))


def slope(self, y):
    self.temperature *= 0.9
    return F.leaky_relu(y, self.temperature)


def outcome(call, model, x, seed):
    torch.manual_seed(seed)
    try:
        result = call(x)
    except ZeroDivisionError as error:
        result = str(error)
    state = model.temperature, type(model.temperature), model.step, type(model.step)
    if isinstance(result, str):
        return (result, state), []
    return state, [result, *torch.autograd.grad(result.square().sum(), model.linear.weight)]


def follow(use, inner="aot_eager", calls=CALLS, **options):
    """Gives how often the backend compiled, and how many graphs the last call ran."""
    compiled, ran, model = [], [], Scheduled(use)

    def backend(graph, inputs):
        compiled.append(graph)
        run = torch._dynamo.lookup_backend(inner)(graph, inputs)
        return torch.compiler.disable(lambda *args: (ran.append(graph), run(*args))[1])

    twin, call = copy.deepcopy(model), transpile.compile(model, backend=backend, **options)
    for seed in range(calls):
        x = torch.randn(3, 4)
        ran.clear()
        ours, eager = outcome(call, model, x, seed), outcome(twin, twin, x, seed)
        assert ours[0] == eager[0]
        torch.testing.assert_close(ours[1], eager[1])
    return len(compiled), len(ran)


@pytest.mark.parametrize(
    "use", [annealed, gumbel, through_zero, with_a_threshold, clipped, counter, warm_up, cosine]
)
def test_it_settles(use):
    compilations, graphs = follow(use)
    assert compilations <= 5 and graphs == 1


def test_under_inductor():
    assert follow(warm_up, "inductor") == (3, 1)


def test_an_int_divisor_that_reaches_zero_raises():
    assert follow(countdown)[0] <= 6


class Stage(enum.IntEnum):
    WARM = 3
    MAIN = 5


@pytest.mark.parametrize(
    "factor",
    [
        lambda self: (-1) ** self.step,
        lambda self: pow(-1, self.step),
        lambda self: 3 if self.step == Stage.MAIN else 1,
        lambda self: 3 if self.step in (Stage.WARM, Stage.MAIN) else 1,
        lambda self: 3 if 5 in [self.step, 0] else 1,
        lambda self: round(self.step, -1),
        lambda self: max(self.step, 4.5),
        lambda self: round(self.temperature) + int(self.temperature),
        lambda self: 3 if isinstance(self.temperature, float) else 1,
    ],
)
def test_a_number_that_the_training_loop_sets_behaves_as_in_python(factor):
    model = Scheduled(lambda self, y: y.clamp(min=-self.temperature) * factor(self))
    call, x = transpile.compile(model, backend="aot_eager"), torch.randn(3, 4)
    for model.step in range(1, 8):
        model.temperature += 0.75
        torch.testing.assert_close(call(x), model(x))


def alternating(x, step):
    for _ in range(2):
        if x.sum() > 0:
            x = x / 2
    return x * (-1) ** step


def test_an_argument_of_a_frame_that_torch_leaves_to_python():
    call = transpile.compile(alternating, backend="aot_eager")
    assert [call(torch.tensor([4.0]), step).item() for step in range(2, 6)] == [1, -1, 1, -1]


def test_with_fullgraph():
    assert follow(annealed, fullgraph=True)[1] == 1


def test_a_number_that_must_be_a_constant_is_left_to_dynamo():
    assert follow(slope, calls=5)[1] == 1


def test_an_int_that_changes_once_stays_a_constant():
    graphs, model = [], Scheduled(lambda self, y: y + self.step)
    call = transpile.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)
    for model.step in (3, 4, 3):
        call(torch.ones(4))
    assert [len(graph.graph.find_nodes(op="placeholder")) for graph in graphs] == [3, 3]


def test_a_timestep_that_indexes_a_table_is_compiled_once():
    def denoise(x, t):
        return x * table[t] if t > 0 else x[:1]

    graphs, table, x = [], torch.linspace(0, 1, 10), torch.ones(2)
    call = transpile.compile(denoise, backend=lambda graph, _: graphs.append(graph) or graph)
    for t in torch.arange(9, 0, -1):
        torch.testing.assert_close(call(x, t), denoise(x, t))
    assert len(graphs) == 1


def test_a_byte_as_an_index_is_a_mask():
    def look_up(table, t):
        return table[t] * 2

    given = torch.arange(6.0), torch.tensor(3, dtype=torch.uint8)
    torch.testing.assert_close(transpile.compile(look_up, backend="eager")(*given), look_up(*given))


def test_a_search_in_a_range_gives_a_bool():
    def report(x, step):
        return alternating(x, step), f"{step in range(3, 9)}"

    call = transpile.compile(report, backend="eager")
    assert [call(torch.ones(1), step)[1] for step in (1, 4, 9)] == ["False", "True", "False"]
