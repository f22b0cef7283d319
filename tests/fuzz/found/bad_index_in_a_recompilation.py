"""The frame is traced again for an attribute, on the call that has an index out of range."""

# ruff: noqa
import torch


class program(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.mode = "first"

    def forward(self, x: torch.Tensor, k: torch.Tensor):
        if k and self.mode == "first":
            self.mode = "later"
        try:
            return x * torch.arange(3)[k]
        except IndexError:
            return -x


CALLS = [(torch.ones(3), torch.tensor(k)) for k in (1, 5, 2)]
