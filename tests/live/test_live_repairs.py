"""Which code `transpile.compile` reaches, and that the program stays the same."""

import functools
import logging
import random

import pytest
import torch
from support.living import assert_whole, compared, reasons, statuses
from support.programs import BOTH_SIGNS, BOTH_SIGNS_TRACKED, NEGATIVE, POSITIVE, load
from torch import nn

import transpile
from transpile.live.compiled import changes_of

logger = logging.getLogger("model")


def branch(x):
    if x.sum() > 0:
        return x.sin()
    return x.cos()


def bare_flag(x, flag):
    if flag:
        x = x + 1
    return x * 2


def test_a_name_that_only_the_run_shows_to_be_a_tensor(without_prologue):
    assert_whole(bare_flag, [(POSITIVE, torch.tensor(flag)) for flag in (True, False)])


def scaled_by(factor):
    def scale(x):
        return x * factor if x.sum() > 0 else x - factor

    return scale


def passing_through(function):
    @functools.wraps(function)
    def wrapper(*args):
        return function(*args) + 1

    return wrapper


TWICE, THRICE = scaled_by(2), scaled_by(3)


def closures(x):
    return TWICE(x) + THRICE(-x) + scaled_by(4)(x)


class Base(nn.Module):
    def forward(self, x):
        return x + 1


class Derived(Base):
    def __init__(self):
        super().__init__()
        self.__weight = nn.Parameter(torch.ones(3))

    @passing_through
    def forward(self, x):
        if x.sum() > 0:
            x = super().forward(x) * self.__weight
        return self.halved(x) + self.offset

    @staticmethod
    def halved(x):
        return x / 2 if x.max() > 1 else x

    @property
    def offset(self):
        return self.__weight if self.__weight.sum() > 0 else -self.__weight


def chatty(x):
    if x.isnan().any():
        raise ValueError("not a number")
    print("sum", x.sum())
    logger.warning("mean %s", x.mean())
    return x + 1


def breaks_in_a_loop(x):
    for _ in range(2):
        x = chatty(branch(x))
    return x


@pytest.mark.parametrize("program", [branch, closures, Derived, breaks_in_a_loop])
def test_functions_of_every_form(program, without_prologue):
    assert_whole(program, BOTH_SIGNS_TRACKED)


def test_a_guard_raises_the_original_error(without_prologue):
    outcome = assert_whole(chatty, [(POSITIVE,), (POSITIVE * torch.nan,), (NEGATIVE,)])
    assert outcome.calls[1]["error"] == ("ValueError", "not a number")


def likelihood(mean, variance):
    return nn.functional.gaussian_nll_loss(mean, mean * 2, variance)


def test_torchs_own_python_code(without_prologue):
    outcome = assert_whole(likelihood, [(POSITIVE, POSITIVE), (POSITIVE, NEGATIVE)])
    assert outcome.calls[1]["error"][0] == "ValueError"
    assert [change.function for change in changes_of(outcome.compiled)] == ["gaussian_nll_loss"]


