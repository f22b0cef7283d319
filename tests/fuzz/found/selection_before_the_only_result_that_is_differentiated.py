"""A selection ran by itself, so its weight gets no gradient from a result after it."""

# ruff: noqa
import torch


class program(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.full((2, 3), -0.5, dtype=torch.float32))
        self.weight = torch.nn.Parameter(torch.full((2, 3), 0.75, dtype=torch.float32))

    def forward(self, x, y, m):
        a = x.clone()
        p = x.flatten() * 3
        m &= y > -0.61
        p = self.weight[m]
        a = a * self.gain
        return a, p


CALLS = [
    (
        torch.tensor([[0.0, 0.0, 0.0], [0.0, 0.25, 0.0]]),
        torch.tensor([[0.0, 0.0, 0.0], [0.0, 0.0, 0.0]]),
        torch.tensor([[True, True, True], [True, True, True]]),
    ),
    (
        torch.tensor([[0.0, 0.0, 0.0], [0.0, 0.0, 0.0]]),
        torch.tensor([[3.0, 3.0, 0.25], [0.5, 1.0, 0.25]]),
        torch.tensor([[True, True, True], [True, True, True]]),
    ),
    (
        torch.tensor([[1.5, 1.0, 1.5], [-0.75, -2.0, 0.25]]),
        torch.tensor([[2.0, 1.0, 3.0], [3.0, 0.5, 2.0]]),
        torch.tensor([[True, False, False], [True, False, False]]),
    ),
    (
        torch.tensor([[3.0, 0.25, 0.5], [0.5, 1.0, 3.0]]),
        torch.tensor([[-0.75, 1.5, 0.25], [0.0, 1.0, 0.25]]),
        torch.tensor([[True, True, True], [False, True, True]]),
    ),
]
USE = ["backward 0", "step AdamW"]

if __name__ == "__main__":
    subject = program() if isinstance(program, type) else program
    for arguments in CALLS:
        print(subject(*arguments))
