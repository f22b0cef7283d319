"""After a break, torch turns `1 / 0.0` into its own error. So all reads must stay traced."""

# ruff: noqa
import math

import torch


def program(x, y, k):
    a = x * 2
    b = y + 1
    n = 0
    s = 0.5
    s = 1 / float(x.sum())
    a = b + b + s
    if any(t.sum() > 1.13 for t in (x, x)):
        n = 3
    else:
        n = k.item()
    a = a * n
    return a, n, s


CALLS = [
    (
        torch.tensor([[0.25, 2.0, 2.0], [1.0, -math.inf, 2.0]], dtype=torch.bfloat16),
        torch.tensor([[2.0, 0.5, 0.5], [0.25, 3.0, 2.0]], dtype=torch.bfloat16),
        torch.tensor(1),
    ),
    (
        torch.tensor([[-0.75, 1.0, -0.75], [1.5, 0.0, 1.5]], dtype=torch.bfloat16),
        torch.tensor([[1.0, 0.0, -1.0], [0.0, -1.0, 0.0]], dtype=torch.bfloat16),
        torch.tensor(0),
    ),
    (
        torch.tensor([[0.0, 0.0, 0.0], [0.0, 0.0, 0.0]], dtype=torch.bfloat16),
        torch.tensor([[0.0, 0.0, 0.0], [0.0, 0.0, 0.0]], dtype=torch.bfloat16),
        torch.tensor(2),
    ),
]

if __name__ == "__main__":
    subject = program() if isinstance(program, type) else program
    for arguments in CALLS:
        print(subject(*arguments))
