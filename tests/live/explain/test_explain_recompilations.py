"""What `explain` says of compilations, failed guards and the recompile limit."""

import json
import re
from pathlib import Path

import pytest
import torch
from support.projects import write
from support.torch_releases import fails_before
from torch._dynamo.testing import CompileCounter

import transpile

explain = transpile.explain.with_options(backend="eager")
TAG = "a"


class Counting(torch.nn.Linear):
    step = 0

    def forward(self, x):
        h = super().forward(x)
        if h.sum() > 0:
            h = h * 2
        self.step += 1
        return h * self.step


class Remembering(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.seen, self.name = [], "<b>"

    def forward(self, x):
        self.seen.append(1)
        self.name += "!"
        return x * len(self.seen) * len(self.name)


class Annealing(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.rate = 1.0

    def forward(self, x):
        self.rate *= 0.5
        return torch.add(x, x, alpha=self.rate)


def compilations(report):
    return json.loads(report.to_json())["models"][0]["compilations"]


def guards(frame):
    return [(g["subject"], g["old"], g["new"], g["failures"], g["source"]) for g in frame["guards"]]


def test_one_input_shows_a_counter_up_to_the_limit_and_its_repair():
    model = Counting(3, 3)
    model.step = 3
    report = explain(model, torch.ones(3))
    before, after = (compilations(report)[side] for side in ("before", "after"))
    (frame,) = before["recompiled"]
    assert (before["count"], frame["compilations"], frame["limit"]) == (9, 8, 8)
    assert (frame["function"], frame["resumes"]) == ("forward", True)
    assert frame["source"] == "if h.sum() > 0:"
    assert guards(frame) == [("`self.step`", "3", "4", 8, "self.step += 1")]
    assert frame["guards"][0]["line"] == Counting.forward.__code__.co_firstlineno + 4
    assert frame["guards"][0]["file"].endswith(Path(__file__).name)
    assert after["count"] <= 2 and not any(one["limit"] for one in after["recompiled"])
    assert model.step == 3

    text = " ".join(str(report).split())
    assert "1 repaired; recompile limit hit under torch.compile " in text
    assert "compiled 8 times, hit the recompile limit of 8, and now runs uncompiled" in text
    assert "`self.step` changed: 3 -> 4, and 7 more times" in text
    assert re.search(r"Compiled 9 times before, [12] after, in 10 calls", text)


def test_an_annealed_float_has_its_line_although_the_backend_makes_its_guard():
    found = compilations(transpile.explain(Annealing(), torch.ones(3)))
    (frame,) = found["before"]["recompiled"]
    assert frame["limit"] == 8
    assert guards(frame) == [("`self.rate`", "1.0", "0.5", 8, "self.rate *= 0.5")]


def test_all_that_changes_is_named_in_the_layer_that_reads_it_and_shown_once():
    class Outer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = Remembering()

        def forward(self, x):
            return self.inner(x)

    with torch._dynamo.config.patch(recompile_limit=3):
        report = explain(Outer(), torch.ones(3))
    found = compilations(report)
    assert found["before"] == found["after"] and found["after"]["count"] == 3
    (frame,) = found["after"]["recompiled"]
    assert (frame["limit"], frame["source"]) == (3, "def forward(self, x):")
    assert ("`self.inner.name`", "'<b>'", "'<b>!'", 3, 'self.name += "!"') in guards(frame)
    assert ("the length of `self.inner.seen`", "0", "1", 3, "self.seen.append(1)") in guards(frame)
    title = "Recompiled under torch.compile and after repair"
    assert str(report).count("Recompiled") == 1 and title in str(report)
    page = report.to_html()
    assert f"<h2>{title}</h2>" in page and "<b>3 &#8594; 3</b>" in page
    assert "<code>self.inner.name</code> changed: &#x27;&lt;b&gt;&#x27; -&gt;" in page


@fails_before((2, 12), "a guard on an item of `*args` has no line")
def test_shapes_and_dtypes_are_counted_as_torch_counts_them():
    def double(x):
        return x * 2

    inputs = [torch.ones(2), torch.ones(3), torch.ones(4), torch.ones(4).double()]
    report = transpile.explain.with_options(backend="eager", more_inputs=inputs[1:])
    found = compilations(report(double, inputs[0]))
    compiled = torch.compile(double, backend=(counter := CompileCounter()))
    for x in inputs:
        compiled(x)
    assert found["before"] == found["after"] and found["after"]["count"] == counter.frame_count == 3
    assert guards(found["after"]["recompiled"][0]) == [
        ("the shape of `x`", "(2,)", "(3,)", 1, "return x * 2"),
        ("the dtype of `x`", "torch.float32", "torch.float64", 1, "return x * 2"),
    ]


def test_guards_that_compare_no_value_are_put_in_words():
    def add(x, y):
        return x + y

    x, y, column = torch.ones(2), torch.ones(2), torch.ones(3, 2)[:, 0]
    more = [(x, x), (torch.ones(3), torch.ones(3))]
    report = transpile.explain.with_options(backend="eager", dynamic=True, more_inputs=more)
    (frame,) = compilations(report(add, x, y))["after"]["recompiled"]
    assert guards(frame) == [("the aliasing of `x` and `y`", None, None, 1, "return x + y")]

    more = [(column, torch.ones(3))]
    report = transpile.explain.with_options(backend="eager", dynamic=True, more_inputs=more)
    (frame,) = compilations(report(add, x, y))["before"]["recompiled"]
    assert guards(frame) == [("the stride of `x`", "(1,)", "(2,)", 1, "return x + y")]


def test_a_read_that_is_decided_ahead_is_named_by_its_line():
    def repeat(x, n):
        for _ in range(n.item()):
            x = x * 2
        return x

    x = torch.ones(2)
    report = transpile.explain.with_options(backend="eager", more_inputs=[(x, torch.tensor(2))])
    (frame,) = compilations(report(repeat, x, torch.tensor(1)))["after"]["recompiled"]
    subject = "a value that is read ahead of the graph"
    assert guards(frame) == [(subject, None, None, 1, "for _ in range(n.item()):")]


def test_set_up_recompiles_once_however_often_the_model_is_rolled_back():
    class Caching(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table = None

        def forward(self, x):
            if self.table is None:
                self.table = torch.arange(3)
            return x + self.table

    found = compilations(explain(Caching(), torch.ones(3)))
    assert (found["calls"], found["before"]["count"], found["after"]["count"]) == (3, 2, 2)
    expected = ("the type of `self.table`", "None", "Tensor", 1, "if self.table is None:")
    assert guards(found["before"]["recompiled"][0]) == [expected]


def test_a_model_that_does_not_recompile_is_compiled_once_a_side_and_nothing_is_said():
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3), torch.nn.Dropout())
    counter = CompileCounter()
    report = transpile.explain.with_options(backend=counter)(model, torch.randn(4, 3))
    once = {"count": 1, "recompiled": []}
    assert counter.frame_count == 2
    assert compilations(report) == {"calls": 1, "before": once, "after": once}
    assert not re.search("Recompiled|Compiled|Compilations|limit", str(report) + report.to_html())


@fails_before((2, 13), "compiled objects share the mark that a frame is given up")
def test_a_limit_that_the_program_has_hit_already_is_reported_again():
    def tagged(x):
        global TAG
        TAG += "a"
        return x * len(TAG)

    with torch._dynamo.config.patch(recompile_limit=2):
        compiled = torch.compile(tagged, backend="eager")
        for _ in range(4):
            compiled(torch.ones(1))
        found = compilations(explain(compiled, torch.ones(1)))
    for side in ("before", "after"):
        (frame,) = found[side]["recompiled"]
        assert (frame["limit"], guards(frame)[0][:3]) == (2, ("`TAG`", "'aaaaa'", "'aaaaaa'"))


SCRIPT = """
    import torch

    class Net(torch.nn.Linear):
        mode, rates = "", [0.5**n for n in range(40)]

        def forward(self, x, step):
            h = super().forward(x) * len(self.mode)
            return h * self.rates[step]

    net = Net(3, 3)
    compiled = torch.compile(net, backend="eager")
    for step in range(40):
        {}.sum().backward()
"""


@pytest.fixture
def loop(command, tmp_path):
    def run(call, options):
        write(tmp_path, {"run.py": SCRIPT.format(call)})
        return command(f"explain {options} run.py")

    return run


def saved(name):
    return json.loads(Path(name).read_text())["models"][0]


def test_a_script_gives_more_calls_than_are_compared_for_an_argument_that_changes(loop):
    status, out, _ = loop("compiled(torch.ones(3), step)", "--json r.json")
    model = saved("r.json")
    assert (status, model["calls"], model["compilations"]["calls"]) == (0, 3, 16)
    (frame,) = model["compilations"]["before"]["recompiled"]
    assert (frame["compilations"], frame["limit"]) == (8, 8)
    assert guards(frame) == [("`step`", "0", "1", 8, "return h * self.rates[step]")]
    assert "      run.py:9  return h * self.rates[step]\n" in out


def test_what_a_script_sets_between_calls_is_seen_after_the_calls_that_are_compared(loop):
    loop("net.mode = 'ab'[: step // 5]; compiled(torch.ones(3), 0)", "--json r.json")
    (frame,) = saved("r.json")["compilations"]["after"]["recompiled"]
    assert (frame["compilations"], frame["limit"]) == (3, None)
    assert guards(frame)[0][:4] == ("`self.mode`", "''", "'a'", 2)


def test_a_baseline_fails_on_more_compilations_and_on_a_new_limit(loop):
    call = "net.mode = 'a' * min(step, {}); compiled(torch.ones(3), 0)".format
    assert loop(call(1), "--json two.json")[0] == 0
    assert loop(call(0), "--baseline two.json")[0] == 0

    status, out, _ = loop(call(7), "--baseline two.json --json eight.json")
    assert status == 1 and out.splitlines()[-3:] == [
        "Net: 8 compilations under torch.compile, up from 2",
        "Net: 8 compilations after repair, up from 2",
        "No break beyond the baseline, but recompilation has grown.",
    ]
    status, out, _ = loop(call(99), "--baseline eight.json --json limit.json")
    assert status == 1 and "up from" not in out
    assert "Net: recompile limit newly hit after repair: run.py:7\n" in out
    assert loop(call(99), "--baseline limit.json")[0] == 0


def test_a_baseline_without_counts_passes_with_a_note_and_a_damaged_one_is_refused(loop):
    old = json.loads(Path(__file__).with_name("saved").joinpath("version_1.json").read_bytes())
    Path("old.json").write_text(json.dumps(old))
    call = "net.mode += 'a'; compiled(torch.ones(3), 0)"
    status, out, err = loop(call, "--baseline old.json")
    assert status == 0 and "recompile limit hit" in out and "save it again" in err

    old["models"][0]["compilations"] = {"before": {"count": "1", "recompiled": []}}
    Path("old.json").write_text(json.dumps(old))
    status, _, err = loop(call, "--baseline old.json")
    assert status == 2 and "models[0].compilations.before.count must be a whole number" in err
