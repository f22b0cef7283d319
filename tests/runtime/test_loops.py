"""Loops that a tensor ends, and layers that a draw skips."""

from unittest import mock

import pytest
import torch
from support.programs import (
    BOTH_SIGNS,
    BOTH_SIGNS_TRACKED,
    POSITIVE,
    assert_kept,
    assert_one_graph,
)
from torch import nn

from transpile import runtime as rt


class Stack(nn.Module):
    rate = 0.0

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(3, 3), nn.Dropout()) for _ in range(2))

    def forward(self, x):
        for layer in self.layers:
            if self.training:
                draw = torch.rand([])
                if draw < self.rate:
                    continue
            x = layer(x)
        return x


class DroppingStack(Stack):
    rate = 0.5


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_rate_of_zero_folds_away_and_keeps_the_draw(backend):
    with torch._inductor.config.patch(fallback_random=True):
        (graph,) = assert_one_graph(Stack, BOTH_SIGNS, backend=backend).graphs
    assert "where" not in graph.code


def draws_for_nothing(x: torch.Tensor):
    return x if torch.rand(()) < 0.0 else x * 2


@pytest.mark.parametrize("calls", [BOTH_SIGNS, BOTH_SIGNS_TRACKED])
def test_an_unused_draw_still_moves_the_generator(calls):
    assert_one_graph(draws_for_nothing, calls)


def test_under_cuda_graphs_a_light_layer_that_draws_keeps_its_break(monkeypatch):
    monkeypatch.setattr("transpile.runtime._private.backends.uses_cuda_graphs", lambda _: True)
    with mock.patch.object(torch._dynamo.utils.log, "warning") as warn:
        assert_kept(DroppingStack, BOTH_SIGNS, "draws random numbers")
    assert not warn.called, "the restart left one of Dynamo's timers running"


def stops_early(items):
    def program(x):
        source = items()
        stop = False
        for _ in source:
            x, stop = rt.where(
                stop, lambda x: (x, True), lambda x: (x * 2, rt.lift(bool)(x.sum() > 9)), x
            )
            if rt.surely(stop):
                break
        return x, len(list(source))

    return program


@pytest.mark.parametrize(
    "items, reason",
    [
        (lambda: iter([1, 2, 3]), "outlives it"),
        (lambda: (n for n in range(3)), "outlives it"),
        (lambda: enumerate([1, 2, 3]), "outlives it"),
        (lambda: range(100), "more than 64 iterations"),
    ],
)
def test_further_iterations_must_not_show(items, reason):
    program = stops_early(items)
    assert_kept(program, [(POSITIVE,)], reason, new=program)


def walks_pairs(x: torch.Tensor):
    for index, (a, b) in enumerate(zip([1.0, 2.0, 3.0], (2, 3, 4), strict=True)):
        if x.sum() > 20:
            break
        x = x * a + b + index
    return x


def test_enumerate_and_zip_are_private():
    assert_one_graph(walks_pairs, BOTH_SIGNS_TRACKED)


class ExitsEarly(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(3, 3) for _ in range(3))

    def forward(self, x):
        for depth, layer in enumerate(self.layers):
            x = layer(x) * (depth + 1)
            if x.abs().max() > 1.5:
                break
        return x


def test_a_module_list_is_private():
    assert_one_graph(ExitsEarly, BOTH_SIGNS)


def halves(x: torch.Tensor):
    while x.max() > 1:
        x = x / 2
    return x + 1


def shrink(x):
    return x.div_(2)


def halves_in_place(x: torch.Tensor):
    while x.max() > 1:
        x = shrink(x)
    return x + 1


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_loop_with_no_budget(backend):
    assert_one_graph(halves, BOTH_SIGNS, backend=backend)


def test_a_loop_with_no_budget_may_not_need_gradients():
    assert_kept(halves, BOTH_SIGNS_TRACKED, "needs gradients")


def test_a_loop_with_no_budget_may_not_write():
    with torch.no_grad():
        assert_kept(halves_in_place, BOTH_SIGNS, "")
