"""A write to a 0-d float64 buffer was lost."""

# ruff: noqa
import torch


class program(torch.nn.Module):

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.ones((), dtype=torch.float64))
        self.weight = torch.nn.Parameter(torch.full((), 0.75, dtype=torch.float64))

    def forward(self, x: torch.Tensor, y: torch.Tensor):
        a = x + y
        if not torch.isfinite(x).all():
            return a * self.weight
        self.mean.mul_(0.5).add_(x.detach())
        return a


CALLS = [
    (
        torch.tensor(0.0, dtype=torch.float64, requires_grad=True),
        torch.tensor(-2.0, dtype=torch.float64, requires_grad=True),
    )
]
if __name__ == "__main__":
    subject = program() if isinstance(program, type) else program
    for arguments in CALLS:
        print(subject(*arguments))
