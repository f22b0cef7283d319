"""`unique` feeds only a guard, so it does not matter that its input has gradients."""

# ruff: noqa
import torch


class program(torch.nn.Module):
    def __init__(self):
        super().__init__()

    def forward(self, x: torch.Tensor, k: torch.Tensor):
        a = x * 2
        if x.unique().numel() < 2:
            raise ValueError(f"bad input: {k.item()}")
        return a


CALLS = [
    (torch.tensor([1.0, 0.0, -1.0], requires_grad=True), torch.tensor(0)),
    (torch.tensor([0.0, 0.0, 0.0], requires_grad=True), torch.tensor(1)),
    (torch.tensor([-0.25, -1.0, -0.25], requires_grad=True), torch.tensor(0)),
]

if __name__ == "__main__":
    subject = program() if isinstance(program, type) else program
    for arguments in CALLS:
        print(subject(*arguments))
