"""`inplace=True`, and the methods that frameworks hand to a patched `torch.compile`."""

import copy
import inspect
import pickle

import pytest
import torch
from support.living import Counting, assert_equal_on, statuses
from support.programs import BOTH_SIGNS, NEGATIVE, POSITIVE
from torch import nn

import transpile


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 3)

    def forward(self, x, scale=2):
        h = self.linear(x)
        if h.sum() > 0:
            h = h * scale
        return h.tanh()

    def twice(self, x):
        return self(self(x))


class KeepsAllState(Net):
    def __getstate__(self):
        return dict(vars(self))


def test_the_module_keeps_its_class_signature_and_keys():
    model, backend = Net(), Counting()
    eager = copy.deepcopy(model)
    assert transpile.compile(model, inplace=True, backend=backend) is model
    assert type(model) is Net and model.state_dict().keys() == eager.state_dict().keys()
    assert inspect.signature(model.forward) == inspect.signature(eager.forward)
    assert_equal_on(BOTH_SIGNS, model, eager)
    assert (backend.compiled, backend.runs) == (1, len(BOTH_SIGNS))
    assert backend.runs_in(model.twice, POSITIVE) == 2
    assert statuses(model) == ["repaired"]


def test_undo():
    code, model = Net.forward.__code__, transpile.compile(Net(), inplace=True, backend="eager")
    model(POSITIVE)
    assert Net.forward.__code__ is not code
    transpile.undo(model)
    assert Net.forward.__code__ is code


@pytest.mark.parametrize("kind", [Net, KeepsAllState])
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda one: pickle.loads(pickle.dumps(one))])
def test_a_copy_runs_on_its_own_weights(kind, clone):
    other = clone(transpile.compile(kind(), inplace=True, backend="eager"))
    nn.init.ones_(other.linear.weight)
    torch.testing.assert_close(other(POSITIVE), other.forward(POSITIVE))


@pytest.mark.parametrize("name", ["__call__", "_call_impl"])
def test_a_hook_that_is_added_later_runs(name):
    model = nn.Sequential(nn.Linear(3, 3))
    compiled = transpile.compile(getattr(model, name), backend="eager")
    compiled(POSITIVE)
    model.register_forward_hook(lambda module, args, output: output + 5)
    assert_equal_on(BOTH_SIGNS, compiled, model)


def test_layers_that_are_compiled_in_place_share_a_graph_and_inline_into_another():
    layers, backend = nn.Sequential(Net(), Net(), Net()), Counting()
    eager = copy.deepcopy(layers)
    for layer in layers:
        transpile.compile(layer, inplace=True, backend=backend)
    with torch.no_grad():
        assert_equal_on(BOTH_SIGNS, layers, eager)
        assert backend.compiled == 1
        assert backend.runs_in(transpile.compile(layers, backend=backend), NEGATIVE) == 1


def test_only_a_module_is_compiled_in_place():
    with pytest.raises(TypeError, match="inplace=True needs a module, not function"):
        transpile.compile(lambda x: x, inplace=True)


def test_a_framework_may_compile_other_methods_with_the_wrappers_context():
    code, model, backend = Net.forward.__code__, Net(), Counting()
    compiled = transpile.compile(model, backend=backend)
    twice = compiled.dynamo_ctx(model.twice)
    assert backend.runs_in(twice, POSITIVE) == 1
    assert_equal_on(BOTH_SIGNS, twice, model.twice)
    assert copy.deepcopy(compiled.dynamo_ctx)(model.twice)(POSITIVE).equal(twice(POSITIVE))
    transpile.undo(compiled)
    assert Net.forward.__code__ is code


class Straight(nn.Module):
    def forward(self, x):
        return x.sin()


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_it_can_still_be_scripted():
    model = transpile.compile(Straight(), inplace=True, backend="eager")
    assert_equal_on(BOTH_SIGNS, torch.jit.script(model), model)


def test_a_wrapper_keeps_its_hooks():
    wrapper = torch.compile(Straight(), backend="eager")
    wrapper.register_forward_hook(lambda _, __, result: result * 3)
    assert transpile.compile(wrapper, inplace=True, backend="eager") is wrapper
    torch.testing.assert_close(wrapper(POSITIVE), POSITIVE.sin() * 3)
