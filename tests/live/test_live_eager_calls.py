"""A package's bookkeeping runs outside the graph, and its other work does not."""

import pytest
import torch
from support.living import Counting, imported, reasons
from torch import nn

import transpile
from transpile.live.compiled import verdicts_of

pytestmark = pytest.mark.filterwarnings("ignore:Dynamo does not know how to trace")

LIBRARY = """
import inspect, os

class Base(torch.nn.Module):
    def log(self, value):
        self._store(value.detach() * 2)

    def log_if_marked(self, value):
        inspect.getfullargspec(self.forward)  # torch 2.13 crashes here, if `forward` is compiled.
        self._store(value.detach() * 2)

    def run(self, x):
        self._store(x)
        self._forward(x)

    def _forward(self, x):
        self.out = self.linear(x)

    @torch.compiler.disable
    def _store(self, value):
        self.logged.append(value)

class Meter:
    def __init__(self):
        self.count, self.seen = 0, []

    def add(self, value):
        self.count += 1
        self.seen.append(value.detach().abs())

    def add_and_rank(self, value):
        self.add(value)
        os.getpid()
        return torch.stack(self.seen).amax()

class Encoder(torch.nn.Linear):
    def forward(self, x):
        self.last = x = x.sin()
        os.getpid()
        return super().forward(x)

class Entering(type):
    def enter(self, x):
        os.getpid()

class Registry(metaclass=Entering):
    pass

def note(x):
    os.getpid()

def solve(x):
    os.getpid()
    return x.sin().cos()
"""