class Busy(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.seen = nn.BatchNorm1d(3), []

    def forward(self, x):
        self.seen.append(len(x))
        x.add_(1)
        x = self.norm(x + torch.rand(2, 3))
        print("drawn", x.detach())
        return branch(x)


def test_probing_leaves_no_trace():
    assert_whole(Busy, [(POSITIVE,), (NEGATIVE,)])


def jittered(x):
    return branch(x + random.random())


def test_probing_takes_nothing_from_pythons_generator():
    random.seed(0)
    expected = jittered(POSITIVE), random.random()
    compiled = transpile.compile(jittered, backend="eager")
    random.seed(0)
    torch.testing.assert_close((compiled(POSITIVE), random.random()), expected)


def reshaped(x):
    if x.sum() > 0:
        x = x[:2]
    return x * 2


def test_a_repair_that_the_runtime_refuses_is_undone(without_prologue):
    code = reshaped.__code__
    outcome = compared(reshaped, BOTH_SIGNS)
    assert statuses(outcome.compiled) == ["kept"] and "shape" in reasons(outcome.compiled)
    assert reshaped.__code__ is code


def test_deciding_ahead_needs_no_source():
    source = "def f(x):\n    return x + 1 if x.sum() > 0 else x - 1\n"
    outcome = assert_whole(
        load("live_no_source", compile(source, "<string>", "exec")).f, BOTH_SIGNS
    )
    assert statuses(outcome.compiled) == ["repaired"] and not changes_of(outcome.compiled)


def partly_repairable(x):
    x = branch(x)
    torch._dynamo.graph_break()
    return chatty(x)


def test_repairs_on_both_sides_of_a_break_that_stays():
    outcome = compared(partly_repairable, BOTH_SIGNS)
    assert sorted(statuses(outcome.compiled)) == ["kept", "repaired", "repaired"]
    assert outcome.most_graphs_in_a_call == 2


class ConstantsAfterABreak(nn.Module):
    def forward(self, x):
        torch._dynamo.graph_break()
        shapes = torch.as_tensor([1, x.shape[0] - 1], dtype=torch.long)
        return self.resized(x * 2, shapes) + 1

    def resized(self, x, shapes):
        return x.split([shapes[0], shapes[1]])[1].sin()


def test_a_cure_in_a_caller_that_has_broken_before():
    assert compared(ConstantsAfterABreak, BOTH_SIGNS).most_graphs_in_a_call == 1


def skipped_anyway(x):
    for _ in range(2):
        if x.sum() > 0:
            x = x - 1
        torch._dynamo.graph_break()
    return x


def test_a_repair_in_a_frame_that_is_skipped_anyway_is_undone():
    code = skipped_anyway.__code__
    outcome = compared(skipped_anyway, BOTH_SIGNS)
    assert statuses(outcome.compiled) == ["kept", "kept"]
    assert skipped_anyway.__code__ is code


def behind_a_skipped_frame(x):
    for _ in range(2):
        torch._dynamo.graph_break()
        x = closures(x)
    return x


def test_breaks_behind_a_skipped_frame_are_found():
    assert compared(behind_a_skipped_frame, BOTH_SIGNS).most_graphs_in_a_call == 2


@torch.compiler.disable
def install(module):
    module.is_ready = True


class Lazy(nn.Module):
    is_ready = False

    def forward(self, x):
        x = x * 2
        for _ in range(2):
            if not self.is_ready:
                install(self)
            x = branch(x)
        return x


def test_set_up_on_the_first_call_costs_no_break_later():
    outcome = compared(Lazy, BOTH_SIGNS)
    assert outcome.graphs_in_last_call == 1
    assert sorted(statuses(outcome.compiled)) == ["repaired", "vanished"]


class LazyAndBroken(Lazy):
    def forward(self, x):
        x = super().forward(x) + 1
        torch._dynamo.graph_break()
        return x + 1


def test_set_up_vanishes_beside_a_break_that_stays():
    assert compared(LazyAndBroken, BOTH_SIGNS * 2).graphs_in_last_call == 2


class LazyLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.LazyLinear(3)

    def forward(self, x):
        return branch(self.linear(x))


def test_lazy_parameters_are_drawn_once():
    torch.manual_seed(0)
    expected = LazyLayer()(POSITIVE)
    torch.manual_seed(0)
    torch.testing.assert_close(transpile.compile(LazyLayer(), backend="eager")(POSITIVE), expected)


@functools.cache
def say_once(text):
    print(text)


def says_once(x):
    say_once("hello")
    return x + 1


def test_a_message_under_a_cache_is_not_repeated(capsys):
    say_once.cache_clear()
    compiled = transpile.compile(says_once, backend="eager")
    for _ in range(3):
        compiled(POSITIVE)
    assert capsys.readouterr().out == "hello\n"
