"""A lifted call shared an autograd node with the code after it."""

# ruff: noqa
import math

import torch


def program(x: torch.Tensor):
    a = x
    a = pow(a, 2)
    return a, (x * x).sum()


CALLS = [
    (torch.tensor(math.nan, requires_grad=True),),
    (torch.tensor(0.0, requires_grad=True),),
    (torch.tensor(0.0, requires_grad=True),),
    (torch.tensor(-1.0, requires_grad=True),),
]
USE = ["backward -1", "backward 0"]

if __name__ == "__main__":
    subject = program() if isinstance(program, type) else program
    for arguments in CALLS:
        print(subject(*arguments))