@pytest.fixture
def library(tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    return imported(folder / "shelf.py", LIBRARY, monkeypatch)


def logs(self, x):
    loss = self(x).square().mean()
    self.log(loss)
    self.log(x.amax() + loss)
    return loss


def crashes_dynamo(self, x):
    loss = self(x).square().mean()
    self.log_if_marked(loss)
    return loss


def counts_and_logs(self, x):
    loss = self(x).square().mean()
    self.meter.add(loss)
    self.log(loss)
    return loss


def uses_a_result(self, x):
    loss = self(x).square().mean()
    return loss / self.meter.add_and_rank(loss)


def logs_in_a_loop(self, x):
    out = self.linear(x).relu()  # Dynamo would not compile this by itself.
    for value in (out.amax(), out.amin()):
        self.log(value)
    return out.sum()


def goes_on_after_logging(self, x):
    h = self(x)
    self.log(h.mean())
    return self.linear(h).sum()


def model_of(library):
    class Model(library.Base):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.linear, self.meter, self.logged = nn.Linear(3, 3), library.Meter(), []

        def forward(self, x):
            h = self.linear(x)
            return h * 2 if h.sum() > 0 else h

    return Model()


@pytest.mark.parametrize(
    "step",
    [logs, crashes_dynamo, counts_and_logs, uses_a_result, logs_in_a_loop, goes_on_after_logging],
)
def test_only_the_models_work_is_in_graphs(step, library):
    eager, model, backend = model_of(library), model_of(library), Counting()
    model.forward = transpile.compile(model.forward, backend=backend)
    compiled = transpile.compile(step, backend=backend)
    for x in torch.randn(10, 2, 3):
        results = step(eager, x), compiled(model, x)
        torch.testing.assert_close(*results)
        sum(results).backward()
    state = ([one.logged, one.meter.seen, one.linear.weight.grad] for one in (model, eager))
    torch.testing.assert_close(*state)
    assert model.meter.count == eager.meter.count
    graphs = 2 if step is goes_on_after_logging else 1
    assert (backend.compiled, backend.runs) == (graphs, 10 * graphs)
    kept = [verdict for verdict in verdicts_of(compiled) if verdict.status == "kept"]
    assert {verdict.found.file for verdict in kept} == {__file__}
    assert all("into shelf runs outside the graph" in verdict.reason for verdict in kept)


@pytest.mark.parametrize("kind", ["weights", "large tensors", "no state", "no operator"])
def test_a_call_that_would_not_gain_is_left_to_dynamo(kind, library):
    callee = {
        "weights": library.Encoder(3, 3),
        "large tensors": library.Meter().add_and_rank,
        "no state": library.solve,
        "no operator": lambda x: [library.note(x), x.sin()],
    }[kind]
    x, backend = torch.ones(2**17 if kind == "large tensors" else 2, 3), Counting()
    compiled = transpile.compile(lambda x: callee(x.cos()), backend=backend)
    assert backend.runs_in(compiled, x) > 1
    assert "outside the graph" not in reasons(compiled)
    (kept,) = verdicts_of(compiled)
    assert "belongs to shelf, and needs no edit" in kept.advice
    assert "called from test_live_eager_calls.py" in kept.reason


def test_an_inherited_method_that_runs_the_model_is_compiled(library):
    def step(model, x):
        model.run(x)

    compiled = transpile.compile(step, backend=(backend := Counting()))
    assert backend.runs_in(compiled, model_of(library), torch.ones(3)) == 1


def test_no_verdict_reaches_another_compiled_object_or_outlasts_undo(library):
    model, x = model_of(library), torch.ones(3)
    compiled = transpile.compile(counts_and_logs, backend=(backend := Counting()))
    assert backend.runs_in(compiled, model, x) == 1
    alone = torch.compile(model.meter.add, backend=backend, fullgraph=True)
    assert backend.runs_in(alone, x) == 1
    transpile.undo(compiled)
    assert backend.runs_in(compiled, model, x) > 2


def compares_all_pairs(self, x):
    h = self(x)
    self.log(h.mean())
    return (h[:, None] - h).abs().mean()


def ranks(self, x):
    return self.library.Meter().add_and_rank(self(x))


@pytest.mark.parametrize("step", [compares_all_pairs, ranks])
def test_work_that_was_small_is_compiled_once_it_has_grown(step, library):
    model, compiled = model_of(library), transpile.compile(step, backend=(backend := Counting()))
    model.library, rows = library, 2**17 if step is ranks else 600
    small, large = (backend.runs_in(compiled, model, torch.ones(n, 3)) for n in (2, rows))
    assert small == 1 < large


def reaches_weights_through_a_dict(self, x):
    self.log(x.mean())
    return x @ self.table["weight"]


def reaches_weights_through_a_property(self, x):
    self.log(x.mean())
    return x @ self.hidden


@pytest.mark.parametrize(
    "step", [reaches_weights_through_a_dict, reaches_weights_through_a_property]
)
def test_weights_that_are_reached_indirectly_are_the_models_work(step, library):
    model, compiled = model_of(library), transpile.compile(step, backend=(backend := Counting()))
    model.table, type(model).hidden = {"weight": model.linear.weight}, property(weight_of)
    assert backend.runs_in(compiled, model, torch.ones(2, 3)) > 0


def weight_of(model):
    return model.linear.weight


def test_any_argument_may_follow_an_eager_call(library):
    def step(model, x):
        model.log(loss := model(x).sum())
        library.note(cyclic)
        library.Registry.enter(loss)
        return loss

    cyclic, model, x = {}, model_of(library), torch.ones(3)
    cyclic["root"] = cyclic
    assert transpile.compile(step, backend="eager")(model, x) == step(model, x)


def test_fullgraph_still_raises(library):
    with pytest.raises(torch._dynamo.exc.Unsupported, match="disable"):
        transpile.compile(logs, backend="eager", fullgraph=True)(model_of(library), torch.ones(3))


def test_an_error_of_an_eager_call_comes_as_in_eager_mode(library):
    model, compiled = model_of(library), transpile.compile(logs, backend="eager")
    compiled(model, torch.ones(3))
    model.logged = None
    with pytest.raises(AttributeError, match="append"):
        compiled(model, torch.ones(3))


def test_explain_names_the_programs_line(library):
    report = transpile.explain(logs, model_of(library), torch.ones(2, 3))
    text = " ".join(str(report).split())
    assert "self.log(loss) why: this call into shelf runs outside the graph" in text
    assert "what to do: nothing" in text and "also breaks: shelf.py:" in text
    assert "1 after, per call" in text
