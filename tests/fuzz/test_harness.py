"""The property test must notice a wrong runtime, and the sweep must outlive one."""

import argparse
import os
import runpy
import textwrap
import types

import pytest
import torch
from support import programs

import transpile.runtime
from fuzz.blame import Blame, blame
from fuzz.callers import Caller
from fuzz.check import Verdict, check
from fuzz.comparison import aspect_at, differences, facts
from fuzz.generator import generate
from fuzz.shrink import shrink
from fuzz.sweep import sweep
from fuzz.worker import Worker

PROGRAM = """\
import torch

def program(x: torch.Tensor):
    a = x * 2
    a = a + 1
    if x.min() > 0:
        a = x.sqrt()
    return a

CALLS = [(torch.tensor([1.0, 4.0], requires_grad=True),), (torch.zeros(2, requires_grad=True),)]

if __name__ == "__main__":
    pass
"""


def ungated(condition, then, otherwise, *operands):
    if torch.compiler.is_compiling():
        return torch.where(condition, then(*operands), otherwise(*operands))
    return then(*operands) if condition else otherwise(*operands)


def off_by_rounding(condition, then, otherwise, *operands):
    return (then(*operands) if condition else otherwise(*operands)) * (1 + 2e-7)


def wasteful(condition, then, otherwise, *operands):
    condition = condition.clone()
    torch._dynamo.graph_break()
    return then(*operands) if condition.clone() else otherwise(*operands)


@pytest.mark.parametrize(
    ("where", "failure"),
    [
        (ungated, "compiled gradients after backward"),
        (off_by_rounding, "eager result"),
        (wasteful, "more graphs"),
    ],
)
def test_a_wrong_runtime_fails(monkeypatch, where, failure):
    monkeypatch.setattr(transpile.runtime, "where", where)
    assert check(PROGRAM).failure == failure


def test_a_wrong_answer_that_torch_shares_is_not_a_failure():
    verdict = check(PROGRAM.replace("return a", "return a + torch.compiler.is_compiling()"))
    assert (verdict.failure, verdict.torchs_own) == ("", True)


MODULE = """\
import torch

class program(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(2))
        self.head = torch.nn.Parameter(torch.ones(2))
        self.register_buffer("mean", torch.ones(2))
        self.count = 0

    def forward(self, x: torch.Tensor, k: torch.Tensor):
{body}

CALLS = [(torch.ones(2), torch.tensor(0)), (-torch.ones(2), torch.tensor(5))] * 2
USE = {use}
"""


def module(body, use="backward all"):
    body = textwrap.indent(body.replace("; ", "\n"), " " * 8)
    return MODULE.format(body=body, use=use.split(", "))


def loaded(body, use="backward all"):
    return programs.load("harnessed", module(body, use))


def eager_facts(body, use, leader=None):
    program = loaded(body, use)
    caller = Caller(program.USE, leader)
    return facts(programs.run(program.program, program.CALLS, caller=caller)), caller


PLAIN = "return x * self.weight"
UNUSED_HEAD = "return x * self.weight + 0 * self.head"
# A right body, a wrong one with the same values, and what tells them apart.
SUBTLE = [
    ("return x", "return x.view(2)", "footprint: _ is _"),
    ("return x[0]", "return x[0].clone()", "footprint: _ shares memory with _"),
    ("return self.mean", "return self.mean.clone()", "footprint: _ is _"),
    ("a = x * 2; return a, a", "return x * 2, x * 2", "footprint: _ is _"),
    ("return x * 1", PLAIN, "footprint: _ requires gradients"),
    (PLAIN, f"self.mean = self.mean * 1; {PLAIN}", "footprint: _ is rebound"),
    (PLAIN, f"self.mean.mul_(1); {PLAIN}", "footprint: _ is written"),
    (PLAIN, f"k.mul_(1); {PLAIN}", "footprint: _ is written"),
    (PLAIN, f"self.cache = None; {PLAIN}", "state"),
    ("return {0: x}", "return {0: x, 1: None}", "result"),
    (PLAIN, UNUSED_HEAD, "gradients after backward"),
]


