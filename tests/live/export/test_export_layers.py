"""Layers and losses that torch cannot export, in programs that take any input of their shape."""

import pytest
import torch
import torch.nn.functional as F
from support.data_dependent import Calling, Experts, Packed, aligns
from support.exports import marked_line
from torch import nn

import transpile


def assert_same(model, module, *args):
    """The results, and the gradients of the first argument."""
    x, outcomes = args[0].clone().requires_grad_(), []
    for call in (module, model):
        results = call(x, *args[1:])
        results = results if isinstance(results, tuple) else (results,)
        total = sum(one.sin().sum() for one in results if one.requires_grad)
        outcomes.append((results, torch.autograd.grad(total, x)))
    torch.testing.assert_close(*outcomes, atol=1e-5, rtol=1e-4)


def test_an_expert_loop_runs_each_expert_on_its_own_rows():
    torch.manual_seed(0)
    model, x = Experts(), torch.randn(6, 4)
    program = transpile.export(model, (x,))
    for rows in (x, torch.randn(6, 4), x[:1].repeat(6, 1)):  # the last leaves experts idle
        assert_same(model, program.module(), rows)
    products = program.graph.find_nodes(op="call_function", target=torch.ops.aten.linear.default)
    assert [type(node.meta["val"].shape[0]) for node in products] == [int, *[torch.SymInt] * 4]


class SkipsByCounts(Experts):
    def forward(self, x):
        weights, choice = self.router(x).softmax(-1).topk(2)
        counts = torch.bincount(choice.flatten(), minlength=4).tolist()
        out = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            if counts[number] == 0:
                continue
            rows, rank = torch.where(choice == number)
            out[rows] += expert(x[rows]) * weights[rows, rank, None]
        return out


class SplitsByCounts(Experts):
    def forward(self, x):
        choice = self.router(x).argmax(-1)
        order = choice.argsort()
        parts = x[order].split(choice.bincount(minlength=4).tolist())
        return torch.cat([one(part) for one, part in zip(self.experts, parts, strict=True)])[
            order.argsort()
        ]


@pytest.mark.parametrize("kind", [SkipsByCounts, SplitsByCounts])
def test_experts_that_are_counted_in_bins(kind):
    torch.manual_seed(0)
    model, x = kind(), torch.randn(6, 4)
    with pytest.warns(UserWarning, match="a size is 4"):
        module = transpile.export(model, (x,)).module()
    for rows in (x, torch.randn(6, 4), x[:1].repeat(6, 1)):
        assert_same(model, module, rows)


class SkipsByOtherCounts(Experts):
    def forward(self, x):
        choice, out = self.router(x).argmax(-1), torch.zeros_like(x)
        counts = torch.bincount(x.argmin(-1), minlength=4).tolist()
        for number, expert in enumerate(self.experts):
            if counts[number] == 0:
                continue
            (rows,) = torch.where(choice == number)
            out[rows] += expert(x[rows])
        return out


def test_a_count_of_something_else_is_no_test_for_rows():
    with pytest.raises(RuntimeError, match="cannot be exported"):
        transpile.export(SkipsByOtherCounts(), (torch.randn(6, 4),))


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls.add_(1)  # here
        return x * self.calls


def test_an_expert_that_counts_its_calls():
    with pytest.raises(RuntimeError, match="an expert writes to a buffer") as raised:
        transpile.export(Experts(Counting), (torch.randn(6, 4),))
    assert marked_line(Counting) in str(raised.value)


@pytest.mark.parametrize(
    "layer",
    [nn.LSTM(3, 4, 2, bidirectional=True, proj_size=2), nn.GRU(3, 4), nn.RNN(3, 4, bias=False)],
    ids=["lstm", "gru", "rnn"],
)
def test_a_packed_sequence(layer):
    model, x = Packed(layer), torch.randn(3, 5, 3)
    shapes = [{0: torch.export.Dim("batch", min=1)}] * 2
    module = transpile.export(model, (x, torch.tensor([2, 4, 3])), dynamic_shapes=shapes).module()
    for lengths in ([2, 4, 3], [5, 1, 5], [1, 1], [3]):
        assert_same(model, module, x[: len(lengths)], torch.tensor(lengths))
    with pytest.raises(RuntimeError, match="greater than 0"):
        module(x, torch.tensor([2, 0, 3]))


def test_lengths_that_are_written_after_packing():
    layer, x = nn.GRU(3, 4), torch.randn(5, 2, 3)

    def program(x, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths)
        lengths -= 1
        return layer(packed)[1]

    module = transpile.export(Calling(program), (x, torch.tensor([4, 3]))).module()
    torch.testing.assert_close(*(call(x, torch.tensor([5, 2])) for call in (module, program)))


def test_a_sequence_that_was_packed_outside():
    layer, data, sizes = nn.GRU(3, 4), torch.randn(3, 3), torch.tensor([2, 1])

    def program(data, sizes):
        return layer(nn.utils.rnn.PackedSequence(data, sizes))[1]  # here

    with pytest.raises(RuntimeError, match="What to do: pass the padded batch") as raised:
        transpile.export(Calling(program), (data, sizes))
    assert marked_line(program) in str(raised.value)


@pytest.mark.parametrize("is_flat", [False, True])
def test_the_ctc_loss(is_flat):
    def program(x, labels, frames):
        return aligns(x, labels, frames, is_flat)

    x, labels = torch.randn(6, 2, 4), torch.tensor([[1, 2, 0], [3, 3, 1]])
    module = transpile.export(Calling(program), (x, labels, torch.tensor([6, 5]))).module()
    for rows, frames in (
        (labels, [6, 5]),
        (labels, [2, 3]),  # the second is impossible
        (torch.tensor([[0, 0, 0], [2, 1, 2]]), [4, 6]),
    ):
        assert_same(program, module, x, rows, torch.tensor(frames))
    with pytest.raises(RuntimeError, match="exceeds the input"):
        module(x, labels, torch.tensor([7, 5]))


def test_the_ctc_loss_of_any_length():
    def program(x, frames):
        labels, counts = torch.tensor([[1, 1]]), torch.tensor([2])
        return F.ctc_loss(x.log_softmax(-1), labels, frames, counts, reduction="none")

    shapes = (({0: torch.export.Dim.DYNAMIC}, None),)
    example = torch.randn(6, 1, 4), torch.tensor([6])
    module = transpile.export(Calling(program), example, dynamic_shapes=shapes).module()
    for x, frames in ((torch.randn(9, 1, 4), 8), (torch.randn(3, 1, 4), 2)):
        frames = torch.tensor([frames])
        torch.testing.assert_close(module(x, frames), program(x, frames))


class Converting(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 3)

    def forward(self, x):
        self.linear = self.linear.to(x.dtype)  # here
        return self.linear(x)


def test_a_module_that_forward_converts():
    model, x = Converting(), torch.randn(2, 3)
    torch.testing.assert_close(transpile.export(model, (x,)).module()(x), model(x))
    with pytest.raises(RuntimeError, match="What to do: call the model once") as raised:
        transpile.export(model, (x.double(),))
    assert marked_line(Converting) in str(raised.value)
    assert model.linear.weight.dtype == torch.float32
