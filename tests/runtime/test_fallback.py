"""When an operator of a joined graph raises, the program is left as eager mode leaves it."""

import random

import pytest
import torch
from support.programs import BOTH_SIGNS, assert_kept, assert_one_graph, compare, rewritten
from torch import nn

from transpile.runtime._private import releases

X = torch.tensor([[1.0, 2.0], [3.0, 5.0]])
GOOD, BAD = torch.tensor([0, 1]), torch.tensor([0, 5])
CALLS = [(X, GOOD), (X, BAD), (X, GOOD)]


class Counts(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.table = nn.BatchNorm1d(2), nn.Embedding(3, 2)
        self.seen = {"sum": torch.zeros(())}

    def forward(self, x, ids):
        self.seen["sum"] = x.sum() * ids.sum()
        x = nn.functional.dropout(self.norm(x))
        print("before", x.shape[0])
        if ids.min() < 0:
            ids = ids.abs()
        with torch.no_grad():
            rows = self.table(ids)
        print("after")
        self.last = rows
        return x + rows


def test_state_and_messages_from_before_the_error_are_kept_once():
    compiled = compare(Counts, rewritten(Counts), CALLS)
    assert (compiled.breaks, compiled.most_graphs_in_a_call) == (0, 1)


class Normalises(Counts):
    def forward(self, x, ids):
        x = self.norm(x)
        if ids.min() < 0:
            ids = ids.abs()
        return x + self.table(ids)


def test_inductor_leaves_eager_modes_error_and_statistics():
    assert_one_graph(Normalises, CALLS, backend="inductor")


def looks_up_after_a_loop(x, table, ids):
    for _ in range(2):
        if x.sum() > 100:
            x = x / 2
    return nn.functional.embedding(ids, table) * 2 + x


def test_a_bad_index_in_a_frame_that_torch_leaves_eager_does_not_end_the_process():
    torch._dynamo.reset()
    call = torch.compile(rewritten(looks_up_after_a_loop), options={"cpp.threads": 2})
    with pytest.raises(IndexError):
        call(torch.zeros(1), torch.zeros(3, 256), torch.full((4096,), 3))


def catches_after_a_site(x, ids):
    if ids.min() < 0:
        x = x * 2
    try:
        return x[ids]
    except IndexError:
        return x


def test_an_except_after_a_site_sees_the_error():
    compiled = compare(catches_after_a_site, rewritten(catches_after_a_site), CALLS)
    assert (compiled.breaks, compiled.most_graphs_in_a_call) == (0, 1)


def counting():
    calls = 0

    def look_up(x, /, *rest, scale=2, **named):
        nonlocal calls
        calls += 1
        if x.sum() > 0:
            x = x * scale
        return x[rest[0]] + named["shift"]

    return look_up, lambda: calls


def test_the_frame_runs_again_with_its_own_arguments_and_cells():
    torch._dynamo.reset()
    look_up, count = rewritten(counting)()
    with pytest.raises(IndexError):
        torch.compile(look_up, backend="aot_eager", fullgraph=True)(X, BAD, scale=3, shift=1)
    assert count() == 1


class Resumes(Counts):
    def forward(self, x, ids):
        x = x + 1
        torch._dynamo.graph_break()
        self.last = x
        if ids.min() < 0:
            ids = ids.abs()
        return x + self.table(ids)


def test_a_frame_that_resumes_after_a_break_falls_back_too():
    torch._dynamo.reset()
    model = rewritten(Resumes)()
    with pytest.raises(IndexError):
        torch.compile(model, backend="aot_eager")(X, BAD)
    assert model.last.equal(X + 1)


def factorises(a):
    for _ in range(2):
        if a.abs().max() > 100:
            a = a / 100
    try:
        return torch.linalg.cholesky(a)
    except RuntimeError:
        return torch.zeros_like(a)


def test_an_except_in_a_frame_that_torch_leaves_eager_keeps_the_break():
    assert_kept(factorises, [(torch.eye(2),), (-torch.eye(2),)], "an `except` would no longer see")


class DrawsInPython(Counts):
    def forward(self, x, ids):
        self.last = x * random.uniform(1, 1)
        if ids.min() < 0:
            ids = ids.abs()
        return self.table(ids)


def test_a_graph_that_cannot_be_undone_keeps_its_break():
    assert_kept(DrawsInPython, CALLS, "state would be lost if `embedding` raised")


class BuildsAModule(Counts):
    def forward(self, x, ids):
        self.last = nn.ReLU()(x)
        if ids.min() < 0:
            ids = ids.abs()
        return self.table(ids)


def test_building_a_module_does_not_keep_a_graph_from_being_undone():
    assert_one_graph(BuildsAModule, CALLS)


def has_no_cause(x, ids):
    if ids.min() < 0:
        x = x * 2
    return x[ids]


def test_a_graph_without_state_does_not_run_twice():
    torch._dynamo.reset()
    with pytest.raises(IndexError) as raised:
        torch.compile(rewritten(has_no_cause), backend="eager")(X, BAD)
    assert any("eval_with_key" in str(entry.path) for entry in raised.traceback)


def factorises_after_a_loop(x):
    for _ in range(2):
        if x.max() > 4:
            break
        x = x * 2
    return torch.linalg.cholesky(x.diag())


def test_a_failed_factorisation_in_an_eager_frame_raises_under_inductor():
    program = factorises_after_a_loop
    run = compare(program, rewritten(program), BOTH_SIGNS, backend="inductor")
    assert run.calls[1]["error"][0] == "_LinAlgError"
    assert bool(run.breaks) != releases.KEEPS_LINALG_ERRORS


def samples_twice_after_a_loop(x):
    for _ in range(2):
        if x.max() > 4:
            break
        x = x * 2
    return torch.multinomial(x.exp(), 2), torch.multinomial(x.abs() + 1, 2)


def test_two_samples_in_an_eager_frame_compile_under_inductor():
    assert_one_graph(samples_twice_after_a_loop, BOTH_SIGNS, backend="inductor")
