"""Expert loops and tests for an empty selection, where a layer decides the sizes."""

import logging

import pytest
import torch
import torch.nn.functional as F
from support.living import Counting, assert_whole, compared, reasons
from support.torch_releases import fails_before, fails_from
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import transpile
from transpile.live.sizes import assumptions, empty_work


def routed(*choices):
    return [((torch.eye(3)[choice] + 0.1).requires_grad_(),) for choice in choices]


ROUTES = routed([0, 1, 2, 0], [0, 0, 2, 2], [1, 1, 1, 1], [2, 1, 1, 1])
COUNTS = routed([0, 0, 1, 0], [1, 2, 1, 1], [1, 0, 2, 2], [0, 0, 0, 0])
"""Of the rows that go to expert 0: three, none, one and all."""


@pytest.fixture
def eager_calls(caplog):
    caplog.set_level(logging.INFO, "transpile.fallback")
    return lambda: sum(record.name == "transpile.fallback" for record in caplog.records)


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(3, 3)
        nn.init.eye_(self.router.weight)
        nn.init.zeros_(self.router.bias)
        self.experts = nn.ModuleList(nn.Linear(3, 3) for _ in range(3))
        self.register_buffer("last", torch.zeros(4))

    def first(self, x):
        return (self.router(x)[:, 0] > 0.5).nonzero().flatten()


class HitExperts(Routed):
    def forward(self, x):
        self.router.to(torch.float32)
        share, choice = self.router(x).softmax(1).topk(1)
        masks, y = F.one_hot(choice, 3).permute(2, 1, 0), torch.zeros_like(x)
        for e in masks.sum((1, 2)).nonzero():
            slot, rows = torch.where(masks[e].squeeze(0))
            expert = getattr(self.experts, f"{e[0]}")
            y.index_add_(0, rows, F.dropout(expert(x[rows])) * share[rows, slot, None])
        return y


class PopularExperts(Routed):
    """An expert with one row is not in the list, and must not get that row."""

    def forward(self, x):
        choice, y = self.router(x).argmax(1), x.clone()
        for e in torch.where(choice.bincount(minlength=3) > 1)[0].tolist():
            y[choice == e] = self.experts[e](x[choice == e])
        return y


class SkippedExperts(Routed):
    def forward(self, x):
        choice, y = self.router(x).argmax(1), x.clone()
        for e, expert in enumerate(self.experts):
            mask = choice == e
            if not mask.any():
                continue
            y[mask] += F.dropout(expert(x[mask]))
        return y


class EarlyLoss(Routed):
    """With no rows, the gradient of `scaled` would be NaN, and that of the expert zero."""

    def forward(self, x):
        rows = self.first(x)
        scaled = self.experts[0](x) / (self.router(x)[:, 0] > 0.5).sum()
        if len(rows) == 0:
            return x.sum() * 0
        return scaled[rows].mean() * x.sum()


class Detections(Routed):
    def forward(self, x):
        boxes = x[self.first(x)]
        if not boxes.shape[0]:
            return x.new_zeros(0, 6), 0
        best = boxes[boxes[:, 1].argsort(stable=True)]
        return torch.cat([best, self.experts[0](best)], 1), len(boxes)


class Restart(Routed):
    def forward(self, x):
        if len(rows := self.first(x)) > 0:
            self.last[rows] = torch.rand(len(rows))
        return x * self.last[:, None] + torch.rand(())


class HardNegatives(Routed):
    def forward(self, x):
        positives = int((self.router(x)[:, 0] > 0.5).sum())
        worst = self.experts[0](x).flatten().topk(min(2 * positives, 5)).values
        return worst.sum() / (positives + 1e-3)


class SortedExperts(Routed):
    def forward(self, x):
        choice, parts, start = self.router(x).argmax(1), [], 0
        order = choice.argsort(stable=True)
        for expert, count in zip(self.experts, choice.bincount(minlength=3).tolist(), strict=True):
            parts.append(expert(x[order][start : start + count]))
            start += count
        return torch.cat(parts)[order.argsort()]


class LongPrefix(Routed):
    def forward(self, x):
        return self.experts[0](x)[: int(self.router(x)[:, 0].sum() * 3 - 2)].sum()


class Padded(Routed):
    def forward(self, x):
        rows, y = self.experts[0](x)[self.first(x)], x.new_zeros(2, 3)
        if (count := min(len(rows), 2)) > 0:
            y[:count] = rows[:count]
        return self.experts[1](y)


@pytest.mark.parametrize("program", [PopularExperts, SkippedExperts, SortedExperts])
def test_one_graph_serves_every_routing(program, eager_calls):
    assert len(assert_whole(program, ROUTES).graphs) == 1 and not eager_calls()


@fails_from((2, 16), "Inductor rejects the mask that dropout gives for no rows")
@fails_before((2, 13), "Dynamo cannot trace `Module.to`")
def test_experts_keep_the_random_stream_under_inductor(eager_calls):
    """torch leaves this frame in eager mode, and so draws as eager mode does."""
    expected, compiled = HitExperts(), HitExperts()
    compiled.load_state_dict(expected.state_dict())
    calls = expected, transpile.compile(compiled, fullgraph=True)
    for (x,) in ROUTES:
        found = []
        for model, call in zip((expected, compiled), calls, strict=True):
            torch.manual_seed(0)
            y, weights = call(x), list(model.parameters())
            found.append((y, torch.autograd.grad(y.sum(), weights, allow_unused=True)))
        torch.testing.assert_close(*found)
    assert not eager_calls()


