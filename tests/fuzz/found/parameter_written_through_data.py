"""A parameter that is only written and tested gets None, and not zeros."""

# ruff: noqa
import torch


class program(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.tensor(0.75))

    def forward(self, x: torch.Tensor, k: torch.Tensor):
        self.weight.data.sub_(k)
        if self.weight.sum() < -0.61:
            x = x.repeat(2)
        return x * 2


CALLS = [(torch.tensor([1.0, 2.0], requires_grad=True), torch.tensor(2))]
