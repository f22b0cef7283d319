"""The result of `transpile.compile` is used as that of `torch.compile` is."""

import copy
import gc
import logging
import pickle
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
import torch
from support.living import Counting, assert_equal_on, assert_whole, reasons, statuses
from support.programs import BOTH_SIGNS, BOTH_SIGNS_TRACKED, NEGATIVE, POSITIVE
from support.terminals import Terminal
from support.torch_releases import fails_before
from torch import nn

import transpile
from transpile.live import search_progress
from transpile.live.compiled import handlings_of


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 3)

    def forward(self, x):
        y = self.linear(x)
        if self.training and y.abs().max() > 1:
            y = y / 2
        if x.sum() > 0:
            y = y.tanh()
        return y


def branch(x):
    return x + 1 if x.sum() > 0 else x - 1


def reshaped(x):
    if x.sum() > 0:
        x = x[:2]
    return x


@pytest.mark.parametrize("options", [{"fullgraph": True}, {"dynamic": True}])
def test_options_go_to_torch(options):
    assert_whole(Net, BOTH_SIGNS_TRACKED, **options)


def test_inductor_is_the_default():
    with torch.no_grad():
        assert_equal_on(BOTH_SIGNS, transpile.compile(branch, fullgraph=True), branch)
    assert torch._dynamo.utils.counters["inductor"]


def test_fullgraph_says_why_a_break_stays(without_prologue):
    code = reshaped.__code__
    compiled = transpile.compile(reshaped, backend="eager", fullgraph=True)
    with pytest.raises(torch._dynamo.exc.Unsupported) as raised:
        compiled(POSITIVE)
    assert "shape" in str(raised.value)
    assert reshaped.__code__ is code


def test_as_a_decorator_of_functions_and_methods():
    backend = Counting()

    class Owner:
        @transpile.compile(backend=backend)
        def method(self, x):
            """Kept."""
            return x.sin() if x.sum() > 0 else x.cos()

    assert Owner.method.__doc__ == "Kept."
    assert backend.runs_in(Owner().method, POSITIVE) == 1
    torch.testing.assert_close(Owner().method(NEGATIVE), NEGATIVE.cos())
    transpile.undo(Owner.method)


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="not int"):
        transpile.compile(3)
    with pytest.raises(TypeError, match="fulgraph"):
        transpile.compile(branch, fulgraph=True)
    with pytest.raises(ValueError, match="no-such-rule"):
        transpile.compile(branch, enable=["no-such-rule"])
    with pytest.raises(TypeError, match="not a result of transpile.compile"):
        transpile.undo(branch)


def test_disabled_it_changes_nothing():
    assert transpile.compile(branch, disable=True) is branch


def test_state_dict_has_the_keys_of_torchs():
    model = Net()
    compiled = transpile.compile(model, backend="eager")
    compiled(POSITIVE)
    compiled.load_state_dict(saved := torch.compile(Net(), backend="eager").state_dict())
    assert list(compiled.state_dict()) == list(saved)
    assert torch.equal(model.linear.weight, saved["_orig_mod.linear.weight"])
    assert list(model.state_dict()) == ["linear.weight", "linear.bias"]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_has_its_own_weights(clone):
    model = Net()
    compiled = transpile.compile(model, backend="eager", fullgraph=True)
    before, twin = compiled(POSITIVE), clone(compiled)
    nn.init.zeros_(model.linear.weight)
    torch.testing.assert_close(twin(POSITIVE), before)
    transpile.undo(twin)


def test_training_and_evaluation_in_turn():
    model, backend = Net(), Counting()
    twin, compiled = copy.deepcopy(model), transpile.compile(model, backend=backend)
    for subject in (twin, compiled):
        optimizer = torch.optim.SGD(subject.parameters(), 0.1)
        for (x,) in BOTH_SIGNS:
            subject.train()(x).square().sum().backward()
            optimizer.step()
            with torch.no_grad():
                subject.eval()(x)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    assert (backend.compiled, backend.runs) == (2, 6)


def test_threads_may_make_the_first_call_together():
    model, backend, barrier = Net(), Counting(), Barrier(4)
    inputs = [POSITIVE, NEGATIVE] * 2
    expected, compiled = [model(x) for x in inputs], transpile.compile(model, backend=backend)

    def work(x):
        barrier.wait()
        return compiled(x)

    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(work, inputs)), expected)
    assert backend.runs == 4


def test_undo_restores_the_code_when_the_last_user_is_undone():
    code, backends = Net.forward.__code__, (Counting(), Counting())
    first, second = (transpile.compile(Net(), backend=backend) for backend in backends)
    before = first(POSITIVE)
    second(POSITIVE)
    transpile.undo(second)
    assert Net.forward.__code__ is not code and backends[0].runs_in(first, POSITIVE) == 1
    transpile.undo(first)
    assert Net.forward.__code__ is code and backends[0].runs_in(first, POSITIVE) > 1
    torch.testing.assert_close(first(POSITIVE), before)


