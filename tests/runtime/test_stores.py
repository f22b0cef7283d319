"""Stores are lifted out of arms, and no write that something could read is dropped."""

import functools
import operator

import pytest
import torch
from support.programs import (
    BOTH_SIGNS,
    BOTH_SIGNS_TRACKED,
    NEGATIVE,
    POSITIVE,
    assert_kept,
    assert_one_graph,
    run,
)
from torch import nn

CALLS = [(NEGATIVE,), *BOTH_SIGNS, (NEGATIVE,)]


class Holder(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("left", torch.zeros(3))
        self.register_buffer("right", torch.ones(3), persistent=False)
        self.last, self.table, self.history = torch.zeros(3), {"best": torch.zeros(3)}, []
        self.count, self.mode = 0, "fast"

    def remember(self, x):
        self.last = x * 1

    def keep(self, x):
        self.history.append(x)

    def tally(self):
        self.count += 1

    def reset(self):
        self.mode = "fast"


class DifferentBuffers(Holder):
    def forward(self, x):
        if x.sum() > 0:
            self.register_buffer("left", x * 2)
        else:
            self.register_buffer("right", x * 3, persistent=False)
        return self.left - self.right


class ReadsItsOwnWrite(Holder):
    def forward(self, x):
        if x.sum() > 0:
            self.last = self.last + x
            y = self.last * 2
        else:
            y = self.last * 3
        return y


class StoresInHelper(Holder):
    def forward(self, x):
        if x.sum() > 0:
            self.remember(x)
            self.reset()
        return self.last + 1


class StoresInNestedArms(Holder):
    def forward(self, x):
        self.last = self.last + 1
        if x.sum() > 0:
            self.table["best"] = x * 1
            if x.max() > 4:
                self.last = self.table["best"] + self.last
                self.table["best"] = x * 2
        return self.table["best"] + self.last


@pytest.mark.parametrize(
    "program", [DifferentBuffers, ReadsItsOwnWrite, StoresInHelper, StoresInNestedArms]
)
def test_lifted(program):
    assert_one_graph(program, CALLS)


class CountsInHelper(Holder):
    def forward(self, x):
        if x.sum() > 0:
            self.tally()
        return x * 2


class CreatesAttribute(Holder):
    def forward(self, x):
        if x.sum() > 0:
            self.extra = x * 2
        return x + hasattr(self, "extra")


class CachesData(Holder):
    def forward(self, x):
        if x.sum() > 0:
            if not hasattr(self, "first"):
                self.first = torch.full((3,), 1.0) * x
            y = self.first + 0
        else:
            y = x * 1
        return y


class CachesSize(Holder):
    def forward(self, x):
        size = len(x)
        if x.sum() > 0:
            if not hasattr(self, "size"):
                self.size = torch.tensor(size)
            y = self.size + 0
        else:
            y = x.long().sum()
        return y


class ChangesPersistence(Holder):
    def forward(self, x):
        if x.sum() > 0:
            self.register_buffer("left", x * 2, persistent=False)
        else:
            self.register_buffer("left", x * 3, persistent=True)
        return self.left + 1


class Appends(Holder):
    def forward(self, x):
        if x.sum() > 0:
            self.keep(x * 2)
        return x + len(self.history)


class CachesState(Holder):
    def forward(self, x):
        self.remember(x)
        if x.sum() > 0:
            if not hasattr(self, "reference"):
                self.reference = self.last * 2
            y = self.reference + 0
        else:
            y = x * 1
        return y


def orders_keys(x):
    parts = {}
    if x.sum() > 0:
        parts["a"], parts["b"] = x + 1, x + 2
    else:
        parts["b"], parts["a"] = x + 3, x + 4
    return torch.cat(list(parts.values()))


def drop_last(table):
    return table.popitem()[1]


def removes_entry(x):
    table = {"a": x + 1, "b": x + 2}
    y = drop_last(table) if x.sum() > 0 else x * 2
    return y + len(table)


def removes_by(x, remove):
    table, seen = {"a": x + 1, "b": x + 2}, {1, 2}
    y = (remove(table, seen), x * 3)[1] if x.sum() > 0 else x * 2
    return y + len(table) + len(seen)


@pytest.mark.parametrize(
    "remove",
    [
        lambda table, _: dict.popitem(table),
        lambda table, _: functools.partial(table.popitem)(),
        lambda table, _: table.clear(),
        lambda table, _: table.pop("a"),
        lambda _, seen: seen.discard(1),
        lambda _, seen: seen.pop(),
        lambda _, seen: operator.isub(seen, {1}),
    ],
)
def test_every_way_to_remove_an_entry_keeps_the_break(remove):
    assert_kept(removes_by, [(POSITIVE, remove), (NEGATIVE, remove)], "an arm")


@pytest.mark.parametrize(
    "program, reason",
    [
        (CreatesAttribute, "later code reads it"),
        (ChangesPersistence, "only one arm creates"),
        (orders_keys, "different orders"),
        (Appends, "changes a list"),
        (removes_entry, "changes a dict"),
    ],
)
def test_refused(program, reason):
    assert_kept(program, CALLS, reason)


def test_a_cache_of_a_size_is_not_filled_early():
    first, _ = assert_one_graph(CachesSize, [(NEGATIVE[:2],), (POSITIVE,)]).calls
    assert "size" not in first["state"]


class Grows(Holder):
    """`limit` is an int until it is outgrown, and a tensor until it is reset."""

    def __init__(self):
        super().__init__()
        self.limit, self.note = 2, None
        self.original = nn.Buffer(torch.ones(3), persistent=False)

    def forward(self, x):
        needed, limit = x.max() + 1, self.limit
        if needed > limit:
            self.register_buffer("right", self.original / needed, persistent=False)
            self.limit = needed
            if needed > 5:
                self.note = "large"
        if needed < 2 and limit > 2:
            self.original = self.original.to(x.device)
            self.register_buffer("right", self.original, persistent=False)
            self.limit = 2
        return x * self.right


@pytest.mark.parametrize("program", [CountsInHelper, CachesData, CachesState, Grows])
def test_python_state_stays_exact(program):
    calls = [*CALLS, (POSITIVE,)]
    runs = assert_one_graph(program, calls), run(program, calls)
    ours, theirs = ([{n for n in call["state"] if n[0] != "_"} for call in r.calls] for r in runs)
    assert ours == theirs


class KeepsWorst(Holder):
    def forward(self, x):
        y = x.exp()
        if y.sum() > 1000:
            self.last = y
        return y + self.last


def test_a_store_that_is_not_made_keeps_no_gradient_history():
    model = assert_one_graph(KeepsWorst, BOTH_SIGNS_TRACKED).compiled
    assert not model.last.requires_grad


class StoresInsideAny(Holder):
    def is_large(self, item: torch.Tensor):
        if item > 1:
            self.mode = "slow"
        return item > 0

    def forward(self, x):
        return x + 1 if any(self.is_large(item).all() for item in x.unbind()) else x - 1


def test_an_item_that_any_does_not_reach_stores_nothing():
    assert_kept(StoresInsideAny, CALLS, "may not reach")
