"""Loops and early returns in eager mode, in the corners where a flag could differ from a jump."""

import itertools
import textwrap

import pytest
import torch

import transpile

HEAD = "import torch\n\n\ndef step(x: torch.Tensor, n: int, items, note):\n"

PROGRAMS = {
    "iterator is consumed as far": """
        for item in items:
            if x.sum() > 2:
                break
            x = x + item
        return x
    """,
    "no turn leaves the names unbound": """
        for turn in range(n):
            y = x + turn
            if y.sum() > 2:
                break
        return y, turn
    """,
    "else runs only without a break": """
        for turn in range(n):
            if x.sum() < 0:
                x = x + 2
                continue
            elif x.sum() > 2:
                break
            x = x + 1
        else:
            note("else")
        return x
    """,
    "step is read before the body changes it": """
        count, note.step = 0, 1
        while count < 9 and x.sum() < 50:
            count += note.step
            note.step = note.step * 2
            x = x + 1
        return x, count
    """,
    "counter that is written in place": """
        count = start = note.__dict__.setdefault("count", torch.zeros(()).numpy())
        while count < n and x.sum() < 50:
            count += 1
            x = x + float(start)
        return x
    """,
    "inner break stays inner": """
        for outer in range(n):
            for inner in range(2):
                if x.sum() > 2:
                    break
                note(outer, inner)
                x = x + 1
            if x.sum() > 3:
                break
            x = x * 2
        return x
    """,
    "finally sees every turn": """
        for turn in range(n):
            try:
                note(turn)
            finally:
                note("finally")
            if turn == 1:
                with torch.no_grad():
                    if x.sum() > 0:
                        continue
                    note(torch.is_grad_enabled())
            x = x - 1
        return x
    """,
    "a generator yields around the loop": """
        yield x
        for turn in range(n):
            if x.sum() > 2:
                break
            x = x + 1
        yield x
    """,
    "a closure sees the last loop variable": """
        turn = -1
        current = lambda: turn
        for turn in range(n):
            note(current())
            if x.sum() + turn > 2:
                break
        return current()
    """,
    "the condition is asked once more than the budget": """
        done = 0
        while note(done) * x.sum() < 3 and done < n:
            done += 1
            x = x + done
        return x, done
    """,
    "the counter stops with the loop": """
        done = 0
        while True:
            y = x + done
            if y.sum() > 2:
                break
            done += 1
            if done >= n:
                break
            x = y
        return x, done
    """,
    "a return skips what follows the loop": """
        for turn in range(n):
            if x.sum() > 3:
                return x * turn
            if x.sum() < 0:
                break
            x = x + 1
        note("after")
        return x
    """,
    "the rest runs with gradients": """
        with torch.no_grad():
            if x.sum() > 2:
                note(torch.is_grad_enabled())
                return x + 1
            note(torch.is_grad_enabled())
        note(torch.is_grad_enabled())
        return x
    """,
}


def source_of(body):
    return HEAD + textwrap.indent(textwrap.dedent(body).lstrip("\n"), "    ")


def observe(code, value, n):
    namespace, notes, items = {}, [], iter(range(n))
    exec(code, namespace)
    try:
        result = namespace["step"](torch.tensor([value]), n, items, lambda *a: notes.append(a) or 1)
        result = list(result) if hasattr(result, "send") else result
    except NameError as error:
        result = error
    return repr(result), notes, list(items)


@pytest.mark.parametrize("name", PROGRAMS)
def test_eager_behaviour(name):
    source = source_of(PROGRAMS[name])
    result = transpile.rewrite(source)
    assert {finding.fixed for finding in result.findings} == {True}
    for value, n in itertools.product((-3.0, 0.0, 1.0, 5.0), (0, 1, 4)):
        assert observe(result.code, value, n) == observe(source, value, n)


def test_a_loop_is_one_finding_at_its_own_line():
    result = transpile.rewrite(source_of(PROGRAMS["else runs only without a break"]))
    assert [(finding.line, finding.rule) for finding in result.findings] == [(5, "loop-exit")]


def test_a_loop_stays_whole_without_the_rule_that_finishes_it():
    source = source_of(PROGRAMS["iterator is consumed as far"])
    result = transpile.rewrite(source, ignore=["ahead", "branch"])
    assert result.code == source
    assert [(finding.rule, finding.fixed) for finding in result.findings] == [("loop-exit", False)]


def test_a_refused_loop_does_not_hold_back_other_sites():
    body = """
        for _ in range(n):
            x = -x if x.min() < 0 else x
            if x.sum() > 2:
                break
            del items[0]
        return -x if x.max() < 0 else x
    """
    result = transpile.rewrite(source_of(body), ignore=["ahead"])
    verdicts = [(finding.rule, finding.fixed) for finding in result.findings]
    assert verdicts == [("loop-exit", False), ("ternary", True), ("ternary", True)]
    assert "_stop" not in result.code
