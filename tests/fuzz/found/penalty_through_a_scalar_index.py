"""torch fails on an index that is a 0-d tensor, so its frame took a gradient penalty."""

# ruff: noqa
import warnings

import torch


def program(x: torch.Tensor, y: torch.Tensor, k: torch.Tensor):
    a = x + y
    table = torch.arange(1, 4, dtype=x.dtype)
    warnings.warn("model: unusual input", stacklevel=1)
    if 0 in x:
        return x.sin(), (x * x).sum()
    a = a * table[k]
    return a, (x * x).sum()


CALLS = [
    (
        torch.tensor([[3.0, 1.0, 3.0], [3.0, 2.0, 0.5]], requires_grad=True),
        torch.tensor([[3.0, 1.0, 3.0], [3.0, 2.0, 0.5]], requires_grad=True),
        torch.tensor(2),
    ),
    (
        torch.tensor([[0.5, 0.25, 0.25], [0.5, 1.0, 1.0]], requires_grad=True),
        torch.tensor([[0.0, 0.0, 0.0], [0.0, 0.0, 0.0]], requires_grad=True),
        torch.tensor(-1),
    ),
    (
        torch.tensor([[-2.0, -0.25, -1.0], [-2.0, -1.0, -0.25]], requires_grad=True),
        torch.tensor([[-1.0, -1.0, -2.0], [-2.0, -0.5, -0.5]], requires_grad=True),
        torch.tensor(0),
    ),
    (
        torch.tensor([[0.0, 0.0, 0.0], [0.0, 0.0, 0.0]], requires_grad=True),
        torch.tensor([[1.5, -2.0, 4.0], [1.0, 0.0, 1.5]], requires_grad=True),
        torch.tensor(2),
    ),
]
USE = ["penalty 0"]

if __name__ == "__main__":
    subject = program() if isinstance(program, type) else program
    for arguments in CALLS:
        print(subject(*arguments))
