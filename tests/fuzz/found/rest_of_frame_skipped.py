"""Dynamo cannot resume after `in`, so a graph more than the original's is no fault here."""

# ruff: noqa
import math

import torch


def program(x, y):
    a = x.clone()
    b = y + 1
    if 1 not in y:
        a, b = x.abs(), a
    elif torch.equal(x, y):
        a = y
    else:
        a[0] = 0.5
    return a, b


CALLS = [
    (
        torch.tensor(
            [[-0.5, -0.5, -0.5], [-1.0, -0.25, -2.0]], dtype=torch.float64, requires_grad=True
        ),
        torch.tensor(
            [[-2.0, -0.5, -0.25], [-0.5, -2.0, -2.0]], dtype=torch.float64, requires_grad=True
        ),
    ),
    (
        torch.tensor(
            [[1.0, -1.0, math.nan], [math.nan, 0.0, 0.25]], dtype=torch.float64, requires_grad=True
        ),
        torch.tensor([[1.5, 4.0, -2.0], [0.25, 1.0, 1.5]], dtype=torch.float64, requires_grad=True),
    ),
    (
        torch.tensor(
            [[math.nan, 0.25, 1.0], [2.0, 1.0, 3.0]], dtype=torch.float64, requires_grad=True
        ),
        torch.tensor([[0.0, 0.0, 0.0], [0.0, 0.0, 0.0]], dtype=torch.float64, requires_grad=True),
    ),
    (
        torch.tensor([[0.0, -1.0, -1.0], [1.0, 1.0, 1.0]], dtype=torch.float64, requires_grad=True),
        torch.tensor([[0.0, -1.0, -1.0], [1.0, 1.0, 1.0]], dtype=torch.float64, requires_grad=True),
    ),
]

if __name__ == "__main__":
    subject = program() if isinstance(program, type) else program
    for arguments in CALLS:
        print(subject(*arguments))
