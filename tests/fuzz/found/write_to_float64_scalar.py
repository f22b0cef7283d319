"""Dynamo deletes an in-place write to a 0-d float64 input whose result is unused."""

# ruff: noqa
import torch


def limited(t: torch.Tensor):
    if t.abs().max() > 1.13:
        return t.clamp(-1, 1)
    return t * 2


class program(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.ones((), dtype=torch.float64))
        self.skipped = 0

    def forward(self, x: torch.Tensor):
        a = x * 2
        if not torch.isfinite(x).all():
            self.skipped += 1
            return x.sin()
        self.mean.mul_(0.5).add_(x.detach())
        a = limited(a)
        return a


CALLS = [
    (torch.tensor(0.0, dtype=torch.float64, requires_grad=True),),
    (torch.tensor(4.0, dtype=torch.float64, requires_grad=True),),
    (torch.tensor(0.0, dtype=torch.float64, requires_grad=True),),
]

if __name__ == "__main__":
    subject = program() if isinstance(program, type) else program
    for arguments in CALLS:
        print(subject(*arguments))
