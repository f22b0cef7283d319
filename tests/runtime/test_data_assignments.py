"""Set-up from the first batch, through a weight's `.data`."""

import pytest
import torch
from support.programs import BOTH_SIGNS, assert_kept, assert_one_graph, rewritten
from torch import Tensor, nn


class Normalises(nn.Module):
    def __init__(self):
        super().__init__()
        self.shift, self.scale = nn.Parameter(torch.zeros(3)), nn.Parameter(torch.ones(3))
        self.register_buffer("steps", torch.zeros((), dtype=torch.int64))

    def forward(self, x: Tensor):
        if self.steps.sum() == 0:
            self.set_up(x)
        self.steps += 1
        return (x + self.shift) * self.scale

    def set_up(self, x: Tensor):
        self.shift.data = -x
        self.scale.data = self.scale.data * x.std()


class AssignsAndWrites(Normalises):
    def set_up(self, x: Tensor):
        self.shift.data = x * 2
        self.shift.data[1:] = x[:2]


class SharesMemoryWithTheBatch(Normalises):
    def forward(self, x: Tensor):
        h = x * 2 if x.sum() > 0 else x * 3
        self.shift.data = h
        h.add_(1)
        return h * 2 if x.max() > 0 else h * self.shift


@pytest.mark.parametrize(
    "program, backend", [(Normalises, "inductor"), (AssignsAndWrites, "aot_eager")]
)
def test_the_weight_keeps_its_gradient(program, backend):
    assert_one_graph(program, BOTH_SIGNS, backend=backend)


def test_the_old_memory_stays_as_it_was():
    model = rewritten(Normalises)()
    before = model.state_dict()
    torch.compile(model, backend="aot_eager")(*BOTH_SIGNS[0])
    assert before["shift"].tolist() == [0, 0, 0]
    assert model.shift.tolist() == [-1, -2, -3]


def test_memory_that_is_in_use_keeps_the_breaks():
    assert_kept(SharesMemoryWithTheBatch, BOTH_SIGNS, "`.data`", backend="eager")


class Counts(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("steps", torch.ones((), dtype=torch.int64))

    def forward(self, x: Tensor):
        first = x[: self.steps]
        self.steps.data = self.steps + 1
        return first * 2


def test_assigning_a_buffer_does_not_fail_an_earlier_backward():
    model, weight = rewritten(Counts)(), torch.ones((), requires_grad=True)
    loss = weight * model.steps
    torch.compile(model, backend="aot_eager")(*BOTH_SIGNS[0])
    loss.backward()
    assert weight.grad == model.steps == 2


class Buffers(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("first", torch.zeros(3))
        self.register_buffer("second", torch.ones(3))


class ReturnsTheOldValue(Buffers):
    def forward(self, x: Tensor):
        old = self.first.view(3)
        h = x * 2 if x.sum() > 0 else x * 3
        self.first.data = h.detach() + 1
        return old


class Swaps(Buffers):
    def forward(self, x: Tensor):
        old = self.first.data
        h = x * 2 if x.sum() > 0 else x * 3
        self.first.data = self.second.data
        h = h * 2 if x.max() > 0 else h * 3
        self.second.data = old
        return h + self.first - 2 * self.second


class PassesItsMemoryOn(Buffers):
    def forward(self, x: Tensor):
        self.second.data = self.first
        h = x * 2 if x.sum() > 0 else x * 3
        self.first.data = h.detach() * 2
        return h


class WritesAndAssigns(Buffers):
    def forward(self, x: Tensor):
        self.first += 1
        h = x * 2 if x.sum() > 0 else x * 3
        self.first.set_(self.first + 1)
        return h


class WritesAViewAndAssigns(Buffers):
    def forward(self, x: Tensor):
        self.first[:2].add_(1)
        h = x * 2 if x.sum() > 0 else x * 3
        self.first.data = self.first + 1
        return h


class WritesTheNewMemory(Buffers):
    def forward(self, x: Tensor):
        self.first.data = self.second
        h = x * 2 if x.sum() > 0 else x * 3
        self.second.add_(1)
        return h + self.first


class FailsBetweenAssignments(Buffers):
    def forward(self, x: Tensor):
        try:
            return self.update(x)
        except ValueError:
            return x

    def update(self, x: Tensor):
        self.first.data = self.first + 1
        if x.sum() < 0:
            raise ValueError("negative")
        self.first.data = self.first * 2
        return x + self.first


def values_and_old_memory(model, call):
    seen = []
    for arguments in BOTH_SIGNS:
        old = model.first.detach(), model.second.detach()
        seen.append([t.tolist() for t in (call(*arguments), *old, model.first, model.second)])
    return seen


@pytest.mark.parametrize("program", Buffers.__subclasses__())
def test_a_buffer_and_its_old_memory_end_up_as_in_eager_mode(program):
    eager, model = program(), rewritten(program)()
    compiled = torch.compile(model, backend="aot_eager")
    assert values_and_old_memory(model, compiled) == values_and_old_memory(eager, eager)


class Averages(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(3))

    def forward(self, x: Tensor):
        h = x * 2 if x.sum() > 0 else x * 3
        self.mean.data = self.mean.data * 0.5 + h.detach()
        return h - self.mean.data


def test_a_moving_average_through_data_stays_one_graph():
    assert_one_graph(Averages, BOTH_SIGNS)


class Grows(Averages):
    def forward(self, x: Tensor):
        self.mean.data = torch.cat([self.mean, x.detach()])
        h = x * 2 if x.sum() > 0 else x * 3
        return h * len(self.mean)


def test_a_buffer_that_grows_has_its_new_size():
    compiled = torch.compile(rewritten(Grows)(), backend="aot_eager")
    assert compiled(torch.ones(3)).tolist() == [12, 12, 12]


class AveragesAfterALoop(Averages):
    def forward(self, x: Tensor):
        for _ in range(2):
            x = (x * (self.mean + 1)).sin()
            if x.mean() > 0:
                x = x * 0.5
        self.mean.data = self.mean * 0.5 + x.detach()
        return x


class ScalesByAViewInALoop(Averages):
    def forward(self, x: Tensor):
        for _ in range(2):
            x = (x + x * self.mean.view(1, 3)).sin()
            if x.mean() > 0:
                x = x * 0.5
        self.mean.data = self.mean * 0.5 + x.detach()[0]
        return x


def penalty_gradient(model):
    x = torch.tensor([1.0, 2.0, 3.0], requires_grad=True)
    (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), x)


@pytest.mark.parametrize("program", [AveragesAfterALoop, ScalesByAViewInALoop])
def test_an_assignment_that_torch_leaves_in_eager_mode_keeps_eager_gradients(program):
    compiled = torch.compile(rewritten(program)(), backend="aot_eager")
    torch.testing.assert_close(penalty_gradient(compiled), penalty_gradient(program()))
