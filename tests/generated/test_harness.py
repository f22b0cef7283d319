"""The property test must notice a wrong runtime, and the sweep must outlive one."""

import argparse
import os
import runpy

import pytest
import torch

import transpile.runtime
from generated.check import Verdict, check
from generated.generator import generate
from generated.shrink import shrink
from generated.sweep import sweep
from generated.worker import Worker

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