@pytest.mark.parametrize(("right", "wrong", "aspect"), SUBTLE)
def test_equal_values_are_not_enough(right, wrong, aspect):
    right_facts, wrong_facts = (eager_facts(body, "backward all")[0] for body in (right, wrong))
    assert aspect in map(aspect_at, differences(right_facts, wrong_facts, 0))
    runs = [programs.run(one.program, one.CALLS) for one in (loaded(right), loaded(wrong))]
    programs.assert_same_calls(runs[0], runs[0])
    with pytest.raises(AssertionError, match="compiled call 0"):
        programs.assert_same_calls(*runs, excuses=False)


JOINED = "return torch.stack([self.weight.sin(), {}]).unbind()"
APART = "return self.weight.sin(), {}"
# By use: a second result, and what differs if it shares an autograd node with the first.
SECOND_RESULTS = {
    "backward 0": ("(self.weight * 0).sqrt()", "gradients after backward"),
    "retain 0": ("self.head.sin()", "gradients after retain"),
    "backward 0, backward 1": ("self.head.sin()", "error after backward"),
}
SQUARE, FLAT_SQUARE = "return self.weight.square()", "return self.weight * self.weight.data * 2 - 1"
COUNT, LOOKUP = "self.count += 1", "a = x[k] * 1"
BY_IDENTITY = "return vars(x).setdefault('doubled', x * 2) * 1"
SHOWN_BY_USE = [
    (PLAIN, UNUSED_HEAD, "backward 0, step AdamW", "weights after step"),
    (PLAIN, UNUSED_HEAD, "backward 0, step SGD", "weights after step"),
    *(
        (APART.format(other), JOINED.format(other), use, aspect)
        for use, (other, aspect) in SECOND_RESULTS.items()
    ),
    (SQUARE, FLAT_SQUARE, "penalty 0", "gradients after penalty"),
    ("return x", "return x.clone()", "write 0", "arguments after write"),
    ("return self.mean", "return self.mean.clone()", "scale 0", "state after scale"),
    (f"{COUNT}; {LOOKUP}; return a", f"{LOOKUP}; {COUNT}; return a", "write 0", "state"),
    ("return x * 2", BY_IDENTITY, "refill arguments", "result"),
]


@pytest.mark.parametrize(("right", "wrong", "use", "aspect"), SHOWN_BY_USE)
def test_each_use_shows_its_fault(right, wrong, use, aspect):
    right_facts, wrong_facts = (eager_facts(body, use)[0] for body in (right, wrong))
    assert aspect in map(aspect_at, differences(right_facts, wrong_facts, 1e-4))


SELECT = "x = x * 2 if k > 0 else x * 3"
# The break in the loop makes torch.compile leave the whole frame to Python.
LOOPED = f"for _ in range(1):;     {SELECT}"
GATHER = "return x.gather(0, k.view(1))"
ROUTED = "a = x * self.head if k > 0 else x * self.weight; return a"
TWO_HEADS = f"a = self.head.sin(); {SELECT}; return a, x * self.weight"
SPOILT_BY_SELECT = [
    ("a = x * 2 if k > 0 else x; return a", "write 0", "footprint: _ is _"),
    (ROUTED, "backward 0, step AdamW", "gradients after backward"),
    (TWO_HEADS, "retain 1", "gradients after retain"),
    (f"{COUNT}; {SELECT}; {GATHER}", "backward 0", "state"),
    (f"{LOOPED}; try:;     {GATHER}; except RuntimeError:;     return x", "backward 0", "error"),
    (f"{LOOPED}; return (x * self.weight).sin()", "penalty 0", "error after penalty"),
]


@pytest.mark.parametrize(("body", "use", "aspect"), SPOILT_BY_SELECT)
def test_a_bare_select_fails_where_torch_alone_is_right(monkeypatch, body, use, aspect):
    monkeypatch.setattr(transpile.runtime, "where", ungated)
    assert check(module(body, use)).failure == f"compiled {aspect}"


