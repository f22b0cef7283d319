"""The one comparison of tensors behind `explain`, `verify=True` and `check_decomposition`."""

import math

import pytest
import torch
from torch import tensor

from transpile.closeness import mismatch


def within_a_tenth(expected):
    return 0.1, 0.0


@pytest.mark.parametrize(
    ("actual", "expected", "is_exact", "is_close"),
    [
        (tensor([math.nan, math.inf]), tensor([-math.nan, math.inf]), True, True),
        (tensor([0.0]), tensor([-0.0]), False, True),
        (tensor([complex(1, 0.0)]), tensor([complex(1, -0.0)]), False, True),
        (tensor([1j]).conj(), tensor([complex(0, -1)]), True, True),
        (tensor([1.05]).bfloat16(), tensor([1.0]).bfloat16(), False, True),
        (tensor([1.05]).to_sparse(), tensor([1.0]), False, True),
        (tensor([1.2]), tensor([1.0]), False, False),
        (tensor([1.0]), tensor([math.inf]), False, False),
        (tensor([101]), tensor([100]), False, False),
        (tensor([1.0]).double(), tensor([1.0]), False, False),
        (tensor([[1.0]]), tensor([1.0]), False, False),
        (torch.empty(2, device="meta"), torch.empty(2, device="meta"), True, True),
        ([tensor(1.0), [2]], (tensor(1.0), [2]), True, True),
        ([1], [1, 1], False, False),
        (True, 1, False, False),
    ],
)
def test_exact_and_within_a_tolerance(actual, expected, is_exact, is_close):
    assert (mismatch(actual, expected, None) is None) == is_exact
    assert (mismatch(actual, expected, within_a_tenth) is None) == is_close


def test_says_where_and_by_how_much():
    found = mismatch([0, tensor([1.0, 3.0, 5.0])], [0, tensor([1.0, 2.0, 2.0])], within_a_tenth)
    assert found == ("3.0", "2.0", "in 2 of 3 elements, by up to 3", "item 1: ")


def test_only_where_finite():
    finite, infinite = tensor([1.0]), tensor([math.inf])
    assert not mismatch(finite, infinite, within_a_tenth, only_where_finite=True)
    assert mismatch(infinite, finite, within_a_tenth, only_where_finite=True)
