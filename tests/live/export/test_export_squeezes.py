"""`squeeze` of a selection has a lower rank if that holds one row."""

import pytest
import torch
from support.data_dependent import Calling
from support.exports import both_modes, marked_line
from torch import nn

import transpile

X = torch.linspace(-2, 3, 12).view(4, 3)
ONE, TWO, THREE = (torch.arange(4) < count for count in (1, 2, 3))


def sums_rows(x, mask):
    rows = mask.nonzero().squeeze()
    return x[rows].sum(0)


def names_the_dimension(x, mask):
    return torch.squeeze(x[mask], dim=0).softmax(0)


def in_place(x, mask):
    rows = x[mask] * 2
    rows.squeeze_()
    return rows


def without_gradients(x, mask):
    with torch.no_grad():
        return x[mask].squeeze().sum(0)


class InAnArm(nn.Module):
    def forward(self, x, mask):
        if mask.any():
            return x[mask].squeeze().sum(0).max()
        return x.sum()


RANKED = sums_rows, names_the_dimension, in_place, without_gradients, InAnArm()


@pytest.mark.parametrize("program", RANKED)
@pytest.mark.parametrize("example, alike, other", [(TWO, THREE, ONE), (ONE, ONE.flip(0), TWO)])
def test_the_rank_is_specialised(program, example, alike, other):
    with pytest.warns(UserWarning, match="specialised"):
        module = transpile.export(Calling(program), (X, example)).module()
    torch.testing.assert_close(module(X, alike), program(X, alike))
    with pytest.raises(RuntimeError, match="differs from the example"):
        module(X, other)


class Peaks(nn.Module):
    def forward(self, x):
        return x[x[:, 0] > 0].squeeze().sum(0)  # here


def test_rows_that_data_selects_are_taken_to_be_several():
    with pytest.warns(UserWarning, match=marked_line(Peaks)):
        module = transpile.export(Peaks(), (X,)).module()
    torch.testing.assert_close(module(X + 9), (X + 9).sum(0))
    with pytest.raises(RuntimeError, match="differs from the example"):
        module(X - 1)


@pytest.mark.parametrize("options", [{"strict": True}, {"specialize": False}])
def test_without_specialisation_it_is_an_error(options):
    with pytest.raises(RuntimeError, match=r"squeeze\(1\)") as raised:
        transpile.export(Peaks(), (X,), **options)
    assert marked_line(Peaks) in str(raised.value)


def hides_the_rank(x, mask):
    rows = mask.nonzero().squeeze()
    total = x[rows].exp().sum() + x[mask.nonzero().squeeze(1)].sum(0)
    return x.index_select(0, rows) * total, x[rows].flatten()


@both_modes
def test_a_rank_that_no_result_shows_stays_free(strict):
    model = Calling(hides_the_rank)
    module = transpile.export(model, (X, TWO), strict=strict, specialize=False).module()
    for mask in (ONE, THREE):
        torch.testing.assert_close(module(X, mask), hides_the_rank(X, mask))
