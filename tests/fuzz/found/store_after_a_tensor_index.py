"""torch leaves the code from a 0-d index on to Python, where a store outlasts a later error."""

# ruff: noqa
import torch


class program(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.level = 0.5

    def forward(self, x: torch.Tensor, k: torch.Tensor):
        table = torch.arange(1, 4, dtype=x.dtype)
        if int(torch.isfinite(x).sum()) > 1:
            x = x * table[k]
        self.level = 0.1
        return torch.linalg.cholesky(x.sum().view(1, 1))


CALLS = [(-torch.ones(3), torch.tensor(2)), (torch.ones(3), torch.tensor(2))]
