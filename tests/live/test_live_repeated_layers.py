"""Layers that a graph break let torch compile once are compiled once in the repaired graph too."""

import copy
import logging
import operator
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import transpile
from transpile.runtime._backend import repeated_layers
from transpile.runtime._effects import eager_fallback
from transpile.runtime._private import nodes, releases, subgraph_calls

pytestmark = pytest.mark.skipif(not releases.SHARES_SUBGRAPHS, reason="layers are inlined")


class Block(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.linear, self.dropout = nn.Linear(4, 4), dropout

    def forward(self, x):
        return x + F.dropout(self.linear(x).tanh(), self.dropout) / x.shape[0]


class Counting(Block):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return super().forward(x)


class Stack(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.first, self.layers = nn.Linear(4, 4), nn.ModuleList(layers)

    def forward(self, x):
        x = self.first(x)
        for layer in self.layers:
            x = layer(x)
            if x.sum() > 0:
                x = x * 0.5
        return x


class BreaksAfterTheLoop(Stack):
    def forward(self, x):
        x = self.first(x)
        for layer in self.layers:
            x = layer(x)
        return x * 0.5 if x.sum() > 0 else x + 1


@pytest.fixture
def shared(caplog, monkeypatch):
    monkeypatch.setattr(repeated_layers, "_FEWEST_NODES", 4)
    monkeypatch.setattr(repeated_layers, "_FEWEST_SAVED_NODES", 1)
    caplog.set_level(logging.DEBUG, "transpile.runtime")
    torch.manual_seed(0)
    return lambda: [
        text for text in caplog.messages if re.search("compiled once|are inlined", text)
    ]


def step(call, model, x):
    result = call(x)
    return result, torch.autograd.grad(result.square().sum(), list(model.parameters()))


def test_changing_sizes(shared, without_kernels):
    model = Stack(Block() for _ in range(6))
    compiled = transpile.compile(model)
    for rows in (3, 5):
        torch._dynamo.mark_dynamic(x := torch.randn(rows, 4), 0)
        torch.testing.assert_close(step(compiled, model, x), step(model, model, x))
    assert len(shared()) == 1


def test_under_inductor_backward_has_the_dropout_masks_of_forward(shared):
    model, x = Stack(Block(0.3) for _ in range(6)).double(), torch.randn(3, 4).double()
    compiled = transpile.compile(model)

    def loss(x):
        torch.manual_seed(1)
        return compiled(x)

    assert torch.autograd.gradcheck(loss, x.requires_grad_())
    assert not torch.equal(compiled(x), compiled(x))
    assert shared() == ["6 calls of Block are compiled once"]


class SavesItsInputAndResult(Block):
    def forward(self, x):
        return (x + self.linear(F.layer_norm(x, [4]))).view(-1).tanh().view(x.shape)


class SliceWithAConstant(Block):
    def forward(self, x):
        wide = torch.cat([x, self.linear(x)], -1) * torch.tensor([[1.0, 0.5] * 4] * 3)
        return wide.tanh().chunk(2, -1)[1]


class GradientIsASlice(Block):
    def forward(self, x):
        both = torch.cat([self.linear.bias.expand_as(x), x], -1)
        return (both @ self.linear.weight.repeat(2, 1)).tanh()


@pytest.mark.parametrize("kind", [SavesItsInputAndResult, SliceWithAConstant, GradientIsASlice])
def test_inductor_gets_the_memory_of_a_subgraph_right(kind, shared):
    model, x = Stack(kind() for _ in range(4)), torch.randn(2, 3, 4)
    torch.testing.assert_close(step(transpile.compile(model), model, x), step(model, model, x))
    assert len(shared()) == 1


class Reorders(nn.Linear):
    def forward(self, x):
        return super().forward(x)[..., [1, 0, 2, 3, 5, 4, 7, 6]] * 2 + x.tanh()


class Scaled(Stack):
    def forward(self, x):
        x = x * self.scale
        for layer in self.layers:
            x = layer(x)
            if x.abs().max() > 6:
                x = x / 2
        return x


def test_the_gradient_of_a_lookup_that_is_left_to_torchs_kernel(shared, monkeypatch):
    def mark_lookups(trace, _):
        for node in trace.output.graph.find_nodes(op="call_function", target=operator.getitem):
            nodes.leave_to_eager_kernel(node)

    monkeypatch.setattr(eager_fallback, "_keep_eager_errors", mark_lookups)
    model, x = Scaled(Reorders(8, 8) for _ in range(2)), torch.randn(2, 5, 8, requires_grad=True)
    model.scale = nn.Parameter(torch.ones(8))
    leaves = [x, model.scale, *model.layers.parameters()]
    runs = (
        torch.autograd.grad(f(x).sin().sum(), leaves) for f in (transpile.compile(model), model)
    )
    torch.testing.assert_close(*runs)
    assert len(shared()) == 1


class Using(Block):
    def __init__(self, use):
        super().__init__()
        self.use = use

    def forward(self, x):
        return self.use(super().forward(x), self.linear.weight)


def sparse_lookup(x, weight):
    return F.embedding(x.argmax(-1), weight, sparse=True)


@pytest.fixture
def without_kernels(monkeypatch):
    """Inductor, as far as the runtime can tell."""

    def compile_graph(_, graph, inputs, **__):
        is_shared = graph.graph.find_nodes(op="call_function", target=subgraph_calls.INVOKE)
        if is_shared and compile_graph.fails:
            raise RuntimeError("no subgraphs")
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compile_graph.fails = False
    monkeypatch.setattr(torch._TorchCompileInductorWrapper, "__call__", compile_graph)
    return compile_graph


def assert_as_eager(model, **options):
    x, twin = torch.randn(3, 4), copy.deepcopy(model)
    compiled = transpile.compile(model, **options)
    torch.testing.assert_close(step(compiled, model, x), step(twin, twin, x))
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    assert not torch._dynamo.utils.counters["graph_break"]


@pytest.mark.parametrize(
    "build, options",
    [
        (lambda: Stack(Block() for _ in range(1)), {}),
        (lambda: Stack(Counting() for _ in range(6)), {}),
        (lambda: BreaksAfterTheLoop(Block() for _ in range(6)), {}),
        (lambda: Stack(Block() for _ in range(6)), {"backend": "aot_eager"}),
        (lambda: Stack(Block(0.3) for _ in range(6)), {"options": {"fallback_random": True}}),
        (lambda: Stack([Block(0.3)] * 6), {}),
        (lambda: Stack(Using(lambda x, w: x @ w.inverse()) for _ in range(6)), {}),
        (lambda: Stack(Using(lambda x, w: torch.fft.fft(x).abs()) for _ in range(6)), {}),
        (lambda: Stack(Using(sparse_lookup) for _ in range(6)), {}),
    ],
    ids=[
        *("few", "writes", "torch inlines", "other backend", "ordered draws", "same weights"),
        *("effect", "complex", "sparse gradient"),
    ],
)
def test_layers_that_stay_inlined(build, options, shared, without_kernels):
    model = build()
    transpile.compile(model, **options)(torch.randn(3, 4))
    assert shared() == []


def test_a_frozen_layer_is_not_taken_for_one_that_trains(shared, without_kernels):
    model, x = Stack(Block() for _ in range(8)), torch.randn(3, 4)
    model.layers[3].requires_grad_(False)
    trained = [one for one in model.parameters() if one.requires_grad]
    runs = (torch.autograd.grad(f(x).sum(), trained) for f in (transpile.compile(model), model))
    torch.testing.assert_close(*runs)
    assert shared() == ["7 calls of Block are compiled once"]


def test_with_autocast(shared, without_kernels):
    with torch.autocast("cpu"):
        model, x = Stack(Block() for _ in range(6)), torch.randn(3, 4)
        ours, eager = (step(call, model, x) for call in (transpile.compile(model), model))
    torch.testing.assert_close(ours, eager, rtol=0.05, atol=0.05)
    assert len(shared()) == 1


def test_a_subgraph_that_does_not_compile_costs_no_repair(shared, without_kernels):
    without_kernels.fails = True
    torch._dynamo.utils.counters.clear()
    assert_as_eager(Stack(Block() for _ in range(6)))
    assert shared()[1].endswith("no subgraphs")
