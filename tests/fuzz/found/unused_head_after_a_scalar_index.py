"""torch fails on an index that is a 0-d tensor, so an unused head got no gradient."""

# ruff: noqa
import math

import torch


class program(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.head = torch.nn.Parameter(torch.full((3,), 1.25, dtype=torch.bfloat16))

    def forward(self, x: torch.Tensor, k: torch.Tensor):
        a = x
        table = torch.arange(1, 4, dtype=x.dtype)
        if k >= 0 and k < 3:
            a = a * table[k]
        return a, (self.head * x.detach()).square().sum(), a.detach().sum()


CALLS = [
    (torch.tensor([0.0, 0.0, 0.0], dtype=torch.bfloat16, requires_grad=True), torch.tensor(1)),
    (torch.tensor([0.0, 0.0, 0.0], dtype=torch.bfloat16, requires_grad=True), torch.tensor(5)),
    (
        torch.tensor([math.nan, -0.5, math.nan], dtype=torch.bfloat16, requires_grad=True),
        torch.tensor(1),
    ),
]
USE = ["backward 0"]

if __name__ == "__main__":
    subject = program() if isinstance(program, type) else program
    for arguments in CALLS:
        print(subject(*arguments))