def test_a_repair_that_reaches_the_recompile_limit_fails(monkeypatch):
    counter = types.SimpleNamespace(calls="")

    def restless(*arguments):
        counter.calls += "."
        return ungated(*arguments)

    monkeypatch.setattr(transpile.runtime, "where", restless)
    with torch._dynamo.config.patch(recompile_limit=2):
        assert check(module(f"{SELECT}; return x"), "eager").failure == "recompile limit"


def test_the_fixed_comparison_excuses_only_what_torch_alone_does():
    copies = "return x.clone() if torch.compiler.is_compiling() else x"
    wrong = loaded(copies)
    programs.compare(loaded(copies).program, wrong.program, wrong.CALLS[:1])
    with pytest.raises(AssertionError, match="result is argument"):
        programs.compare(loaded("return x").program, wrong.program, wrong.CALLS[:1])


@pytest.mark.parametrize(
    "slip",
    [
        "self.count += 1",
        "self.mean = self.mean * 2",
        "self.mean.add_(1)",
        "self.cache = 1",
        "x = x + self.head",
        "torch.rand(1)",
    ],
)
def test_a_difference_does_not_reach_the_next_call(slip):
    rest = "return (x * self.weight + self.head) * self.mean * torch.rand(2) + self.count"
    expected, leader = eager_facts(rest, "backward 0, step AdamW")
    actual, _ = eager_facts(f"if k == 0:;     {slip}; {rest}", "backward 0, step AdamW", leader)
    assert {place[0] for place in differences(expected, actual, 0)} == {0, 2}


def staged(*calls):
    """Facts with one value, or one error, for each stage of each call."""
    found = {}
    for call, values in enumerate(calls):
        for stage, value in enumerate(values):
            found[call, (stage, "use"), "error"] = "raised" if value is None else None
            found[call, (stage, "use"), "value"] = value or 0
    return found


@pytest.mark.parametrize(
    ("ours", "alone", "blamed"),
    [
        ([(1, 0), (0, 0)], [(0, 0), (0, 0)], (0, 0)),
        ([(1, 0), (0, 0)], [(1, 0), (0, 0)], None),
        ([(1, 0), (0, 0)], [(2, 0), (0, 0)], None),
        # After the same slip, torch is a fair judge of the next stage. After another, it is not.
        ([(1, 1), (0, 0)], [(1, 0), (0, 0)], (0, 1)),
        ([(1, 1), (0, 0)], [(2, 0), (0, 0)], None),
        ([(1, 1), (1, 0)], [(2, 0), (0, 0)], (1, 0)),
        ([(0, 1), (0, 0)], [(0, None), (0, 0)], None),
        ([(0, None), (0, 0)], [(0, 0), (0, 0)], (0, 1)),
    ],
)
def test_who_is_to_blame(ours, alone, blamed):
    found = blame(staged((0, 0), (0, 0)), staged(*ours), lambda: staged(*alone), 0)
    assert (found.ours and (found.ours[0], found.ours[1][0])) == blamed


def test_torch_alone_runs_only_upon_a_difference():
    assert blame(staged((0,)), staged((0,)), pytest.fail, 0) == Blame()


def test_a_program_can_go_through_transpile_compile(monkeypatch):
    assert check(PROGRAM, via="compile").one_graph
    monkeypatch.setattr(transpile.runtime, "where", ungated)
    assert check(PROGRAM, via="compile").failure == "compiled gradients after backward"


def test_shrinking_keeps_only_what_the_failure_needs():
    small = shrink(PROGRAM, lambda source: "sqrt" in source and "zeros" in source)
    assert "def program(x: torch.Tensor):\n    a = x.sqrt()\n    return a\n" in small
    assert "CALLS = [(torch.zeros(2, requires_grad=True),)]" in small


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_dying_worker_costs_one_seed(tmp_path, capsys):
    fatal = generate(1)
    worker = Worker(lambda source: os._exit(3) if source == fatal else Verdict(one_graph=True))
    options = argparse.Namespace(out=tmp_path, backend="aot_eager", via="fix", shrink=0)
    try:
        assert sweep(range(3), worker, options) == 1
    finally:
        worker.close()
    assert "one graph 2, torch's own 0, failures 1" in capsys.readouterr().out
    assert "exited with 3" in runpy.run_path(str(tmp_path / "seed_1.py"))["__doc__"]
