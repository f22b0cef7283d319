"""Programs whose repair could add a wait. Each takes a device matrix and a CPU scalar."""

import math

import torch


def layerdrop(x, limit):
    for _ in range(4):
        if torch.rand([], device="cpu") < 0.1:
            continue
        x = (x @ x).tanh()
    return x


def guard_before_lookups(x, limit):
    if limit < 0:
        raise ValueError("negative")
    rows = x.argmax(0)
    return x[rows] + x.index_select(1, rows)


def plain_assert(x, limit):
    assert (x >= 0).all(), "negative"
    return x + 1


def one_number_used_four_times(x, limit):
    n = x.norm().item()
    return x * (1 / n) + math.sqrt(n) + math.log(n) + int(n), n * 2, n > 1
