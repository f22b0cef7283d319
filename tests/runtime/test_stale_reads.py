"""What was read from a buffer does not change when the joined graph writes that buffer."""

import pytest
import torch
from support.programs import BOTH_SIGNS_TRACKED, assert_one_graph
from torch import nn


class Buffers(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("step", torch.tensor(1))
        self.register_buffer("queue", torch.ones(3))
        self.register_buffer("table", torch.ones(5000))


class ReadsThenWrites(Buffers):
    def forward(self, x):
        queue, same, double = self.queue.clone().detach(), self.queue * 1, self.table * 2
        y = (x * queue).sin() + (x * same).cos() + (x[0] * double).sum() + x * self.step.item()
        print("between")
        self.queue.copy_(x.detach())
        self.table += 1
        self.step += 1
        return y


class WritesThenReads(Buffers):
    def forward(self, x):
        self.table -= 0.25
        print("between")
        return (x[0] + 1).sin() * self.table


class ReturnsOldValues(Buffers):
    def forward(self, x):
        at, step = x[:1].detach().abs().long(), self.step.item()
        self.queue[at] += 1
        between = self.queue.clone()
        print("between")
        self.queue[at - 1] += 5
        self.step += 1
        return x * 2, step, between


@pytest.mark.parametrize("program", [ReadsThenWrites, WritesThenReads, ReturnsOldValues])
def test_under_inductor(program):
    assert_one_graph(program, BOTH_SIGNS_TRACKED, backend="inductor")
