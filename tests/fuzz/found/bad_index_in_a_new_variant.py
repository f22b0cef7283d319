"""A bad index needs a new variant. Its error while tracing must not get past the `except`."""

# ruff: noqa
import torch


def program(x, k):
    table = torch.arange(1, 4, dtype=x.dtype)
    if x.sum() > 0:
        x = x.repeat(2)
    try:
        x = x * table[k]
    except IndexError:
        x = x + 1
    return x


CALLS = [(torch.tensor([1.0, 2.0]), torch.tensor(0)), (torch.tensor([1.0, 2.0]), torch.tensor(5))]
