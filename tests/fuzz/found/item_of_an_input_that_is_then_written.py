"""The compiled backward read a number again, after its tensor had been written."""

# ruff: noqa
import torch


def program(x: torch.Tensor, y: torch.Tensor, k: torch.Tensor):
    a = x.abs().sqrt()
    b = y + 1
    a = b * (k.item())
    k += 1
    return a, y


CALLS = [
    (
        torch.tensor(0.0, dtype=torch.float64, requires_grad=True),
        torch.tensor(-0.75, dtype=torch.float64, requires_grad=True),
        torch.tensor(1),
    ),
    (
        torch.tensor(-2.0, dtype=torch.float64, requires_grad=True),
        torch.tensor(0.0, dtype=torch.float64, requires_grad=True),
        torch.tensor(-1),
    ),
    (
        torch.tensor(0.0, dtype=torch.float64, requires_grad=True),
        torch.tensor(-0.75, dtype=torch.float64, requires_grad=True),
        torch.tensor(0),
    ),
    (
        torch.tensor(-0.75, dtype=torch.float64, requires_grad=True),
        torch.tensor(-0.75, dtype=torch.float64, requires_grad=True),
        torch.tensor(2),
    ),
]
USE = ["backward all", "write 0"]

if __name__ == "__main__":
    subject = program() if isinstance(program, type) else program
    for arguments in CALLS:
        print(subject(*arguments))
