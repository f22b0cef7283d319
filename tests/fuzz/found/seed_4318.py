"""A call ran more graphs than the original did."""

# ruff: noqa
import torch


class program(torch.nn.Module):
    def __init__(self):
        super().__init__()

    def forward(self, x: torch.Tensor):
        a = x * 2
        if x.unique().numel() < 2:
            raise ValueError("bad input")
        return a


CALLS = [
    (torch.tensor([[0.0, 0.0, 0.25], [1.0, 0.0, 0.0]], requires_grad=True),),
    (torch.tensor([[-0.25, -2.0, -2.0], [-2.0, -0.25, -0.5]], requires_grad=True),),
    (torch.tensor([[0.0, 0.0, 0.0], [0.0, 0.0, 0.0]], requires_grad=True),),
]

if __name__ == "__main__":
    subject = program() if isinstance(program, type) else program
    for arguments in CALLS:
        print(subject(*arguments))
