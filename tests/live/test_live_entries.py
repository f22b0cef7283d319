"""The model is traced from one level above it. None of that may show."""

import asyncio
import itertools

import pytest
import torch
from support.living import Counting, assert_equal_on
from support.programs import BOTH_SIGNS, NEGATIVE, POSITIVE
from torch import nn
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

import transpile


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(3, 3) for _ in range(2))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
            if x.sum() > 0:
                x = x.tanh()
        return x


class Broken(nn.Module):
    def forward(self, x):
        x = x.sin()
        torch._dynamo.graph_break()
        x = x.exp()
        if x.sum() > 3:
            x = x.cos()
        return x.tanh()


def endless(x):
    while True:
        x = x + 1
        yield x


async def later(x):
    return x + 1


def test_generators_and_coroutines_stay_lazy():
    steps = transpile.compile(endless, backend="eager")(POSITIVE)
    torch.testing.assert_close(list(itertools.islice(steps, 2)), [POSITIVE + 1, POSITIVE + 2])
    backend = Counting()
    result = asyncio.run(transpile.compile(later, backend=backend)(POSITIVE))
    torch.testing.assert_close(result, POSITIVE + 1)
    assert backend.compiled == 0  # torch's compiled coroutines write past their memory


@pytest.mark.parametrize("where", ["", "layers.1"])
def test_a_hook_that_is_added_later_runs(where):
    model = Net()
    compiled = transpile.compile(model, backend="eager")
    compiled(POSITIVE)
    model.get_submodule(where).register_forward_hook(lambda module, args, output: output + 5)
    assert_equal_on(BOTH_SIGNS, compiled, model)


@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("forward_pre", {}),
        ("forward_pre", {"with_kwargs": True}),
        ("forward", {"with_kwargs": True}),
        ("full_backward", {}),
        ("full_backward_pre", {}),
    ],
)
def test_a_repaired_graph_notices_each_kind_of_hook(kind, options, gradients):
    model, calls = Net(), []
    compiled, x = transpile.compile(model, backend="eager"), POSITIVE.clone().requires_grad_()
    with torch.set_grad_enabled(gradients):
        compiled(x)
        getattr(model.layers[1], f"register_{kind}_hook")(lambda *_: calls.append(1), **options)
        result = compiled(x)
    if gradients:
        result.sum().backward()
    assert len(calls) == (gradients or "backward" not in kind)


@pytest.mark.parametrize("is_asked_for", [False, True])
def test_a_model_without_breaks_pays_for_hook_guards_only_on_request(is_asked_for):
    model, backend = nn.Sequential(Plain(), Plain()), Counting()
    compiled = transpile.compile(model, backend=backend)
    with torch._dynamo.config.patch(skip_nnmodule_hook_guards=not is_asked_for):
        compiled(POSITIVE)
        model[1].register_forward_hook(lambda *_: None)
        compiled(POSITIVE)
    assert backend.compiled == 1 + is_asked_for


def test_a_forward_that_is_replaced_later_runs(monkeypatch):
    compiled = transpile.compile(Net(), backend="eager")
    compiled(POSITIVE)
    monkeypatch.setattr(Net, "forward", lambda self, x: x * 7)
    torch.testing.assert_close(compiled(POSITIVE), POSITIVE * 7)


class Plain(nn.Module):
    def forward(self, x):
        return x.sin()


def test_a_backward_hook_under_fullgraph():
    model, seen = Plain(), []
    model.register_full_backward_hook(lambda *_: seen.append(1))
    compiled = transpile.compile(model, backend="eager", fullgraph=True)
    compiled(POSITIVE.clone().requires_grad_()).sum().backward()
    assert seen == [1]


def test_settings_that_name_an_argument():
    backend = Counting()
    with torch.compiler.config.patch(dynamic_sources="L['x']"):
        compiled = transpile.compile(Plain(), backend=backend)
        for size in (3, 4):
            compiled(torch.ones(size))
    assert backend.compiled == 1


@pytest.mark.parametrize("kind", [Net, Broken])
def test_checkpointing_finds_the_same_graphs_when_it_repeats_a_call(kind):
    model = kind()
    compiled = transpile.compile(model, backend="aot_eager")
    for x in (POSITIVE, NEGATIVE):
        x = x.clone().requires_grad_()
        result = checkpoint(compiled, x, use_reentrant=False)
        expected = torch.autograd.grad(model(x).sum(), x)
        torch.testing.assert_close(torch.autograd.grad(result.sum(), x), expected)


def test_layers_that_are_alike_share_a_graph():
    backend, layers = Counting(), [Net() for _ in range(3)]
    compiled = [transpile.compile(layer, backend=backend) for layer in layers]
    for layer, one in zip(layers, compiled, strict=True):
        assert_equal_on(BOTH_SIGNS, one, layer)
    assert backend.compiled == 1
    transpile.undo(compiled[0])
    assert backend.runs_in(compiled[1], POSITIVE) == 1


def test_layers_that_keep_a_break_share_their_repairs():
    backend = Counting()
    layers = nn.Sequential(*(transpile.compile(Broken(), backend=backend) for _ in range(2)))
    assert [backend.runs_in(layers, POSITIVE) for _ in range(4)][2:] == [4, 4]


def test_a_layer_with_a_hook_gets_its_own_graph():
    backend, hooked = Counting(), Net()
    hooked.layers[0].register_forward_hook(lambda module, args, output: output * 0)
    transpile.compile(Net(), backend=backend)(POSITIVE)
    assert_equal_on(BOTH_SIGNS, transpile.compile(hooked, backend=backend), hooked)


@pytest.mark.parametrize("kind", [Net, Broken])
def test_compiling_on_every_call_stops_tracing(kind):
    model, backend, traced = kind(), Counting(), []
    for _ in range(10):
        counters.clear()
        transpile.compile(model, backend=backend)(POSITIVE)
        traced.append(counters["frames"]["total"])
    assert traced[0] and not traced[-1]


class WalksItsModules(nn.Module):
    def __init__(self):
        super().__init__()
        self.parts = nn.ModuleList(nn.Identity() for _ in range(400))

    def forward(self, x):
        if x.sum() > 0:
            x = x + 1
        return x * len(list(self.modules()))


def test_a_generator_may_yield_many_times():
    model, backend = WalksItsModules(), Counting()
    assert_equal_on(BOTH_SIGNS, transpile.compile(model, backend=backend), model)
    assert backend.compiled == 1


def test_an_internal_error_in_our_hooks_does_not_reach_the_caller(monkeypatch):
    def fail(*_):
        raise KeyError("a fault of ours")

    monkeypatch.setattr("transpile.runtime._unsupported.observers._call", fail)
    model = Broken()
    assert_equal_on(BOTH_SIGNS, transpile.compile(model, backend="eager"), model)
