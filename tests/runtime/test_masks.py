"""Masked rows run on all rows, and those that are not chosen reach no value and no gradient."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from support.programs import assert_kept, assert_one_graph, compare, rewritten
from torch import nn
from torch.utils._pytree import tree_leaves

from transpile import runtime as rt

MASKS = [[True, False, True, True], [False] * 4, [True] * 4, [False, True, False, False]]


def calls_with(poison=math.nan, shape=(4,)):
    masks = list(map(torch.tensor, MASKS))
    rows = torch.linspace(0.5, 2, math.prod(shape)).view(shape)
    hidden = [~mask.view(-1, *[1] * (len(shape) - 1)) for mask in masks]
    return [
        (rows.masked_fill(gone, poison).requires_grad_(), mask)
        for mask, gone in zip(masks, hidden, strict=True)
    ]


def reduces(x: torch.Tensor, mask: torch.BoolTensor):
    rows = x[mask].log()
    return rows.sum(), rows.mean(), rows.prod(), rows.norm(), (rows > 0).any(), (rows > 0).all()


def spreads(x: torch.Tensor, mask: torch.BoolTensor):
    rows = x[mask].detach()
    return rows.var(), rows.std(unbiased=False), rows.logsumexp(0)


def takes_extremes(x: torch.Tensor, mask: torch.BoolTensor):
    return x[mask].max() - x[mask].amin()


def takes_extremes_if_any(x: torch.Tensor, mask: torch.BoolTensor):
    return x[mask].max() if mask.any() else x.new_zeros(())


def counts(x: torch.Tensor, mask: torch.BoolTensor):
    rows = x[mask]
    if rows.numel() == 0:
        return x.new_zeros(())
    return rows.sum() / len(rows) + rows.shape[0]


def writes_back(x: torch.Tensor, mask: torch.BoolTensor):
    y = torch.zeros_like(x)
    y[mask] = x[mask].sqrt()
    y[mask] += 1
    y[~mask] = (x * 0).nan_to_num().detach()[~mask] - 1
    return y


def narrows_twice(x: torch.Tensor, mask: torch.BoolTensor):
    rows = rt.lift(x)[mask]
    return rows[rows > 1].sum()


def has_one_item(x: torch.Tensor, mask: torch.BoolTensor):
    item, keep = x[0], mask[0] == 1
    y = torch.ones_like(item)
    y[keep] = 1 / item[keep]
    y[~keep & mask[1]] = 0.0
    return y


def selects(x: torch.Tensor, mask: torch.BoolTensor):
    return torch.masked_select(x, mask).exp().sum()


def divides_integers(x: torch.Tensor, mask: torch.BoolTensor):
    counts = mask.long() * 2
    return (7 // (counts[mask] - 1) + torch.arange(4)[counts[mask] + 1]).sum()


def shows_rows(x: torch.Tensor, mask: torch.BoolTensor):
    rows = x.detach()[mask]
    if (rows > 1.9).any():
        raise ValueError(f"too large: {rows}")
    return rows.sum()


def checks_labels(x: torch.Tensor, mask: torch.BoolTensor):
    seen = torch.unique(mask.long() * 3)
    if len(seen) > 1 and (seen > 2).any():
        raise ValueError(f"found {seen}")
    return mask * 2


@pytest.mark.parametrize(
    "program",
    [
        *(reduces, spreads, takes_extremes, takes_extremes_if_any, counts, writes_back),
        *(has_one_item, selects, divides_integers, shows_rows, checks_labels),
    ],
)
@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
def test_one_graph(program):
    assert_one_graph(program, calls_with())


def test_rows_can_be_narrowed_again():
    compiled = compare(narrows_twice, narrows_twice, calls_with())
    assert (compiled.breaks, compiled.most_graphs_in_a_call) == (0, 1)


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 5), nn.GELU(), nn.LayerNorm(5))
        self.scale = nn.Parameter(torch.tensor(2.0))

    def forward(self, x, mask: torch.BoolTensor):
        labels = torch.tensor([1, 0, 4, 2]).masked_fill(~mask, 99)
        logits = self.layers((x[mask] * self.scale).sqrt())
        return (
            F.cross_entropy(logits, labels[mask], reduction="sum"),
            logits.softmax(-1)[:, 0].sum(),
            (logits - logits.sum(0)).amax(1).sum(),
            F.mse_loss(x[mask], x[mask] * self.scale, reduction="sum"),
        )


def takes_mean_losses(x: torch.Tensor, mask: torch.BoolTensor):
    labels, odds = torch.tensor([1, 0, 2, 2]), x / 2
    return (
        F.cross_entropy(x[mask], labels[mask]),
        F.l1_loss(x[mask], odds[mask]),
        F.binary_cross_entropy(odds[mask] / 2, odds.detach()[mask]),
        x[mask].mean(0),
        x[mask, 1].sum(),
    )


def chooses_columns(x: torch.Tensor, mask: torch.BoolTensor):
    columns, y = x.T, torch.zeros(2, 3, 4)
    picked = rt.lift(columns)[:, mask].log()
    picked[picked > 0.5] = 0.5
    y[0, ..., mask] = picked - picked.mean(0)
    return y, picked.T.softmax(-1).sum(0), picked.sum(1), picked.numel() * y


def test_rows_in_another_dimension():
    compiled = compare(chooses_columns, chooses_columns, calls_with(shape=(4, 3)))
    assert (compiled.refusals, compiled.breaks, compiled.most_graphs_in_a_call) == ([], 0, 1)


@pytest.mark.parametrize("program", [Head, takes_mean_losses])
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_layers_and_losses(program, poison):
    assert_one_graph(program, calls_with(poison, (4, 3)))


@torch.inference_mode()
def infers(x: torch.Tensor, mask: torch.BoolTensor):
    y = x.clone()
    y[mask] = y[mask] * 2
    return y[mask].sum()


def test_inference_mode_inside_the_graph():
    assert_kept(infers, calls_with(), "inference_mode")


def test_inductor():
    assert_one_graph(reduces, calls_with(), backend="inductor")


def has_corners(x: torch.Tensor, mask: torch.BoolTensor):
    rows = x[mask]
    return (
        *(rows.std(), rows.std(unbiased=False), rows.var(0), rows.var(correction=0, keepdim=True)),
        *(rows.mean() == 1, rows.mean(0), rows.prod(0), rows.logsumexp(0), rows.norm(p=1)),
    )


def has_ties(x: torch.Tensor, mask: torch.BoolTensor):
    return x[mask].max(), x[mask].amin(0), x[mask].amax((0, 1), keepdim=True)


def takes_the_largest_size(x: torch.Tensor, mask: torch.BoolTensor):
    return x[mask].norm(p=math.inf)


@pytest.mark.parametrize("program", [has_corners, has_ties, takes_the_largest_size])
@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
def test_each_gradient_on_few_or_equal_rows(program):
    def observe(function, x, mask):
        try:
            results = tree_leaves(function(x, mask))
        except (IndexError, RuntimeError) as error:
            return {str(error): 0}
        tracked = (result.sum() for result in results if result.requires_grad)
        return results, [torch.autograd.grad(one, x, retain_graph=True) for one in tracked]

    torch._dynamo.reset()
    compiled = torch.compile(rewritten(program), backend="eager", fullgraph=True)
    tables = [torch.full((7, 2), value) for value in (0.0, 0.75, 1.0, -math.inf)]
    for x, count in itertools.product([*tables, torch.arange(14.0).view(7, 2) % 3], range(6)):
        call = x.requires_grad_(), torch.arange(7) < count
        expected = observe(program, *call)
        torch.testing.assert_close(observe(compiled, *call), expected, equal_nan=True)


def averages_many(x: torch.Tensor, mask: torch.BoolTensor):
    rows = x[mask]
    return rows.mean(), rows.std(), (rows / len(rows)).max() * 1e4, F.l1_loss(rows, rows / 2)


def test_sums_and_counts_beyond_float16():
    x = torch.linspace(1, 300, 80_000).half()
    assert_one_graph(averages_many, [(x, x > 9)], backend="inductor")


class Frequencies(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(4, 1, scale_grad_by_freq=True)

    def forward(self, ids):
        return self.table(ids[ids >= 0]).sum()


class Renormalises(Frequencies):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(4, 2, max_norm=0.01)

    def forward(self, ids):
        return self.table(ids[ids >= 0]).sum(), self.table.weight.detach() * 1


@pytest.mark.parametrize("program, reason", [(Frequencies, "counts"), (Renormalises, "may fail")])
def test_lookups_on_which_any_row_leaves_a_mark(program, reason):
    assert_kept(program, [(torch.tensor(ids),) for ids in ([1, -1, 2], [0, -1, 2])], reason)


def test_dynamic_shapes():
    calls = [(torch.rand(size) + 1, torch.arange(size) > 1) for size in (4, 5, 6)]
    assert len(assert_one_graph(writes_back, calls, dynamic=True).graphs) == 1


def through(function):
    def program(x, mask):
        return function(rt.lift(x.nan_to_num())[mask], x.nan_to_num(), mask)

    return program


def store_through_changed_mask(rows, x, mask):
    mask = mask.clone()
    rows = rt.lift(x)[mask]
    mask.copy_(mask.flip(0))
    x[mask] = rows
    return x


@pytest.mark.parametrize(
    "function, reason",
    [
        (lambda rows, x, mask: rows, "leave the graph"),
        (lambda rows, x, mask: rows.cumsum(0).sum(), "`cumsum`"),
        (lambda rows, x, mask: rows.softmax(0).sum(), "`softmax`"),
        (lambda rows, x, mask: rows[:1].sum(), "`getitem`"),
        (lambda rows, x, mask: rows.flip(0)[:, 0].sum(), "`flip`"),
        (lambda rows, x, mask: (rows @ rows.T).sum(), "masked rows"),
        (lambda rows, x, mask: rows.reshape(3, -1)[0].sum(), "`reshape`"),
        (lambda rows, x, mask: rows.T.softmax(1)[0].sum(), "`softmax`"),
        (lambda rows, x, mask: rows.squeeze().sum(-1).sum(), "`squeeze`"),
        (lambda rows, x, mask: torch.cat([rows, x]).sum(), "`cat`"),
        (lambda rows, x, mask: F.dropout(rows).sum(), "`dropout`"),
        (
            lambda rows, x, mask: (rows.sum() + rt.lift(x)[~mask]).sum()
            + rows.shape[0] * x[: len(rows)].sum(),
            "slice",
        ),
        (lambda rows, x, mask: (rows @ torch.ones(3, 10**7)[:, :5_000_000]).sum(), "too heavy"),
        (store_through_changed_mask, "another mask"),
    ],
)
def test_gets_its_break_back(function, reason):
    program = through(function)
    calls = [(x.detach(), mask) for x, mask in calls_with(shape=(4, 3))]
    assert_kept(program, calls, reason, new=program)
