"""Programs with each kind of repair, and calls that must work or raise."""

import inspect
import itertools
from dataclasses import dataclass, field

import pytest
import torch
from support.data_dependent import Experts, Packed, aligns, built
from support.programs import NEGATIVE, POSITIVE
from torch import nn

import transpile
from transpile.runtime._private.supported import RELEASE

X = torch.linspace(-2, 3, 24).sin().view(2, 12) + 0.3


def expect_limit_of_release(program):
    if RELEASE < (2, 12) and "_check_tensor_all" in inspect.getsource(program):
        pytest.xfail("torch cannot decompose it")


@dataclass
class Case:
    program: object
    valid: list
    """The first is the example."""
    invalid: list = field(default_factory=list)
    options: dict = field(default_factory=dict)

    def __str__(self):
        return "-".join([self.program.__name__, *self.options])

    def exported(self):
        expect_limit_of_release(self.program)
        model = built(self.program).eval()
        return model, transpile.export(model, self.valid[0], **self.options)


def guarded(x):
    if (x <= 0).any():
        raise ValueError("not positive")
    return x.log()


def guarded_in_a_cond(x):
    if x.sum() > 0:
        if x.min() < 0:
            raise ValueError("mixed signs")
        return x[:2].sqrt()
    return x * 2


def checks_a_count(x, mask):
    torch._check(x[:, mask].shape[1] == 3)
    torch._check_tensor_all(x < 10)
    return x * mask, x > 0


def stops_when_small(x):
    for _ in range(4):
        if x.abs().max() < 0.8:
            break
        x = x / 2
    return x


def doubles_until_large(x):
    if not x.any():
        raise ValueError("it would never end")
    while x.abs().sum() < 20:
        x = x * 2
    return x


def divides(x, counts):
    if (counts == 0).any():
        raise ValueError("no items")
    return x[:, 0] * (12 % counts)


def strides(x):
    return (x[:, ::2] if x.sum() > 0 else x) * 2


def strides_long_inputs(x, lengths):
    x = x[:, : int(lengths.max())]
    return (x[:, ::2] if lengths.max() > 6 else x).flatten().cumsum(0)


def pools_each_sample(x, lengths):
    return torch.stack([row[:length].sum() for row, length in zip(x, lengths, strict=True)])


def stores_columns(x, mask):
    y = x * torch.div(x.shape[1], 5, rounding_mode="trunc")
    y[:, mask] = x[:, mask].flip(0)
    y[:, ~mask] = x[:, :1]
    return y + 1


def returns_stored_columns(x, mask):
    y = x * 2
    y[:, mask] = 0
    y.view(2, 6, 2)[:, mask[::2]] = x[0, :1]
    return y


def checks_a_narrow_result(x):
    if (x <= 0).any():
        raise ValueError("not positive")
    return (x * 9).to(torch.int8)


def loops_over_a_selection(x, mask):
    return torch.stack([x[:, row] for row in mask.nonzero()])


def groups_by_kind(x, kinds):
    runs = itertools.groupby(kinds.tolist())
    return torch.stack([x * kind + len(list(run)) for kind, run in runs])


def widens_long_selections(x, mask):
    rows = x[:, mask]
    return rows.double() if len(rows.T) > 2 else rows


class PackedLSTM(Packed):
    def __init__(self):
        super().__init__(nn.LSTM(4, 3, bidirectional=True))


def with_x(*rows, x=X):
    return [(x, torch.tensor(row)) for row in rows]


def first(*counts):
    return [(X, torch.arange(12) < count) for count in counts]


SIGNS, ROWS, FRAMES = [(POSITIVE,), (NEGATIVE,)], X.view(6, 4), X.view(3, 2, 4)
LENGTH = {"dynamic_shapes": (({1: torch.export.Dim("length", min=4)},),)}
LABELS = torch.tensor([[1, 2], [3, 0]])
CASES = [
    Case(guarded, SIGNS[:1], SIGNS[1:]),
    Case(guarded, SIGNS[:1], SIGNS[1:], {"strict": True}),
    Case(guarded, SIGNS[:1], SIGNS[1:], {"pipeline": transpile.graph.Pipeline(freeze=True)}),
    Case(guarded_in_a_cond, SIGNS, [(torch.tensor([9.0, -1.0, 1.0]),)]),
    Case(checks_a_count, first(3), [*first(2, 4), (X + 10, first(3)[0][1])]),
    Case(stops_when_small, [(POSITIVE * scale,) for scale in (1, 0.1, 100)]),
    Case(doubles_until_large, [*SIGNS, (POSITIVE * 9,)], [(POSITIVE * 0,)]),
    Case(divides, with_x([1, 2], [-5, 3]), with_x([1, 0])),
    Case(strides, [(X,), (-X[:, :7].contiguous(),), (X[:, :5].contiguous(),)], options=LENGTH),
    Case(strides_long_inputs, with_x([3, 5], [11, 2])),
    Case(pools_each_sample, with_x([3, 5], [12, 0])),
    Case(stores_columns, first(2, 5, 12)),
    Case(returns_stored_columns, first(2, 0, 12)),
    Case(checks_a_narrow_result, SIGNS[:1], SIGNS[1:]),
    Case(loops_over_a_selection, [*first(2), (X, torch.arange(12) > 9)], first(1, 3)),
    Case(groups_by_kind, with_x([0, 0, 1], [2, 2, 5]), with_x([0, 1, 1], [1, 1, 1])),
    Case(widens_long_selections, first(4, 3, 12), first(2)),
    Case(Experts, [(ROWS,), (-ROWS,), (ROWS[:1].repeat(6, 1),)]),
    Case(PackedLSTM, with_x([2, 1, 2], [1, 1, 1], x=FRAMES), with_x([2, 0, 1], x=FRAMES)),
    Case(aligns, [(FRAMES, LABELS, torch.tensor(frames)) for frames in ([3, 2], [1, 3])]),
]
