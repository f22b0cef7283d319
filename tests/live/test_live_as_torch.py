"""The entry frame must not compile what torch leaves in Python, where that would show."""

import copy
import functools
import itertools

import pytest
import torch
from support.living import Counting
from torch import nn

import transpile

X = torch.linspace(-1, 2, 8).view(2, 4)
both_graph_modes = pytest.mark.parametrize("fullgraph", [False, True])


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        return self.linear(x).tanh() + x


class Branching(Block):
    def forward(self, x):
        h = self.linear(x)
        return h.tanh() if x.sum() > 0 else h.sin()


class Selecting(Block):
    def forward(self, x):
        h = self.linear(x)
        return h.flatten().topk(1 + (h > 0).sum().item() // 2).values


@both_graph_modes
def test_what_the_models_hook_keeps_gets_its_gradient(fullgraph):
    model, kept = Block(), []
    model.register_forward_hook(lambda _, __, output: (kept.append(output), output * 2)[1])
    result = transpile.compile(model, backend="aot_eager", fullgraph=fullgraph)(X)
    kept[0].retain_grad()
    result.sum().backward()
    assert kept[0].grad.eq(2).all()


@pytest.mark.parametrize("kind", [Block, Branching])
def test_a_hook_that_collects_does_not_recompile_the_model(kind):
    model, outputs = kind(), []
    model.register_forward_hook(lambda _, __, output: outputs.append(output.detach()))
    compiled = transpile.compile(model, backend="aot_eager")
    assert all("Compiled" in type(compiled(X).grad_fn).__name__ for _ in range(12))


@pytest.mark.parametrize("kind", [Branching, Selecting])
def test_a_model_with_a_hook_is_one_graph_by_the_third_call(kind):
    model, backend = kind(), Counting()
    model.register_forward_pre_hook(lambda *_: None)
    compiled = transpile.compile(model, backend=backend)
    compiled(X), compiled(X)
    assert backend.runs_in(compiled, -X) == 1
    torch.testing.assert_close(compiled(-X), model(-X))


def test_fullgraph_repairs_a_model_with_a_hook_on_the_first_call():
    model = Branching()
    model.register_forward_hook(lambda _, __, output: output * 2)
    compiled = transpile.compile(model, backend="eager", fullgraph=True)
    torch.testing.assert_close([compiled(X), compiled(-X)], [model(X), model(-X)])


def test_fullgraph_allows_a_disabled_hook_of_the_model():
    model, seen = Block(), []
    model.register_forward_hook(torch.compiler.disable(lambda *given: seen.append(given[2])))
    result = transpile.compile(model, backend="eager", fullgraph=True)(X)
    assert seen[0] is result


@both_graph_modes
def test_lazy_modules_draw_their_own_weights(fullgraph):
    layers = nn.LazyLinear(4), nn.LazyLinear(4)
    for layer in layers:
        transpile.compile(layer, backend="eager", fullgraph=fullgraph)(X)
    assert not torch.equal(layers[0].weight, layers[1].weight)


def with_a_later_hook():
    model = nn.Sequential(Block(), Block())
    model.compile(backend="eager")
    model(X)
    model[0].register_forward_hook(lambda _, __, output: output * 0)
    return model(X).tolist()


def with_a_second_derivative():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), X.clone().requires_grad_()
    model.compile(backend="aot_eager")
    try:
        torch.autograd.grad(model(x).sum(), x, create_graph=True)[0].square().sum().backward()
    except RuntimeError as error:  # in the releases that compile the container whole
        return str(error)
    return model[0].weight.grad.tolist()


@pytest.mark.parametrize("program", [with_a_later_hook, with_a_second_derivative])
def test_module_compile_on_a_container_does_as_torchs(program):
    torch.manual_seed(0)
    expected = program()
    torch.compiler.reset()
    torch.manual_seed(0)
    with transpile.patch_torch():
        assert program() == expected


def test_in_place_compiles_a_container_whole():
    model, backend = nn.Sequential(nn.Linear(4, 4), Branching()), Counting()
    transpile.compile(model, inplace=True, backend=backend)(X)
    assert backend.compiled == 1


class Dense(nn.Linear):
    pass


@pytest.mark.parametrize("inplace", [False, True])
def test_layers_of_torch_are_traced_with_their_hooks(inplace):
    backend = Counting()
    for width in range(1, 11):
        layer = Dense(4, width)
        layer.register_forward_hook(lambda _, __, output: output + 1)
        transpile.compile(layer, inplace=inplace, backend=backend, fullgraph=True)(X)
    assert backend.runs == 10


def test_fullgraph_repairs_a_call_with_a_third_signature():
    def scaled(x, factor=1, is_tested=False):
        return x * factor if is_tested and x.sum() > 0 else x + 1

    compiled = transpile.compile(scaled, backend="eager", fullgraph=True)
    compiled(X), compiled(X, 1)
    torch.testing.assert_close(compiled(X, is_tested=True), X)


def test_many_ways_to_pass_arguments_do_not_use_up_the_recompile_limit():
    def add(x, a=1, b=1, c=1, d=1):
        return x + a + b + c + d

    backend = Counting()
    compiled = transpile.compile(add, backend=backend)
    choices = [names for count in range(5) for names in itertools.combinations("abcd", count)]
    for names in choices:
        compiled(X, **dict.fromkeys(names, 1))
    assert backend.runs == len(choices) and backend.compiled <= 3


def test_a_copy_follows_the_module_that_a_framework_has_put_in():
    compiled = transpile.compile(nn.Sequential(block := Block()), backend="eager")
    compiled._orig_mod = block
    assert copy.deepcopy(compiled).state_dict().keys() == compiled.state_dict().keys()


def test_a_frameworks_wrapper_of_torch_compile_sees_the_model(monkeypatch):
    plain, seen = torch.compile, []

    @functools.wraps(plain)
    def noting(model, **options):
        seen.append(model)
        return plain(model, **options)

    monkeypatch.setattr(torch, "compile", noting)
    transpile.compile(model := Block(), backend="eager")
    transpile.compile(torch.sin, backend="eager")
    assert seen == [model]


def has_many_variants(x, *flags):
    x = x.sin() if x.sum() > 0 else x.cos()
    return finish(x, *flags)


def finish(x, *flags):
    for flag in flags:
        x = x * 2 if flag else x + 1
    return x


def test_a_repaired_graph_gives_way_at_the_recompile_limit():
    backend = Counting()
    compiled = transpile.compile(has_many_variants, backend=backend)
    for flags in itertools.product([False, True], repeat=5):
        assert backend.runs_in(compiled, X, *flags) > 0
        torch.testing.assert_close(compiled(X, *flags), has_many_variants(X, *flags))
