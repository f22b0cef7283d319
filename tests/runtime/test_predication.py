"""Arms that write in place, could fail or are heavy, and what a refusal costs."""

import pytest
import torch
import torch.nn.functional as F
from support.programs import (
    BOTH_SIGNS,
    BOTH_SIGNS_TRACKED,
    NEGATIVE,
    POSITIVE,
    as_if_from_layers,
    assert_kept,
    assert_one_graph,
    compare,
    rewritten,
    run,
    tracked,
)
from torch import nn

import transpile
from transpile.runtime._private.conditional import RUN_IF


def writes_in_one_arm(x: torch.Tensor):
    y = x * 2
    tail = y[1:]
    if x.sum() > 0:
        y[-1] = x[0].log()
        y.mul_(3)
    return y, tail * 1


def writes_in_both_arms(x: torch.Tensor):
    y = x * 2
    if x.min() > 0:
        y += x.log()
        z = y * 2
    else:
        z = y + 1
        y -= 1
    return y + z


def writes_in_nested_arms(x: torch.Tensor):
    y = x + 1
    if x.sum() > 0:
        y += 1
        if x.max() > 4:
            y += x.sqrt()
        y += y.sum()
    return y


def writes_or_rebinds(x: torch.Tensor):
    y = x + 1
    if x.sum() > 0:
        y += 1
    else:
        y = y * 2
    return y


def looks_up(x: torch.Tensor):
    ids, table = x.detach().long() * 2, torch.arange(14.0).view(7, 2) * x.sum()
    if ids.min() >= 0 and ids.max() < 7:
        picked = table[ids] + F.embedding(ids, table) + table.gather(0, ids[:, None])
        return (
            picked + table[ids.max()] + F.one_hot(ids, 7).sum() + F.nll_loss(table.T[:1], ids[:1])
        )
    return table[:3] * 1


def factorises(x: torch.Tensor):
    if x.min() > 0:
        return (torch.linalg.cholesky(x.diag()) + torch.linalg.inv(x.diag())).contiguous()
    return x.diag()


