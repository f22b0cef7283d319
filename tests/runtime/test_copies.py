"""A selected tensor is a copy, so a write that would show that takes the repair back."""

import pytest
import torch
import torch.nn.functional as F
from support.programs import BOTH_SIGNS, assert_kept, assert_one_graph


def rectify(x):
    return F.relu(x, inplace=True)


def add_one(x):
    x.add_(1)


def writes_to_result(x):
    a, b = x + 1, x - 1
    y = a if x.sum() > 0 else b
    add_one(y)
    return a, b


def writes_to_source(x):
    a = x + 1
    y = a[:2] if x.sum() > 0 else x[1:] * 2
    add_one(a)
    return y


def one_tensor_twice(x):
    if x.sum() > 0:
        a = b = x + 1
    else:
        a, b = x + 2, x + 3
    add_one(a)
    return b


def writes_through_data(x):
    a = x + 1
    y = a if x.sum() > 0 else x * 2
    torch._foreach_mul_([a], 2)
    return y


def dense_copy_of_slice(x):
    y = (x * 2)[::2] if x.sum() > 0 else (x * 3)[::2]
    add_one(y.contiguous())
    return y + 0


def pick(a, b):
    return a if a.sum() > 3 else b


def caller_writes(x):
    a, b = x + 1, x - 1
    pick(a, b).add_(1)
    return a, b


@pytest.mark.parametrize(
    "program",
    [
        writes_to_result,
        writes_to_source,
        one_tensor_twice,
        caller_writes,
        writes_through_data,
        dense_copy_of_slice,
    ],
)
def test_a_write_out_of_sight_takes_the_repair_back(program):
    assert_kept(program, BOTH_SIGNS, "is written later")


def writes_to_fresh_result(x):
    y = x + 1 if x.sum() > 0 else x - 1
    add_one(y)
    return y


def writes_when_original_is_dead(x):
    h = x + 1
    if h.sum() > 3:
        h = h / 2
    return rectify(h)


@pytest.mark.parametrize("program", [writes_to_fresh_result, writes_when_original_is_dead])
def test_a_result_that_nothing_shares_may_be_written(program):
    assert_one_graph(program, BOTH_SIGNS)


def writes_after_break(x):
    h = x + 1
    y = h if x.sum() > 0 else h * 2
    torch._dynamo.graph_break()
    add_one(y)
    return h


def test_a_copy_does_not_cross_a_break_beside_its_original():
    assert_kept(writes_after_break, BOTH_SIGNS, "after a break")
