"""A gate cannot pass a sparse gradient on, so such a site keeps its break."""

import pytest
import torch
from support.programs import rewritten
from torch import nn


class InArm(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(2, 3, sparse=True)

    def forward(self, x, index):
        return x + self.table(index) if x.sum() > 0 else x * 2


class BeforeArm(InArm):
    def forward(self, x, index):
        row = self.table(index)
        return x + row if x.sum() > 0 else x * 2


class OnMaskedRows(InArm):
    def forward(self, x, index):
        return x + self.table(index[index >= 0]).sum(0)


@pytest.mark.parametrize("kind", [InArm, BeforeArm, OnMaskedRows])
def test_the_gradient_stays_sparse(kind):
    torch.compiler.reset()
    model = rewritten(kind)()
    torch.compile(model, backend="aot_eager")(torch.ones(1, 3), torch.tensor([1])).sum().backward()
    assert model.table.weight.grad.is_sparse
    assert model.table.weight.grad.to_dense().tolist() == [[0, 0, 0], [1, 1, 1]]
