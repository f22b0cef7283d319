"""Runs a program as written and under transpile.compile, and compares the two."""

import importlib.util
import sys
from textwrap import dedent

import torch

import transpile
from support.programs import assert_same_calls, run, until_replayed
from transpile.live.compiled import verdicts_of


class Counting:
    """A backend that counts the graphs that it compiles, and those that run."""

    def __init__(self):
        self.compiled = self.runs = 0

    def __call__(self, graph, inputs):
        self.compiled += 1

        def counted(*arguments):
            self.runs += 1
            return graph(*arguments)

        return counted

    def runs_in(self, call, *args):
        before = self.runs
        call(*args)
        return self.runs - before


def compared(program, calls, backend="aot_eager", **options):
    calls = until_replayed(calls)
    expected = run(program, calls)
    compiled = run(program, calls, backend, compiler=transpile.compile, **options)
    assert_same_calls(expected, compiled)
    return compiled


def assert_whole(program, calls, **options):
    """One graph from the first call on, for a program that has a break."""
    assert run(program, calls[:1], "eager").breaks, "the original has no break to repair"
    outcome = compared(program, calls, **options)
    verdicts = [str(verdict) for verdict in verdicts_of(outcome.compiled)]
    assert (outcome.breaks, outcome.most_graphs_in_a_call) == (0, 1), verdicts
    return outcome


def statuses(compiled):
    return [verdict.status for verdict in verdicts_of(compiled)]


def reasons(compiled):
    return " ".join(verdict.reason for verdict in verdicts_of(compiled))


def imported(path, source, monkeypatch):
    path.write_text("import torch\n" + dedent(source))
    spec = importlib.util.spec_from_file_location(f"{path.parent.name}_{path.stem}", path)
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, spec.name, module)
    # The loader's .pyc would hide a second text of the same length, written in the same second.
    exec(compile(path.read_bytes(), str(path), "exec"), vars(module))
    return module


def assert_equal_on(calls, compiled, original):
    for args in calls:
        torch.testing.assert_close(compiled(*args), original(*args))
