"""A write from before a captured `.item()` of an input was lost when an operator raised."""

# ruff: noqa
import torch


class program(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.head = torch.nn.Parameter(torch.full((), 1.25, dtype=torch.float32))

    def forward(self, x: torch.Tensor, y: torch.Tensor, k: torch.Tensor):
        a = x * 2
        n = 0
        table = torch.arange(1, 4, dtype=x.dtype)
        y.add_(1)
        n = 2 if not 0 <= k.item() < 3 else -1
        a = a + table.gather(0, k.view(1)).sum()
        return a, n, (self.head * x.detach()).square().sum()


CALLS = [
    (torch.tensor(0.0), torch.tensor(3.0), torch.tensor(-1)),
    (torch.tensor(-0.25), torch.tensor(0.0), torch.tensor(2)),
    (torch.tensor(1.0), torch.tensor(1.0), torch.tensor(2)),
    (torch.tensor(-1.0), torch.tensor(3.0), torch.tensor(0)),
]
USE = ["backward 0", "step AdamW"]

if __name__ == "__main__":
    subject = program() if isinstance(program, type) else program
    for arguments in CALLS:
        print(subject(*arguments))
