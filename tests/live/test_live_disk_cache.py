"""What a second process finds on disk: the result of the search, and graphs with conditionals."""

import importlib
import sys
import uuid

import pytest
import torch
import torch.nn.functional as F
from support.living import statuses
from torch import nn
from torch._dynamo.utils import counters

import transpile
from transpile.live import repairer, search_cache

SOURCE = """
import torch

def scaled(y):
    if y.sum() > 0:
        y = y * 2
    return y

def model(x, weight):
    y = scaled(x @ weight)
    print("scaled")
    return torch.cat([y[y > 0], y[0]])
"""
ARGS = torch.tensor([[1.0, -2.0], [3.0, 4.0]]), nn.Parameter(torch.eye(2))


@pytest.fixture
def process(tmp_path, monkeypatch):
    """Compiles `source` as a new process would. Gives its count of traces, and its verdicts."""
    monkeypatch.setenv("TRANSPILE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    traces, start = [], repairer._Attempt.on_start
    monkeypatch.setattr(repairer._Attempt, "on_start", lambda *a: traces.append(start(*a)))

    def run(source=SOURCE):
        (tmp_path / "searched.py").write_text(source)
        monkeypatch.delitem(sys.modules, "searched", raising=False)
        monkeypatch.setattr(search_cache, "_THIS_PROCESS", search_cache._THIS_PROCESS + b"+")
        importlib.invalidate_caches()
        torch.compiler.reset()
        traces.clear()
        model = importlib.import_module("searched").model
        compiled = transpile.compile(model, backend="eager")
        torch.testing.assert_close(compiled(*ARGS), model(*ARGS))
        found = len(traces), statuses(compiled)
        transpile.undo(compiled)
        return found

    return run


def test_a_second_process_traces_once(process):
    traces, verdicts = process()
    assert traces > 2 and set(verdicts) == {"repaired", "captured"}
    assert process() == (1, verdicts)


def test_an_edited_file_is_searched_again(process):
    _, verdicts = process()
    traces, again = process("# Every line moves.\n" + SOURCE)
    assert traces > 2 and again == verdicts


def test_torchs_switch_turns_it_off(process):
    process()
    with torch.compiler.config.patch(force_disable_caches=True):
        assert process()[0] > 2


class Layerdrop(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.linear, self.activation = nn.Linear(2, 2), activation

    def forward(self, x):
        for _ in range(1):
            if torch.rand([]) < 2:
                x = F.dropout(self.activation(self.linear(x)), 1e-12)
        return x


@pytest.fixture
def empty_cache():
    with torch.compiler.config.patch(cache_key_tag=uuid.uuid4().hex):
        yield


def test_inductor_caches_a_conditional_by_the_code_of_its_arm(empty_cache):
    lookups = []
    for activation in (torch.sin, torch.sin, torch.cos):
        torch.compiler.reset()
        counters.clear()
        model = Layerdrop(activation)
        results = [call(ARGS[0]) for call in (transpile.compile(model), model)]
        gradients = [torch.autograd.grad(one.sum(), model.linear.weight) for one in results]
        torch.testing.assert_close(*zip(results, gradients, strict=True))
        lookups.append(counters["aot_autograd"]["autograd_cache_hit"])
    assert lookups == [0, 1, 0]
