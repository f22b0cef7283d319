"""A recurrent layer that needs no gradients is one operator of the graph."""

import pytest
import torch
from support.programs import assert_same_calls, run
from torch import nn

import transpile

LAYERS = {
    "LSTM": lambda: nn.LSTM(3, 4, num_layers=2, bidirectional=True, batch_first=True),
    "projected": lambda: nn.LSTM(3, 4, proj_size=2, bias=False),
    "GRU": lambda: nn.GRU(3, 4),
    "RNN": lambda: nn.RNN(3, 4, nonlinearity="relu"),
}


def program_with(make):
    class Reader(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = make()

        def forward(self, x):
            output, state = self.layer(x.tanh())
            return output * 2, state

    return Reader


def compared(make):
    program, calls = program_with(make), [(torch.randn(n, n, 3),) for n in (2, 3, 5, 7)]
    compiled = run(program, calls, "aot_eager", compiler=transpile.compile)
    assert_same_calls(run(program, calls), compiled)
    return compiled


@pytest.mark.parametrize("make", LAYERS.values(), ids=LAYERS)
def test_one_graph_serves_all_lengths(make):
    with torch.no_grad():
        compiled = compared(make)
    assert (compiled.most_graphs_in_a_call, len(compiled.graphs)) == (1, 2)
    assert "recurrent" in compiled.graphs[-1].code


def test_dropout_keeps_the_break():
    with torch.no_grad():
        assert compared(lambda: nn.LSTM(3, 4, 2, dropout=0.5)).breaks


def test_gradients_keep_the_break():
    assert compared(LAYERS["GRU"]).breaks
