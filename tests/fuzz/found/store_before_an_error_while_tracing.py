"""A store from before a site was lost when tracing raised after it."""

# ruff: noqa
import torch


class program(torch.nn.Module):

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.ones((3,), dtype=torch.float32))
        self.register_buffer("steps", torch.tensor(0))

    def forward(self, x: torch.Tensor, y: torch.Tensor, k: torch.Tensor):
        a = x.abs().sqrt()
        b = y + 1
        table = torch.arange(1, 4, dtype=x.dtype)
        self.mean = self.mean + x.detach()
        if self.steps % 2 == 0:
            a, b = (b.sin(), a)
        a = a * table[k]
        return (a, b, (self.head * x.detach()).square().sum())


CALLS = [(torch.tensor([1.0, -0.75, -0.75]), torch.tensor([2.0, 3.0, 2.0]), torch.tensor(5))]
USE = []
if __name__ == "__main__":
    subject = program() if isinstance(program, type) else program
    for arguments in CALLS:
        print(subject(*arguments))
