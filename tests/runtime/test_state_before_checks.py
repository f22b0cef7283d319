"""A check that follows a store: if it fails, the graph is rolled back and Python raises."""

import random

import pytest
import torch
from support.programs import BOTH_SIGNS, assert_kept, assert_one_graph, compare, rewritten
from torch import nn


class Observer(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("highest", torch.zeros(()))
        self.register_buffer("steps", torch.zeros(()))
        self.is_busy = False

    def forward(self, x: torch.Tensor):
        self.highest = torch.maximum(self.highest, x.max())
        self.steps.add_(1)
        print("observed")
        if x.min() < 0:
            raise ValueError(f"negative: {x.min().item()}")
        self.highest = self.highest + 1
        self.steps.add_(10)
        return x / self.highest


class WritesInAnArm(Observer):
    def forward(self, x: torch.Tensor):
        if x.max() < 5:
            self.steps.add_(1)
        self.highest = x.max()
        if x.min() < 0:
            raise ValueError("negative")
        return x + self.steps


class DividesByARead(Observer):
    def forward(self, x: torch.Tensor):
        self.highest = x.max()
        return x * (1 / x.max().item())


def checked(x: torch.Tensor):
    if x.min() < 0:
        raise ValueError("negative")
    return x


class CountsInFinally(Observer):
    def forward(self, x: torch.Tensor):
        try:
            self.is_busy = True
            return checked(x) * 2
        finally:
            self.is_busy = False
            self.steps = self.steps + 1


class DrawsAroundTheCheck(Observer):
    def forward(self, x: torch.Tensor):
        self.highest = torch.rand(()) + x.max()
        if x.min() < 0:
            raise ValueError("negative")
        return x + torch.rand(3)


class DrawsInPython(Observer):
    def forward(self, x: torch.Tensor):
        self.highest = x.max()
        return checked(x) * random.uniform(1, 1)


class WritesMuch(Observer):
    def __init__(self):
        super().__init__()
        self.register_buffer("history", torch.zeros(1 << 21, dtype=torch.uint8))

    def forward(self, x: torch.Tensor):
        self.highest = x.max()
        self.history.add_(1)
        return checked(x) * 2


@pytest.mark.parametrize(
    "program", [Observer, WritesInAnArm, DividesByARead, CountsInFinally, DrawsAroundTheCheck]
)
def test_state_is_that_of_eager_mode(program):
    compiled = assert_one_graph(program, BOTH_SIGNS)
    assert [bool(call["error"]) for call in compiled.calls] == [False, True, False]
    assert "transpile.effect" not in compiled.graphs[0].code, "the check waits inside the graph"


def test_under_inductor():
    assert_one_graph(WritesInAnArm, BOTH_SIGNS, backend="inductor")


def test_a_draw_in_python_after_a_check_that_fails_is_not_made():
    compare(DrawsInPython, rewritten(DrawsInPython), BOTH_SIGNS)


def test_a_graph_that_cannot_be_rolled_back_keeps_the_break():
    assert_kept(WritesMuch, BOTH_SIGNS, "changes of state would be lost if it raised")
