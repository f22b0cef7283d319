"""A break that stays in a loop makes Dynamo give up the function, so edits there gain nothing."""

import textwrap

import pytest
import torch
from support.programs import as_if_from_layers

import transpile

REPAIR = "x = -x if x.sum() > 0 else x\n"
READ = "x = x * x.max().item()\n"
BRANCH = "if x.max() > 1:\n    seen.append(x)\n"
SIZE = "x = x + torch.ones(int(x.max())).sum()\n"


def under(head, body):
    return f"{head}:\n{textwrap.indent(body, '    ')}"


def loop(body):
    return under("for _ in range(2)", body)


def source(body):
    return "import torch\n" + under("def step(x, seen, flag: bool = True)", f"{body}return x\n")


def rewrite(text):
    """Without the rule that would repair the breaks which these tests need."""
    return transpile.rewrite(text, ignore=["ahead"])


def is_in_skipped_frame(body):
    result = rewrite(source(body))
    assert rewrite(result.code).code == result.code
    withdrawn = [f for f in result.findings if "skips the whole frame" in f.message]
    assert bool(withdrawn) == (result.code == source(body))
    assert not any(finding.fixed for finding in withdrawn)
    return bool(withdrawn)


EXIT = "if x.max() > 1:\n    continue\nseen.append(x)\n"
SKIPPED_FRAME = [
    loop(BRANCH + REPAIR),
    loop(REPAIR + BRANCH),
    loop(under("if flag", REPAIR + BRANCH)),
    loop(BRANCH + under("if flag", REPAIR)),
    loop(READ + SIZE),
    loop(REPAIR + EXIT),
    under("while x.sum() > 9", f"seen.append(x)\n{REPAIR}x = x / 2\n"),
]


@pytest.mark.parametrize("body", SKIPPED_FRAME)
def test_edits_beside_such_a_break_are_withdrawn(body):
    assert is_in_skipped_frame(body)


@pytest.mark.parametrize("body", SKIPPED_FRAME)
def test_no_graph_would_have_held_those_edits(body, monkeypatch):
    monkeypatch.setattr("transpile.engine.module.is_in_skipped_frame", lambda *_: None)
    names, compiled = {}, []
    code = rewrite(source(body)).code
    assert code != source(body)
    exec(compile(code, "withdrawn.py", "exec"), names)

    def backend(graph, _):
        compiled.extend(node.meta.get("stack_trace", "") for node in graph.graph.nodes)
        return graph

    torch.compiler.reset()
    with as_if_from_layers():
        torch.compile(names["step"], backend=backend)(torch.full((3,), 8.0), [])
    numbers = [n for n, line in enumerate(code.splitlines(), 1) if "_rt." in line]
    assert not any(f"line {n}, in step" in stack for stack in compiled for n in numbers)


@pytest.mark.parametrize(
    "body",
    [
        REPAIR + BRANCH,
        REPAIR + loop(BRANCH),
        loop(BRANCH) + REPAIR,
        loop(REPAIR + BRANCH) + REPAIR,
        loop(REPAIR + loop(BRANCH)),
        loop(REPAIR + under("if flag", BRANCH)),
        loop(REPAIR + BRANCH.replace("if ", "if flag and ")),
        loop(REPAIR + BRANCH.replace("x.max() > 1", "1 < _ < x.max()")),
        loop(REPAIR + under("if flag", "continue\n") + BRANCH),
        loop(REPAIR + under("if flag", "return x\n") + BRANCH),
        loop(REPAIR + under("if flag", EXIT)),
        loop(REPAIR + under("if len(seen) > 1", "break\n") + EXIT),
        loop(REPAIR + EXIT.replace("continue", "break")),
        loop(REPAIR + EXIT.replace("continue", "return x")),
        loop(REPAIR + BRANCH + under("if flag", "return x\n")),
        loop(REPAIR) + under("else", BRANCH),
        loop(REPAIR + SIZE),
        loop(READ + "seen += [int(part.max()) for part in x]\n"),
        loop(REPAIR + under("def later(x: torch.Tensor)", BRANCH)),
        loop(under("def later(x: torch.Tensor)", f"{REPAIR}return x\n") + BRANCH),
        loop(REPAIR + BRANCH.replace(":\n", ":  # transpile: ignore\n")),
    ],
)
def test_edits_that_some_call_can_use_are_made(body):
    assert not is_in_skipped_frame(body)


@pytest.mark.parametrize("body", SKIPPED_FRAME)
def test_a_read_that_is_decided_ahead_is_no_break_that_stays(body):
    result = transpile.rewrite(source(body))
    assert result.findings and all(finding.fixed for finding in result.findings)


def test_no_read_is_marked_beside_a_break_that_stays():
    text = source(loop(BRANCH + BRANCH.replace("x.max()", "x.bernoulli().sum()")))
    assert transpile.rewrite(text).code == text


def test_the_break_that_stays_keeps_its_own_reason():
    repair, stay = rewrite(source(loop(REPAIR + BRANCH))).findings
    assert (repair.rule, repair.advice[:23]) == ("ternary", "repair that break first")
    assert stay.message == "an arm appends to `seen`"
