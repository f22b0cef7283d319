"""A recurrent layer is one operator of the graph, also on packed sequences."""

import gc

import pytest
import torch
from support.programs import assert_one_graph, assert_same_calls, run
from torch import nn
from torch.nn.utils import rnn

import transpile
from transpile.runtime._private import recurrent_kernels
from transpile.runtime._private.supported import RELEASE

LAYERS = {
    "LSTM": lambda: nn.LSTM(3, 4, 2, dropout=0.5, bidirectional=True, batch_first=True),
    "projected": lambda: nn.LSTM(3, 4, proj_size=2, bias=False),
    "GRU": lambda: nn.GRU(3, 4),
    "RNN": lambda: nn.RNN(3, 4, nonlinearity="relu"),
}
SQUARES = [(torch.randn(n, n, 3),) for n in (2, 3, 5, 7)]
BATCHES = [(torch.randn(3, 5, 3), torch.tensor(row)) for row in ([4, 2, 3], [5, 5, 5], [1, 3, 2])]


def program_with(make):
    class Reader(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = make()

        def forward(self, x):
            self.layer.flatten_parameters()
            output, state = self.layer(x.tanh())
            return output * 2, state

    return Reader


def compared(program, calls, backend="aot_eager"):
    compiled = run(program, calls, backend, compiler=transpile.compile)
    assert_same_calls(run(program, calls), compiled)
    return compiled


@pytest.mark.parametrize("make", LAYERS.values(), ids=LAYERS)
def test_one_graph_serves_all_lengths(make):
    compiled = compared(program_with(make), SQUARES)
    assert (compiled.breaks, compiled.most_graphs_in_a_call, len(compiled.graphs)) == (0, 1, 2)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(mode):
    model, (x,) = program_with(LAYERS["GRU"])(), SQUARES[1]
    with mode():
        found = transpile.compile(model, backend="aot_eager", fullgraph=True)(x)
        torch.testing.assert_close(found, model(x))


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.GRU(3, 3, 2, dropout=0.5)

    def forward(self, x):
        h = x.tanh()
        return self.layer(h)[0].relu_() + 2 * self.layer(h)[0] + h.exp()


def test_dropout_under_inductor():
    assert compared(Twice, SQUARES[1:2] * 2, "inductor").most_graphs_in_a_call == 1


def gradient_of(model, x, passes=1):
    torch.manual_seed(0)
    loss = model(x).sum()
    return sum(torch.autograd.grad(loss, x, retain_graph=n > 1)[0] for n in range(passes, 0, -1))


def test_backward_twice_and_through_hooks_that_copy():
    model, x = Twice(), torch.randn(3, 2, 3, requires_grad=True)
    compiled, wanted = transpile.compile(model, backend="aot_eager"), gradient_of(model, x)
    torch.testing.assert_close(gradient_of(compiled, x, passes=2), 2 * wanted)
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):
        torch.testing.assert_close(gradient_of(compiled, x), wanted)


def test_a_call_without_backward_keeps_no_memory():
    compiled = transpile.compile(Twice(), backend="aot_eager")
    gc.collect()
    before = len(recurrent_kernels._recorded)
    result = compiled(torch.randn(3, 2, 3))
    assert len(recurrent_kernels._recorded) == before + 2
    del result
    assert len(recurrent_kernels._recorded) == before


def test_autocast_keeps_the_break():
    with torch.autocast("cpu", dtype=torch.bfloat16):
        assert compared(program_with(LAYERS["GRU"]), SQUARES[:1]).breaks


class Packed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.LSTM(3, 4, batch_first=True, bidirectional=True)

    def forward(self, x, lengths):
        packed = rnn.pack_padded_sequence(x.tanh(), lengths.cpu(), True, enforce_sorted=False)
        output, (last, _) = self.layer(packed)
        return *rnn.pad_packed_sequence(output, batch_first=True, padding_value=-1), last


class Sorted(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.GRU(3, 4)

    def forward(self, x, lengths):
        lengths, order = lengths.sort(descending=True)
        packed = rnn.pack_padded_sequence(x[order].transpose(0, 1), lengths)
        output, _ = self.layer(packed, x.new_ones(1, 3, 4))
        return rnn.pad_packed_sequence(output, total_length=x.size(1))[0], output.data


@pytest.mark.skipif(RELEASE < (2, 13), reason="this torch cannot take a tensor as a size")
@pytest.mark.parametrize("program", [Packed, Sorted])
def test_packed_sequences(program):
    assert len(assert_one_graph(program, BATCHES).graphs) == 2


def test_bad_lengths_raise_as_before():
    x = BATCHES[0][0]
    compared(Packed, [BATCHES[0], (x, torch.tensor([2, 0, 1])), (x, torch.tensor([9, 1, 1]))])
