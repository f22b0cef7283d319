"""A call ran more graphs than the original did."""

# ruff: noqa
import math

import torch


def program(x: torch.Tensor, k: torch.Tensor):
    a = x.abs().sqrt()
    if x.unique().numel() < 2:
        raise ValueError(f"bad input: {int(k)}")
    return a


CALLS = [
    (torch.tensor([0.25, math.nan, 0.0], dtype=torch.float64, requires_grad=True), torch.tensor(0)),
    (torch.tensor([0.0, -1.0, 0.0], dtype=torch.float64, requires_grad=True), torch.tensor(0)),
    (torch.tensor([1.0, 0.0, 0.0], dtype=torch.float64, requires_grad=True), torch.tensor(1)),
]

if __name__ == "__main__":
    subject = program() if isinstance(program, type) else program
    for arguments in CALLS:
        print(subject(*arguments))