@pytest.mark.parametrize("inner", ["torch", "transpile"])
@pytest.mark.parametrize("subject", [Net, lambda: branch])
def test_what_is_compiled_already(inner, subject):
    model, backend = subject(), Counting()
    once = {"torch": torch, "transpile": transpile}[inner].compile(model, backend="eager")
    for compiled in (once, lambda x: once(x) * 2):
        assert backend.runs_in(transpile.compile(compiled, backend=backend), POSITIVE) == 1


@fails_before((2, 12), "torch compiles a function that is disabled without recursion")
def test_a_function_that_is_disabled_stays_so():
    @torch.compiler.disable(recursive=False)
    def outer(x):
        assert not torch.compiler.is_compiling()
        return branch(x)

    backend = Counting()
    compiled = transpile.compile(outer, backend=backend)
    compiled(POSITIVE)
    assert backend.runs_in(compiled, POSITIVE) == 1


def without_selects(graph, inputs):
    if "where" in graph.code:
        raise NotImplementedError("no selects here")
    return graph


def test_a_backend_that_rejects_a_select_gets_the_read_decided_ahead():
    compiled = transpile.compile(branch, backend=without_selects)
    assert_equal_on(BOTH_SIGNS, compiled, branch)
    assert [one.repair for one in handlings_of(compiled).values()] == ["ahead"]


def test_a_backend_that_rejects_the_repair_gets_the_original(without_prologue):
    code, compiled = branch.__code__, transpile.compile(branch, backend=without_selects)
    assert_equal_on(BOTH_SIGNS, compiled, branch)
    assert statuses(compiled) == ["kept"] and "no selects here" in reasons(compiled)
    assert branch.__code__ is code


def test_bad_input_on_the_first_calls_costs_nothing_later():
    backend = Counting()
    compiled = transpile.compile(Net(), backend=backend)
    for _ in range(2):
        with pytest.raises(RuntimeError):
            compiled(torch.ones(5))
    assert backend.runs_in(compiled, POSITIVE) == 1


class Reshaping(nn.Linear):
    def forward(self, x):
        return reshaped(super().forward(x))


def test_what_became_of_each_break_is_logged(caplog):
    with caplog.at_level(logging.INFO, "transpile.compile"):
        for function in (branch, Reshaping(3, 3, bias=False)):
            transpile.compile(function, backend="eager")(POSITIVE)
    repaired, kept = (r.message for r in caplog.records if r.name == "transpile.compile")
    assert repaired == f"{__file__}:{branch.__code__.co_firstlineno + 1} is repaired"
    assert kept.endswith(
        "keeps its graph break: the arms differ in the shape of the result. It is not decided"
        " ahead of the graph, since it depends on the weight `self.weight`"
    )


def test_a_model_is_freed_with_its_compiled_form(monkeypatch):
    monkeypatch.undo()
    model = Net()
    compiled, alive = transpile.compile(model, backend="eager"), weakref.ref(model.linear.weight)
    compiled(POSITIVE)
    transpile.undo(compiled)
    del model, compiled
    gc.collect()
    assert alive() is None


def reshaped_in_a_loop(x):
    for _ in range(2):
        if x.sum() > 0:
            x = x * 2
        x = x.view(-1, 3)
    return x


def test_bad_input_raises_the_models_error_and_costs_no_repair():
    backend = Counting()
    compiled = transpile.compile(reshaped_in_a_loop, backend=backend)
    compiled(POSITIVE)
    with pytest.raises(RuntimeError) as raised:
        compiled(torch.ones(4))
    assert type(raised.value) is RuntimeError
    assert [backend.runs_in(compiled, torch.ones(6)) for _ in range(2)][-1] == 1
    assert statuses(compiled) == ["repaired"]


@pytest.mark.parametrize(
    "streams, seconds, is_shown",
    [
        (["stderr", "__stderr__"], 0, True),
        (["stderr", "__stderr__"], 1e9, False),
        (["stderr"], 0, False),
    ],
)
def test_a_slow_search_shows_its_progress_on_a_terminal(monkeypatch, streams, seconds, is_shown):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(search_progress, "QUIET_SECONDS", seconds)
    terminal = Terminal()
    for name in streams:
        monkeypatch.setattr(sys, name, terminal)
    transpile.compile(lambda x: branch(x), backend="eager")(POSITIVE)
    steps = "repairing graph breaks, trace 2", "compiling the graph"
    shown = "".join(f"\rtranspile: {step}\x1b[K" for step in steps) + "\r\x1b[K"
    assert terminal.getvalue() == (shown if is_shown else "")
