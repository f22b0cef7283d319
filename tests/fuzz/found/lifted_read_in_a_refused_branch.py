"""A refused branch takes back an earlier read on its line. Dynamo's log of choices must follow."""

# ruff: noqa
import torch


def program(x, m):
    p = x * 3
    if int(m.sum()) == 1:
        p = x[:1] * 2
    return p


CALLS = [
    (torch.tensor([1.0, 2.0]), torch.tensor(True)),
    (torch.tensor([1.0, 2.0]), torch.tensor(False)),
]
