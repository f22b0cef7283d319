"""Small models with one branch on a tensor, as people write them."""

from __future__ import annotations

import torch
from torch import nn

WIDTH = 512


class _Layers(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = (nn.Linear(WIDTH, WIDTH) for _ in range(2))


class SharedWeight(_Layers):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if x[0, 0] > 0:
            return self.first(x.relu())
        return self.first(x * 2)


class CommonProduct(_Layers):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if x[0, 0] > 0:
            return self.first(x).relu()
        return self.first(x) * 2


class TwoWeights(_Layers):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if x[0, 0] > 0:
            return self.first(x)
        return self.second(x)


class NoProduct(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if x[0, 0] > 0:
            return (x + 1).sigmoid()
        return (x * 2).sigmoid()
