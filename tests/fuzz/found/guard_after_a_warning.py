"""A guard that failed after an operator had warned came out as a SystemError."""

# ruff: noqa
import torch


class program(torch.nn.Module):
    def __init__(self):
        super().__init__()

    def forward(self, x: torch.Tensor, y: torch.Tensor, k: torch.Tensor):
        a = x + y
        r = a.unsqueeze(0).std(0).mean()
        a = x * x
        assert not (k < 1), "bad input"
        return a, r


CALLS = [
    (
        torch.tensor([[-0.25, -1.0, -1.0], [-0.5, -2.0, -1.0]], requires_grad=True),
        torch.tensor([[0.0, 0.0, 0.0], [0.0, 0.0, 0.0]]),
        torch.tensor(5),
    ),
    (
        torch.tensor([[-1.0, 1.0, 0.0], [0.25, -1.0, 1.0]], requires_grad=True),
        torch.tensor([[-1.0, 1.0, 0.0], [0.25, -1.0, 1.0]]),
        torch.tensor(0),
    ),
    (
        torch.tensor([[0.0, 0.0, 0.0], [1.0, 1.0, -1.0]], requires_grad=True),
        torch.tensor([[0.0, 0.0, 0.0], [0.0, 0.0, 0.0]]),
        torch.tensor(1),
    ),
    (
        torch.tensor([[0.0, 0.0, 0.0], [0.0, 0.0, 0.0]], requires_grad=True),
        torch.tensor([[0.0, -1.0, 0.25], [0.0, 0.0, 1.0]]),
        torch.tensor(1),
    ),
]
USE = ["backward 0"]

if __name__ == "__main__":
    subject = program() if isinstance(program, type) else program
    for arguments in CALLS:
        print(subject(*arguments))
