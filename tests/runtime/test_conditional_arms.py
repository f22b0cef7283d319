"""An arm that draws or is heavy runs only when it is taken, in forward and in backward."""

import pytest
import torch
import torch.nn.functional as F
from support.programs import BOTH_SIGNS, assert_same_calls, run
from support.torch_releases import fails_before
from torch import nn

import transpile

ROWS = [(torch.linspace(-1, n, 8).view(2, 4),) for n in range(8)]


def assert_whole(program, calls, backend="aot_eager", **options):
    with torch._inductor.config.patch(fallback_random=True):
        compiled = run(program, calls, backend, compiler=transpile.compile, **options)
    assert_same_calls(run(program, calls), compiled)
    assert (compiled.refusals, compiled.most_graphs_in_a_call) == ([], 1)
    transpile.undo(compiled.compiled)
    return compiled


class Layerdrop(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(4, 4), nn.Dropout()) for _ in range(3))

    def forward(self, x):
        for layer in self.layers:
            if torch.rand([]) < 0.5:
                continue
            x = x + layer(x).tanh()
        return x


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_layerdrop_with_dropout_is_one_graph_with_eager_modes_draws(backend):
    compiled = assert_whole(Layerdrop, ROWS, backend)
    assert len(compiled.graphs) == 1
    paths = {tuple(one is None for one in call["gradients"]) for call in compiled.calls}
    assert len(paths) > 3


class Attends(nn.Module):
    def __init__(self):
        super().__init__()
        self.shorten = nn.Conv1d(4, 4, 3, stride=2)

    def forward(self, x):
        x = self.shorten(x).mT.contiguous()
        bias = x.new_ones(1, x.shape[1]).expand(x.shape[1], -1)
        if torch.rand([]) < 0.7:
            x = F.scaled_dot_product_attention(x, x, x, bias, dropout_p=0.2)
        return x


def test_sizes_in_the_arm_may_be_expressions_of_symbols():
    calls = [(torch.linspace(-1, 1, 8 * n).view(2, 4, n).sin(),) for n in (7, 9, 12, 15)]
    assert len(assert_whole(Attends, calls).graphs) == 2


def test_a_rate_may_be_a_dynamic_float():
    assert_whole(Layerdrop, ROWS[:3], dynamic=True)


class UnderAutocast(Layerdrop):
    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            if torch.rand([]) < 0.5:
                x = x + self.layers[0](x)
        return x


class Nested(Layerdrop):
    def forward(self, x):
        x = self.layers[0](x)
        if x.sum() > -1:
            x = self.layers[1](x)
            x = self.layers[2](x) if torch.rand([]) < 0.5 else x + torch.randn_like(x)
        return x * torch.rand([])


class Checks(Layerdrop):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x):
        if torch.rand([]) < 0.6:
            x = self.layers[0](x)
            self.total += x.detach().sum(0)
            print("took", x.shape[0], (x == 0).sum().item())
            x = x * 2
        return x


class Checkpoints(Layerdrop):
    def forward(self, x):
        for layer in self.layers:
            if torch.rand([]) >= 0.5:
                x = x + torch.utils.checkpoint.checkpoint(layer, x, use_reentrant=False)
        return x


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_layerdrop_with_checkpointing(backend):
    assert_whole(Checkpoints, ROWS, backend)


def samples_where_it_can(x):
    x = x + torch.rand(()) / 9
    return x[torch.multinomial(x, 3)] if (x > 0.5).all() else x


def draws_for_nothing(x):
    if torch.rand(()) < 0.5:
        torch.randn(3)
    return x + torch.rand(3)


@pytest.mark.parametrize("program", [UnderAutocast, Nested, Checks])
def test_what_is_around_and_inside_the_arm(program):
    assert_whole(program, ROWS)


@pytest.mark.parametrize("program", [samples_where_it_can, draws_for_nothing])
def test_a_draw_is_made_exactly_when_its_arm_is_taken(program):
    assert_whole(program, BOTH_SIGNS * 2)


class Reports(Layerdrop):
    """The root of 0 has an infinite derivative, and only a report uses it."""

    def forward(self, x):
        spread = x.sum() * 0
        for layer in self.layers:
            if torch.rand([]) < 0.5:
                continue
            x = x + layer(x)
            spread = (x - x).square().sum().sqrt()
        return x, spread.detach()


def drops_for_nothing(x, y):
    if torch.rand(()) < 0.5:
        F.dropout(x * 2)
        y = y * 2
    return y + 1


def test_a_result_of_an_arm_that_nothing_differentiates_gets_no_gradient():
    assert_whole(Reports, ROWS)
    tracked = [(x.clone().requires_grad_(), x.clone().requires_grad_()) for (x,) in ROWS]
    assert_whole(drops_for_nothing, tracked)


def factorises(x):
    if torch.rand(()) < 0.9:
        x = torch.linalg.cholesky(x.diag()).sum(0) * torch.rand(3)
    return x


def looks_up(x):
    if torch.rand(()) < 0.9:
        x = x * F.one_hot(x.long(), 4).sum(1) * torch.rand(3)
    return x