def divides(x: torch.Tensor):
    counts = x.detach().long()
    return x * (12 // counts + 7 % counts) if (counts != 0).all() else x * 1


@pytest.mark.parametrize(
    "program",
    [
        *(writes_in_one_arm, writes_in_both_arms, writes_in_nested_arms, writes_or_rebinds),
        *(looks_up, factorises, divides),
    ],
)
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_one_graph(program, backend):
    assert_one_graph(program, [*BOTH_SIGNS_TRACKED, (tracked(2.0, 4.0, 6.0),)], backend=backend)


class Updates(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(3))
        self.norm = nn.BatchNorm1d(1)
        self.register_buffer("skipped", torch.tensor(0))

    @torch.no_grad()
    def forward(self, x):
        if x.sum() > 0:
            self.weight.data.sub_(self.norm(x[:, None])[:, 0])
            if x.max() > 4:
                raise ValueError("too large")
            x.mul_(2)
        else:
            self.skipped += 1
        return self.weight + x


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_state_is_written_by_the_taken_arm_alone(backend):
    assert_one_graph(Updates, [*BOTH_SIGNS, (NEGATIVE * 2,)], backend=backend)


def uses_another_view(x: torch.Tensor):
    y = x * 2
    tail = y[1:]
    z = tail * 0
    if x.sum() > 0:
        y.add_(1)
        z = tail * 2
    return y, z


def overwrites_what_a_gradient_needs(x: torch.Tensor):
    scale = torch.ones(3)
    y = x * scale
    if x.sum() > 100:
        scale.add_(1)
    return y + scale


def overwrites_what_an_earlier_graph_saved(x: torch.Tensor):
    y = x.sigmoid()
    torch._dynamo.graph_break()
    if y.isnan().any():
        y.nan_to_num_()
    return y * 2


def indexes_by_a_list(x: torch.Tensor):
    return x[[0, 5]] if x.sum() > 100 else x[[0, -3]]


@pytest.mark.parametrize(
    "program, reason",
    [
        (indexes_by_a_list, "may fail"),
        (uses_another_view, "another view"),
        (overwrites_what_a_gradient_needs, "earlier gradient"),
    ],
)
def test_refused_writes(program, reason):
    assert_kept(program, BOTH_SIGNS_TRACKED, reason)


def test_what_an_earlier_graph_saved_is_written_only_by_the_taken_arm():
    program = overwrites_what_an_earlier_graph_saved
    assert not compare(program, rewritten(program), BOTH_SIGNS_TRACKED).refusals


class Heavy(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(512, 512)

    @torch.no_grad()
    def forward(self, x):
        return self.branch(x) + 1


class HeavyWithoutGradients(Heavy):
    def branch(self, x):
        rows = x.sum().repeat(256, 512) / 10
        if x.sum() > 0:
            rows = self.layer(rows).relu()
        return rows.mean(0)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_heavy_arm_runs_only_when_taken(backend, without_prologue):
    (graph,) = assert_one_graph(HeavyWithoutGradients, BOTH_SIGNS, backend=backend).graphs
    targets = [node.target for node in graph.graph.nodes]
    assert RUN_IF in targets and F.linear not in targets


class HeavyAtTheTop(HeavyWithoutGradients):
    forward = HeavyWithoutGradients.branch


@pytest.mark.parametrize("compiler", [torch.compile, transpile.compile])
def test_a_heavy_arm_keeps_a_break_that_splits_only_one_function(compiler):
    new = rewritten(HeavyAtTheTop) if compiler is torch.compile else HeavyAtTheTop
    with as_if_from_layers():
        compiled = compare(HeavyAtTheTop, new, BOTH_SIGNS, compiler=compiler)
        whole = compare(HeavyAtTheTop, new, BOTH_SIGNS, compiler=compiler, fullgraph=True)
    assert "splits only one function" in compiled.refusals[0]
    assert (compiled.most_graphs_in_a_call, whole.most_graphs_in_a_call) == (2, 1)


class HeavyWithStatistics(Heavy):
    def __init__(self):
        super().__init__()
        self.last = torch.zeros(3)

    def branch(self, x):
        rows = x.sum().repeat(256, 512) / 10
        if x.sum() > 0:
            low = x - 2
            low.clamp_(min=0)
            self.last = low
            rows = self.layer(rows)
        return rows.mean(0)


def test_a_heavy_arm_keeps_its_own_writes(without_prologue):
    assert_one_graph(HeavyWithStatistics, BOTH_SIGNS)


class InitialisesOnce(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.ones(3))

    def forward(self, x):
        if self.scale.sum() == 3:
            self.scale.copy_(x.detach() * 2)
        return x * self.scale


def test_two_calls_may_share_one_backward():
    compiled, x = torch.compile(rewritten(InitialisesOnce)(), backend="aot_eager"), tracked(
        1.0, 2.0, 3.0
    )
    (compiled(x) + compiled(x)).sum().backward()
    assert x.grad.tolist() == [4.0, 8.0, 12.0]


def long_arms_of_different_shapes(x: torch.Tensor):
    y = x * 2
    with torch.no_grad():
        if y.sum() > 0:
            z = y.sin().cos().exp().abs().sqrt().tanh().relu().add(1).mul(2)
            z = z[:2] + z[1:]
        else:
            z = y.cos().sin().exp().abs().sqrt().tanh().relu().add(1).mul(2)
            z = z * z
    return z + y.sum()


def reads_a_number_then_differs(x: torch.Tensor):
    y = x * 2
    z = y[:2].sin() if y.sum().item() > 0 else y.cos()
    return z + 1


def bump(tensor):
    tensor += 1


def gives_a_view_that_is_written_out_of_sight(x: torch.Tensor):
    base = x * 2
    y = base.view(3) if x.sum() > 0 else base[1:].cos()
    bump(base)
    return y * 1


@pytest.mark.parametrize(
    "program",
    [
        long_arms_of_different_shapes,
        reads_a_number_then_differs,
        gives_a_view_that_is_written_out_of_sight,
    ],
)
def test_a_refusal_costs_no_extra_graph(program):
    calls = [(NEGATIVE,), (POSITIVE,), (NEGATIVE * 2,)]
    ours, original = assert_kept(program, calls, ""), run(program, calls, "eager")
    assert ours.most_graphs_in_a_call == original.most_graphs_in_a_call == 2
    assert len(ours.graphs) <= len(original.graphs)
    assert "cos" in ours.graphs[1].code