@pytest.mark.parametrize("program", [EarlyLoss, Detections, Restart, HardNegatives, Padded])
def test_one_graph_serves_no_rows_and_one_row(program, eager_calls):
    backend = "aot_eager" if program is EarlyLoss else "eager"
    assert len(assert_whole(program, COUNTS, backend=backend).graphs) == 1 and not eager_calls()


class Squeezed(Routed):
    def forward(self, x):
        rows = self.first(x)
        if rows.numel() == 0:
            return None
        return x[rows.squeeze()] / x[rows].max()


def test_sizes_that_need_other_code_run_in_eager_mode(eager_calls):
    assert len(assert_whole(Squeezed, COUNTS, backend="eager").graphs) == 1
    assert eager_calls() == 2


def test_a_slice_that_is_clipped_or_counts_from_the_end_runs_in_eager_mode(eager_calls):
    assert len(assert_whole(LongPrefix, COUNTS).graphs) == 1
    assert eager_calls() == 2


class BalancedLoss(Routed):
    def forward(self, x):
        scores = self.router(x)[:, 0]
        positives = int((scores > 0.5).float().sum() + scores.sum() * 0)
        count = min(int((x.numel() - scores.sum()).item()), int(positives * 3.0))
        return self.experts[0](x).flatten().topk(count).values.sum() / (count + 1e-6)


def test_a_count_may_be_read_from_a_float_unless_that_is_nan(eager_calls):
    calls = [*COUNTS, (torch.full((4, 3), torch.nan, requires_grad=True),)]
    outcome = assert_whole(BalancedLoss, calls)
    assert "NaN" in str(outcome.calls[-1]["error"]) and eager_calls() == 1


def test_a_graph_that_misses_too_often_gets_its_breaks_back(eager_calls):
    compiled = transpile.compile(Squeezed(), backend=Counting())
    for _ in range(12):
        assert compiled(*COUNTS[1]) is None
    assert eager_calls() == 9 and assumptions.TOO_MANY_MISSES in reasons(compiled)


class Normalised(Routed):
    def forward(self, x):
        choice, y = self.router(x).argmax(1), x.clone()
        for e in choice.unique():
            (rows,) = torch.where(choice == e)
            y[rows] = x[rows] / x[rows].max()
        return y


class Decoding(Routed):
    def forward(self, x):
        choice, y = self.router(x[:1]).repeat(1, 4).argmax(1), x[:1].clone()
        for e in choice.unique():
            y[torch.where(choice == e)] *= 2
        return y


@pytest.mark.parametrize(
    ("program", "reason"), [(Normalised, "with no rows"), (Decoding, "run in vain")]
)
def test_a_loop_that_cannot_go_over_all_experts_keeps_its_break(program, reason):
    assert reason in reasons(compared(program, ROUTES[:1], "eager").compiled)


class Distances(Routed):
    def forward(self, x):
        loss = x.sum()
        if len(rows := self.first(x)) > 0:
            loss = loss + torch.pdist(x[rows]).sum()
        return loss


class Spread(Routed):
    def forward(self, x):
        return x[self.first(x)].std(0).sum()


@pytest.mark.parametrize("program", [Distances, Spread])
def test_a_backward_that_needs_rows_never_gets_too_few(program):
    compared(program, COUNTS[:3])


def without_rows(x):
    """Calls each operator that is listed as differentiable with no rows."""
    flat, rows = x.flatten(1), torch.zeros(0, dtype=torch.int64)
    names = "celu elu gelu glu hardsigmoid hardswish hardtanh leaky_relu logsigmoid mish softplus"
    yield from (getattr(F, name)(x) for name in names.split())
    along = "cumprod cumsum flip log_softmax logsumexp roll softmax"
    yield from (getattr(x, name)(1) for name in along.split())
    yield from (getattr(x, name)(1)[0] for name in ("max", "min", "sort", "topk"))
    yield from (pool(x, 2) for pool in (F.adaptive_avg_pool2d, F.avg_pool2d, F.max_pool2d))
    yield from (F.interpolate(x, 6, mode=mode) for mode in ("bilinear", "nearest"))
    yield from (x[rows], x.index_select(0, rows), x.gather(1, x.long()), x.masked_select(x > 0))
    yield from (x.tril(), x.triu(), F.threshold(x, 0, 0), F.prelu(x, torch.ones(1)))
    yield from (F.group_norm(x, 1), F.layer_norm(x, [4]), F.conv2d(x, torch.ones(1, 3, 1, 1)))
    yield from (F.grid_sample(x, x[..., :2], align_corners=True), torch.linalg.cross(x, x, dim=1))
    yield from (torch.cdist(flat, flat, p=1), flat.mv(torch.ones(48)))
    yield x[:, 0].baddbmm(x[:, 1], x[:, 2])


def test_the_listed_operators_are_differentiable_without_rows():
    seen = set()

    class Names(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen.add(operator.overloadpacket.__name__)
            return operator(*args, **(kwargs or {}))

    x = torch.zeros(0, 3, 4, 4, requires_grad=True)
    with Names():
        results = list(without_rows(x))
    assert empty_work.DIFFERENTIABLE_WITHOUT_ROWS - seen == set()
    for result in results:
        assert len(result) == 0
        assert torch.autograd.grad(result.sum(), x, retain_graph=True)[0].shape == x.shape