@pytest.mark.parametrize(
    "program",
    [
        pytest.param(factorises, marks=fails_before((2, 13), "AOTAutograd drops the check")),
        pytest.param(looks_up, marks=fails_before((2, 12), "a compiled `one_hot` has no check")),
    ],
)
def test_an_arm_that_is_taken_still_raises(program):
    compiled = run(program, BOTH_SIGNS, "aot_eager", compiler=transpile.compile)
    assert compiled.calls[1]["error"][0] == run(program, BOTH_SIGNS).calls[1]["error"][0]


class Penalises(Layerdrop):
    def forward(self, x):
        h = x = x.detach().requires_grad_()
        for layer in self.layers[:2]:
            if torch.rand([]) < 0.9:
                h = h + layer(h).tanh()
        (slope,) = torch.autograd.grad(h.sum(), x, create_graph=True)
        return slope.square()


def test_a_gradient_penalty_in_forward_keeps_its_second_derivative():
    compiled = run(Penalises, ROWS[:2], "aot_eager", compiler=transpile.compile)
    assert_same_calls(run(Penalises, ROWS[:2]), compiled)


class Cache:
    def __init__(self):
        self.keys = None


class FillsACache(Layerdrop):
    def forward(self, x):
        caches, unused = [Cache() for _ in self.layers], Cache()
        for layer, cache in zip(self.layers, caches, strict=True):
            if torch.rand([]) < 0.5:
                cache.keys = layer(x)
                cache.dtype = unused.keys = x.dtype
                x = x + cache.keys.tanh()
        return x, caches


def test_an_arm_fills_an_object_that_the_call_makes_and_returns():
    def states(compiler):
        torch.manual_seed(0)
        call = compiler(model := FillsACache())
        for (x,) in ROWS:
            model.zero_grad()
            x, caches = call(x.clone().requires_grad_())
            sum((one.keys.sum() for one in caches if one.keys is not None), x.sum()).backward()
            yield [[one.keys, torch.tensor(hasattr(one, "dtype"))] for one in caches]
            yield [weight.grad for weight in model.parameters()]

    compiled = states(lambda model: transpile.compile(model, backend="aot_eager", fullgraph=True))
    torch.testing.assert_close(list(compiled), list(states(lambda model: model)))


class ReadsAfterACheckpoint(Layerdrop):
    def forward(self, x):
        cache = Cache()
        if torch.rand([]) < 0.5:
            cache.keys = x * 2
        x = torch.utils.checkpoint.checkpoint(torch.sin, x, use_reentrant=False)
        return x if cache.keys is None else x + cache.keys


def test_a_store_that_later_code_reads_is_not_deferred():
    compiled = run(ReadsAfterACheckpoint, ROWS, "aot_eager", compiler=transpile.compile)
    assert_same_calls(run(ReadsAfterACheckpoint, ROWS), compiled)


class Heavy(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(512, 512)

    def forward(self, x):
        return self.branch(x) + 1

    def branch(self, x):
        rows = (x.sum() + torch.rand(())).repeat(256, 512) / 10
        if rows[0, 0] > 0:
            rows = self.layer(rows).tanh()
        return rows.mean(0)[:3]


def test_a_heavy_arm_costs_eager_modes_work_with_gradients_too():
    def products(call, x):
        with torch.profiler.profile() as profile:
            call(x.clone().requires_grad_()).sum().backward()
        return sum(event.name in ("aten::mm", "aten::addmm") for event in profile.events())

    assert_whole(Heavy, BOTH_SIGNS)
    compiled = transpile.compile(model := Heavy(), backend="aot_eager")
    products(compiled, BOTH_SIGNS[0][0])
    assert [products(compiled, x) for (x,) in BOTH_SIGNS[:2]] == [3, 0]
    assert products(model, BOTH_SIGNS[0][0]) == 3


def weighs_by_a_constant(x):
    if torch.rand([]) < 0.5:
        x = F.dropout(x) * torch.tensor([[1.0, 2, 3, 4], [5, 6, 7, 8]])
    return x.sin()


def test_inductor_loads_a_constant_of_an_arm():
    assert_whole(weighs_by_a_constant, ROWS[:4], "inductor")


def inverts(x):
    if torch.rand([]) < 0.5:
        x = (F.dropout(x) @ x.T + 9 * torch.eye(2)).inverse() @ x
    return x.sin()


@fails_before((2, 13), "AOTAutograd drops the check")
def test_an_arm_with_a_check_of_torchs_keeps_its_break():
    compiled = run(inverts, ROWS[:4], "aot_eager", compiler=transpile.compile)
    assert_same_calls(run(inverts, ROWS[:4]), compiled)
    assert "a check or a message must run in the middle of it" in compiled.refusals[0]
    transpile.undo(compiled.compiled)


def biases_a_part(x, bias):
    if torch.rand([]) < 0.9:
        x = F.dropout(torch.cat([x[0], bias]).sin())[2:6] * x
    return x.sin()


def test_a_gradient_of_an_arm_may_be_a_slice_of_another(caplog):
    calls = [(x.clone().requires_grad_(), torch.ones(4, requires_grad=True)) for (x,) in ROWS[:4]]
    assert_whole(biases_a_part, calls, "inductor")
    assert "runs uncompiled" not in caplog.text
