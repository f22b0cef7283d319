"""A value that changes from call to call must not cost the network its graph."""

import pytest
import torch
from support.living import reasons, statuses
from support.programs import rewritten
from torch import nn

import transpile

CALLS = 4


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.rate = 1.0
        self.net, self.step, self.seen = nn.Linear(2, 2), 0, []
        self.table, self.schedule = list(range(CALLS)), torch.arange(float(CALLS))

    def forward(self, x, tag):
        y = self.net(x)
        if not torch.isfinite(y).all():
            raise ValueError("diverged")
        return self.finish(y, tag)


class Counter(Network):
    def finish(self, y, tag):
        self.step += 1
        return y * self.step


class TensorSchedule(Network):
    def finish(self, y, tag):
        self.step += 1
        return y * self.schedule[self.step - 1]


class ListSchedule(Network):
    def finish(self, y, tag):
        self.step += 1
        return y * self.table[self.step - 1]


class FloatOfCounter(Network):
    def finish(self, y, tag):
        self.step += 1
        return y * (self.step // 0.1)


class Annealed(Network):
    def finish(self, y, tag):
        self.rate *= 0.9
        return torch.add(y, y, alpha=self.rate)


class AnnealedSlope(Network):
    def finish(self, y, tag):
        self.rate *= 0.9
        return torch.nn.functional.leaky_relu(y, self.rate)


class History(Network):
    def finish(self, y, tag):
        self.seen.append(None)
        return y * len(self.seen)


class Tagged(Network):
    def finish(self, y, tag):
        return y * int(tag[-1])


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = Tagged()

    def forward(self, x, label):
        return self.inner(x, label) + 1


class Rows(Network):
    def finish(self, y, tag):
        return torch.stack([row * 2 for row in y.unbind()])


class Watching:
    """A backend that counts the graphs with a layer that it compiles, and all that run."""

    def __init__(self, inner="eager"):
        self.layers, self.ran, self.inner = 0, [], torch._dynamo.lookup_backend(inner)

    def __call__(self, graph, inputs):
        has_layer = "linear" in graph.code
        self.layers += has_layer
        compiled = self.inner(graph, inputs)
        return lambda *args: (self.ran.append(has_layer), compiled(*args))[1]


def follow(program, is_live, rows=lambda call: 2, inner="eager", **options):
    model, backend = (program if is_live else rewritten(program))(), Watching(inner)
    original = program()
    original.load_state_dict(model.state_dict())
    compiled = (transpile if is_live else torch).compile(model, backend=backend, **options)
    for call in range(CALLS):
        args = torch.randn(rows(call), 2), f"call {call}"
        backend.ran.clear()
        torch.testing.assert_close(compiled(*args), original(*args))
    return compiled, backend


@pytest.mark.parametrize(("program", "is_live"), [(Counter, True), (TensorSchedule, False)])
def test_a_counter_becomes_a_symbol(program, is_live):
    compiled, backend = follow(program, is_live)
    assert (backend.layers, backend.ran) == (2, [True])
    assert compiled.step == CALLS and type(compiled.step) is int


@pytest.mark.parametrize("program", [ListSchedule, Nested])
def test_another_value_brings_the_break_back(program):
    _, backend = follow(program, is_live=False)
    assert backend.layers == 3 and backend.ran[0]


def test_a_size_that_is_pinned_after_the_network_brings_the_break_back():
    _, backend = follow(Rows, is_live=False, rows=lambda call: call + 2)
    assert backend.layers == 3 and backend.ran[0]


def test_the_verdict_names_the_value():
    compiled, backend = follow(History, is_live=True)
    assert backend.layers == 3 and statuses(compiled) == ["kept"]
    assert "`self.seen` changes from call to call" in reasons(compiled)


@pytest.mark.parametrize(
    ("program", "is_live", "compilations"),
    [(Annealed, True, 3), (Annealed, False, 3), (FloatOfCounter, False, 2)],
)
def test_a_float_becomes_an_input(program, is_live, compilations):
    """A backend gives up its first try at a float, and that counts too."""
    _, backend = follow(program, is_live, inner="aot_eager")
    assert (backend.layers, backend.ran) == (compilations, [True])


def test_a_float_that_an_operator_needs_as_a_constant_brings_the_break_back():
    _, backend = follow(AnnealedSlope, is_live=True, inner="aot_eager")
    assert backend.layers == 3


def test_no_symbol_is_made_against_the_wish_of_the_caller():
    _, backend = follow(Counter, is_live=False, dynamic=False)
    assert backend.layers == 3


def test_explain_reports_the_break():
    report = transpile.explain(History(), torch.ones(2, 2), "tag")
    assert "seen` changes from call to call" in report.to_json()
    assert '"advice": "keep that value in a tensor' in report.to_json()


class Captured(Network):
    def forward(self, x, tag):
        y = self.net(x)
        return torch.cat([y[y > 0], y[0]]) * int(tag[-1])


def test_capture_flags_are_taken_back_too():
    compiled, backend = follow(Captured, is_live=True)
    assert backend.layers == 3 and "changes from call to call" in reasons(compiled)


class Layer(Network):
    def finish(self, y, tag):
        return y * self.step if self.training else y


def test_what_torch_would_compile_anew_as_well_keeps_its_repair():
    backend, layers = Watching(), [rewritten(Layer)() for _ in range(4)]
    for index, layer in enumerate(layers):
        layer.step = index
    calls = [(layer, 2) for layer in layers] + [(layers[0], 3), (layers[0], 4)]
    for layer, rows in [*calls, (rewritten(Layer)().eval().double(), 2)]:
        backend.ran.clear()
        x = torch.ones(rows, 2, dtype=layer.net.weight.dtype)
        torch.compile(layer, backend=backend)(x, "")
        assert backend.ran == [True]


def test_layers_past_the_limit_get_the_break_and_stay_compiled():
    backend = Watching()
    with torch._dynamo.config.patch(recompile_limit=3):
        for index in range(5):
            layer = rewritten(Layer)()
            layer.step = index
            backend.ran.clear()
            torch.compile(layer, backend=backend)(torch.ones(2, 2), "")
    assert backend.ran[0]
