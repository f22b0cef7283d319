"""A snapshot sees each kind of mutation, and rolls it back in place."""

import array
import collections
import dataclasses
import functools
import logging
import random
import threading
import types

import numpy
import pytest
import torch
from torch import nn

from transpile.live.state.scopes import MODEL, PROGRAM
from transpile.live.state.snapshot import Snapshot

CALLS = 0


def snapshot_of(value, scope):
    snapshot = Snapshot([("it", value)], scope)
    snapshot.save_tensors(snapshot.tensors.values())
    return snapshot


def changed(snapshot):
    return [change.name for change in snapshot.changes()]


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    count: int = 0


class ReadOnly(dict):
    def __setitem__(self, key, value):
        raise TypeError

    clear = __delitem__ = __setitem__


class Counted:
    total = 0

    def __init__(self):
        self.count = 0

    def step(self):
        self.count += 1


class Local(threading.local):
    pass


def closure():
    count = 0

    def step():
        nonlocal count
        count += 1

    return step


def with_default(seen=[]):  # noqa: B006
    seen.append(1)


def call(function):
    function()


@pytest.mark.parametrize("scope", [PROGRAM, MODEL], ids=["program", "model"])
@pytest.mark.parametrize(
    ("make", "mutate", "name"),
    [
        (lambda: [1], list.clear, "it"),
        (lambda: {1}, set.clear, "it"),
        (lambda: collections.deque([1, 2], 2), lambda it: it.append(3), "it"),
        (lambda: ([1],), lambda it: it[0].pop(), "it[0]"),
        (ReadOnly, lambda it: it.update(a=1), "it['a']"),
        (lambda: collections.OrderedDict(a=1, b=2), lambda it: it.move_to_end("a"), "it"),
        (lambda: bytearray(1), lambda it: it.append(1), "it"),
        (lambda: array.array("i", [0]), lambda it: it.append(1), "it"),
        (lambda: numpy.zeros(2), lambda it: it.fill(1), "it"),
        (lambda: numpy.array([[1], None], dtype=object), lambda it: it[0].pop(), "it.flat[0]"),
        (lambda: iter([1, 2]), next, "it"),
        (random.Random, lambda it: it.random(), "it"),
        (numpy.random.RandomState, lambda it: it.rand(), "it"),
        (numpy.random.default_rng, lambda it: it.random(), "it"),
        (torch.Generator, lambda it: it.manual_seed(1), "it"),
        (Frozen, lambda it: object.__setattr__(it, "count", 1), "it.count"),
        (Counted, Counted.step, "it.count"),
        (Counted, lambda it: setattr(Counted, "total", 1), "Counted.total"),
        (Counted, lambda it: setattr(Counted, "cache", 1), "Counted.cache"),
        (types.SimpleNamespace, lambda it: setattr(it, "new", 1), "it.new"),
        (Local, lambda it: setattr(it, "new", 1), "it.new"),
        (nn.Identity, lambda it: it.add_module("inner", nn.ReLU()), "it.inner"),
        (closure, call, "count"),
        (lambda: with_default, call, "with_default.__defaults__[0]"),
        (lambda: Counted().step, call, "it.__self__.count"),
        (lambda: [1].pop, call, "it.__self__"),
        (lambda: functools.partial(Counted.step, Counted()), call, "it.args[0].count"),
    ],
)
def test_a_mutation_is_named_and_rolled_back(make, mutate, name, scope):
    value = make()
    snapshot = snapshot_of(value, scope)
    assert changed(snapshot) == []
    mutate(value)
    assert changed(snapshot) == [name]
    snapshot.restore()
    assert changed(snapshot) == []


def counts():
    global CALLS
    CALLS += 1


def test_globals_count_for_the_model_only_once_the_function_is_added():
    program, model = snapshot_of(counts, PROGRAM), snapshot_of(counts, MODEL)
    assert "CALLS" not in model.names
    model.add_globals(globals(), counts.__code__)
    counts()
    assert changed(program) == changed(model) == ["CALLS"]
    program.restore()
    assert CALLS == 0


def test_an_optimizer_is_rolled_back_with_the_program_but_is_not_the_models():
    weight = nn.Parameter(torch.ones(2))
    optimizer, weight.grad = torch.optim.Adam([weight]), torch.ones(2)
    optimizer.step()
    before, moment = weight.tolist(), optimizer.state[weight]["exp_avg"].tolist()
    snapshot = snapshot_of(optimizer, PROGRAM)
    optimizer.step()
    snapshot.restore()
    assert (weight.tolist(), optimizer.state[weight]["exp_avg"].tolist()) == (before, moment)
    assert not snapshot_of(optimizer, MODEL).tensors


def test_an_object_in_a_set_is_the_models():
    snapshot = snapshot_of({counted := Counted()}, MODEL)
    counted.step()
    assert changed(snapshot) == ["it[0].count"]


@pytest.mark.parametrize("scope", [PROGRAM, MODEL], ids=["program", "model"])
def test_what_other_threads_use_is_left_alone(scope):
    logger, batches = logging.Logger("own"), iter(torch.utils.data.DataLoader([1, 2]))
    snapshot = snapshot_of([logger, batches], scope)
    logger.setLevel(logging.ERROR)
    next(batches)
    snapshot.restore()
    assert (logger.level, next(batches).item()) == (logging.ERROR, 2)
