"""A call ran more graphs than the original did."""

# ruff: noqa
import torch


def program(x: torch.Tensor, y: torch.Tensor):
    a = x * 2
    if y.unique().numel() < 2:
        raise ValueError("bad input")
    return a


CALLS = [
    (
        torch.tensor([[1.0, -1.0, 1.0], [0.25, 0.0, 0.0]], requires_grad=True),
        torch.tensor([[0.0, 0.0, -1.0], [0.25, 1.0, 1.0]], requires_grad=True),
    ),
    (
        torch.tensor([[-0.25, -0.25, -0.5], [-2.0, -0.5, -1.0]], requires_grad=True),
        torch.tensor([[-0.25, -0.25, -0.5], [-2.0, -0.5, -1.0]], requires_grad=True),
    ),
    (
        torch.tensor([[0.0, 0.0, 0.0], [0.0, 0.0, 0.0]], requires_grad=True),
        torch.tensor([[0.25, -2.0, 4.0], [1.5, 0.25, -2.0]], requires_grad=True),
    ),
    (
        torch.tensor([[1.5, 1.0, 1.5], [-2.0, 0.25, 1.5]], requires_grad=True),
        torch.tensor([[0.0, 0.0, 0.0], [0.0, 0.0, 0.0]], requires_grad=True),
    ),
]

if __name__ == "__main__":
    subject = program() if isinstance(program, type) else program
    for arguments in CALLS:
        print(subject(*arguments))
