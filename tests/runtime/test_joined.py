"""Rewritten source under plain torch.compile: what fails on a repair gets the original."""

import pytest
import torch
from support.programs import BOTH_SIGNS, NEGATIVE, POSITIVE, rewritten
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()


def branch(x):
    if x.sum() > 0:
        x = x.sin()
    return x * 2


def without_selects(graph, inputs):
    if "where" in graph.code:
        raise NotImplementedError("no selects here")
    return graph


def test_a_backend_that_fails_gets_the_breaks(caplog, without_prologue):
    caplog.set_level("INFO", "transpile.runtime")
    compiled = torch.compile(rewritten(branch), backend=without_selects)
    for (x,) in BOTH_SIGNS:
        torch.testing.assert_close(compiled(x), branch(x))
    assert "no selects here" in caplog.text


def test_a_failure_that_the_repair_did_not_cause_is_raised():
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match="division"):
        torch.compile(rewritten(branch), backend=lambda *_: 1 / 0)(POSITIVE)


def test_a_call_from_an_except_block_keeps_its_repair():
    graphs = []
    compiled = torch.compile(rewritten(branch), backend=lambda g, _: graphs.append(g) or g)
    try:
        raise KeyError
    except KeyError:
        compiled(POSITIVE)
    assert len(graphs) == 1


def test_a_backward_graph_that_fails_late_runs_and_is_then_replaced():
    forwards = []

    def forward(graph, inputs):
        forwards.append("where" in graph.code)
        return make_boxed_func(graph)

    def backward(graph, inputs):
        return make_boxed_func(without_selects(graph, inputs))

    backend = aot_autograd(fw_compiler=forward, bw_compiler=backward)
    compiled = torch.compile(rewritten(branch), backend=backend)
    for x in (POSITIVE, NEGATIVE):
        x = x.clone().requires_grad_()
        expected = torch.autograd.grad(branch(x).sum(), x)
        torch.testing.assert_close(torch.autograd.grad(compiled(x).sum(), x), expected)
    assert forwards[0] and not any(forwards[1:]) and forwards[1:]


class SparseRows(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(4, 1, sparse=True)

    def forward(self, ids):
        return self.table(ids[ids >= 0]).sum()


def test_masked_rows_of_a_sparse_embedding():
    model = rewritten(SparseRows)()
    torch.compile(model, backend="aot_eager")(torch.tensor([1, -1, 1, 0])).backward()
    assert model.table.weight.grad.to_dense().flatten().tolist() == [1, 2, 0, 0]


class Arms(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Tanh(), nn.Sigmoid()

    def forward(self, x):
        return self.up(x) if x.sum() > 0 else self.down(x)


def test_a_hook_that_is_added_later_runs():
    model = rewritten(Arms)()
    compiled = torch.compile(model, backend="eager")
    compiled(POSITIVE)
    model.down.register_forward_hook(lambda module, args, output: output + 5)
    torch.testing.assert_close(compiled(NEGATIVE), NEGATIVE.sigmoid() + 5)


def looks_up_in_a_loop(x: torch.Tensor, index: torch.Tensor):
    for _ in range(1):
        if x.sum() > 0:
            x = x + 1
    return x[index]


def test_a_graph_that_raises_on_every_call_gets_its_breaks_back(without_prologue):
    failures = []

    def fail(*_):
        failures.append(1)
        raise RuntimeError("a fault of the backend")

    compiled = torch.compile(
        rewritten(looks_up_in_a_loop), backend=lambda g, _: fail if "where" in g.code else g
    )
    for _ in range(20):
        torch.testing.assert_close(compiled(POSITIVE, torch.tensor([1])), POSITIVE[1:2] + 1)
    assert len(failures) == 16
