"""A guard raises what the original did, and nothing that it protects happens.

PYTEST_DONT_REWRITE: the programs here must keep their own `assert` statements.
"""

import contextlib
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.programs import (
    BOTH_SIGNS,
    NEGATIVE,
    POSITIVE,
    assert_kept,
    assert_one_graph,
    compare,
    run,
)
from support.programs import rewritten as new
from torch import nn
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

from transpile import runtime as rt
from transpile.runtime._private import releases


def checked(x):
    if x.min() < 0:
        raise ValueError("negative")
    return x + 1


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(3))
        self.weight, self.norm = nn.Parameter(torch.ones(3)), nn.BatchNorm1d(1)
        self.last = torch.zeros(3)


class UpdatesAfter(Counter):
    def forward(self, x):
        y = checked(x)
        self.total.add_(x)
        self.total[torch.tensor([0])] = 7.0
        with torch.no_grad():
            self.weight.sub_(0.5)
        self.last = y
        return self.norm(y[:, None]) * self.weight


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_no_update_after_a_failed_guard(backend):
    assert_one_graph(UpdatesAfter, BOTH_SIGNS, backend=backend)


def lookups(table, position):
    ids = (position * 2).long()
    if ids.min() < 0:
        raise ValueError("negative id")
    if (ids >= len(table)).any():
        raise KeyError("unknown id")
    return table[ids].sum(-1) + table.gather(1, ids[:4, None] % 4).sum() + 6 // (ids + 1)


def look_up_with_two_threads():
    torch.set_num_threads(2)
    table = torch.rand(5000, 64)
    positions = [torch.full((40_000,), value) for value in (3.0, 1e7, -0.5, 4.0)]
    assert_one_graph(lookups, [(table, position) for position in positions], backend="inductor")


def test_no_lookup_after_a_failed_guard():
    """In a process of its own: a lookup out of range inside a parallel kernel aborts."""
    here = Path(__file__).parent
    script = f"import sys; sys.path += {[str(here), str(here.parent)]}\n"
    script += "import test_guards; test_guards.look_up_with_two_threads()"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def without_gradients(x):
    with torch.no_grad(), torch.autocast("cpu"):
        return checked(x)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_modes_are_restored(backend):
    assert_one_graph(without_gradients, BOTH_SIGNS, backend=backend)
    assert not torch.is_autocast_enabled("cpu")


class UpdatesBufferBefore(Counter):
    def forward(self, x):
        self.total.add_(1)
        return checked(x)


class UpdatesDataBefore(Counter):
    def forward(self, x):
        self.total.data.add_(1)
        return checked(x)


def caught(x):
    try:
        return checked(x)
    except ValueError:
        return x * 0


def caught_around_with(x):
    try:
        with torch.no_grad():
            return checked(x)
    except ValueError:
        return x * 0


def steps(x):
    yield checked(x)


def caught_from_generator(x):
    source = steps(x)
    try:
        return next(source)
    except ValueError:
        return x * 0


def suppressed(x):
    with contextlib.suppress(ValueError):
        x = checked(x)
    return x * 2


@pytest.mark.parametrize(
    "program, reason",
    [
        (caught, "`try`"),
        (caught_around_with, "`try`"),
        (caught_from_generator, "`try`"),
        (suppressed, "context manager"),
    ],
)
def test_refused(program, reason):
    assert_kept(program, BOTH_SIGNS, reason)


class Switch:
    def __init__(self):
        self.is_on = False


SWITCH = Switch()


def puts_a_flag_back(x):
    SWITCH.is_on = True
    try:
        return checked(x)
    finally:
        SWITCH.is_on = False


def checks_all(x: torch.Tensor):
    torch._check_tensor_all_with(KeyError, x > 0, lambda: f"got {x}")
    return x.log()


def count_check(condition):
    torch._check_value(condition, lambda: "too few")


def checks_a_count(x: torch.Tensor):
    count_check(x[x > 0].numel() == 3)
    return x * 2


@pytest.mark.parametrize(
    "program",
    [UpdatesBufferBefore, UpdatesDataBefore, puts_a_flag_back, checks_all, checks_a_count],
)
def test_accepted(program):
    assert assert_one_graph(program, BOTH_SIGNS).calls[1]["error"]
    assert not SWITCH.is_on


def after_another_break(x):
    torch._dynamo.graph_break()
    y = x * 2
    if y.min() < 0:
        raise ValueError(f"{y}")
    return y


def test_assigning_a_local_is_no_change_of_state():
    assert compare(after_another_break, new(after_another_break), BOTH_SIGNS).refusals == []


class AssertsAfterUpdate(Counter):
    def forward(self, x):
        self.last = x * 1
        assert (x > 0).all(), "not positive"
        return x * 2


def test_an_assert_that_had_no_break_gains_none():
    ours = compare(AssertsAfterUpdate, new(AssertsAfterUpdate), BOTH_SIGNS)
    assert (run(AssertsAfterUpdate, BOTH_SIGNS, "aot_eager").breaks, ours.breaks) == (0, 0)
    assert ours.calls[1]["error"] == ("AssertionError", "not positive")


def asserts_negation(x):
    assert not (x < 0).any(), "negative"
    return x.sin()


def asserts_in_checkpoint(x):
    return checkpoint(asserts_negation, x, use_reentrant=False)


def test_any_other_assert_keeps_its_class():
    assert_kept(asserts_in_checkpoint, BOTH_SIGNS, "higher-order")


def guards_shape(x, size):
    if size.sum() != len(x) or size.max() > 2:
        raise ValueError("wrong size")
    return x @ torch.ones(2)


def test_guard_that_protects_a_shape():
    assert_kept(guards_shape, [(POSITIVE, torch.tensor(3))], "fails on the inputs that it rejects")


def guard_then_vmap(x):
    return torch.vmap(lambda index: x[index[None]])(checked(x).long() % 3)


def test_guard_ahead_of_vmap():
    assert_one_graph(guard_then_vmap, BOTH_SIGNS)


def test_traceback_names_the_raise():
    torch._dynamo.reset()
    line = checked.__code__.co_firstlineno + 2
    for function in (new(checked), torch.compile(new(checked), backend="aot_eager")):
        with pytest.raises(ValueError) as raised:
            function(NEGATIVE)
        assert ("checked", line) in [(entry.name, entry.lineno + 1) for entry in raised.traceback]


@pytest.mark.parametrize("has_gradients", [True, False])
def test_lite_mode_keeps_the_break_where_torch_would_fail(has_gradients, monkeypatch, capsys):
    def step(x, weight):
        y = x @ weight
        rt.guard(y.min() < 0, lambda: KeyError("negative"))
        rt.defer(print)("passed")
        return y @ weight + y.detach().histc(1)  # which keeps the effects inside the graph

    monkeypatch.setattr(releases, "LITE_MODE_TAKES_EFFECTS", False)
    torch.compiler.reset()
    counters.clear()
    compiled, weight = torch.compile(step, mode="lite"), torch.full((1, 1), 2.0, requires_grad=True)
    with torch.set_grad_enabled(has_gradients):
        assert compiled(torch.ones(1, 1), weight).item() == 5
        pytest.raises(KeyError, compiled, -torch.ones(1, 1), weight)
    assert capsys.readouterr().out == "passed\n"
    assert any("lite mode" in reason for reason in counters["graph_break"]) == has_gradients
