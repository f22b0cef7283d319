"""What each read depends on, which repair it got, and how many graphs that costs."""

import json
import logging
from pathlib import Path

import pytest
import torch
from support.projects import write
from torch import nn

import transpile
from transpile.errors import UsageError
from transpile.live.compiled import handlings_of
from transpile.saved_report import read_report

X, SHORT, LONG = torch.ones(9, 3), torch.tensor([2, 3]), torch.tensor([5, 6])
FIELDS = "repair", "inputs", "obstacle", "has_symbols", "variants"
WEIGHT = "it depends on the weight `self.fc.weight`"


def rows(report):
    (model,) = json.loads(report.to_json())["models"]
    return [tuple(one[field] for field in FIELDS) for one in model["breaks"]]


class EachRepair(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.limit = nn.Linear(3, 3, bias=False), nn.Buffer(torch.tensor(8))

    def forward(self, x, lengths, mask=None):
        if (lengths < 0).any():
            raise ValueError("negative")
        h = self.fc(x)
        if mask.all():
            h = h + 1
        h = h * h.max().item()
        print("halfway")
        if lengths.sum() > self.limit:
            h = torch.cat([h, h])
        h = h[: lengths.max()]
        return h[: int(torch.tensor([9, 2]).max())]


@pytest.fixture(scope="module")
def report():
    more = [((X, LONG), {"mask": SHORT > 2})]
    return transpile.explain.with_options(more_inputs=more)(EachRepair(), X, SHORT, mask=SHORT > 0)


def test_the_json_has_each_repair_and_what_it_reads(report):
    assert rows(report) == [
        ("check", ["lengths"], "", False, 0),
        ("select", ["mask"], "", False, 0),
        ("number", [], WEIGHT, False, 0),
        ("message", [], "", False, 0),
        ("ahead", ["lengths", "self.limit"], "", False, 2),
        ("ahead", ["lengths"], "", True, 2),
        ("constant", [], "", False, 0),
    ]


def test_the_table_and_the_page_say_the_same(report, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    table, page = str(report), report.to_html()
    for how, source in (
        ("decided ahead of the graph and guarded as a constant; 2 graph variants", "lengths"),
        ("decided ahead of the graph and passed in as a SymInt; 2 graph variants", "lengths"),
        ("both arms run, and a select picks the result", "mask"),
    ):
        assert f"    how: {how}\n    depends on: `{source}`" in table
        assert f"<b>How:</b> {how}</p><p><b>Depends on:</b> <code>{source}</code>" in page
    assert "    depends on: the weight `self.fc.weight`\n" in table


class Kept(EachRepair):
    def forward(self, x):
        h = self.fc(x)
        if h.sum() > 0:
            h = h[:2]
        return h + 1


def test_a_kept_break_says_why_it_is_not_decided_ahead(monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    report = transpile.explain(Kept(), X)
    assert rows(report) == [(None, [], WEIGHT, False, 0)]
    assert f"of the result\n    not decided ahead: {WEIGHT}\n    what to do: " in str(report)
    assert "<b>Not decided ahead:</b> it depends on the weight <code>" in report.to_html()


def nested(x, lengths):
    if x.sum() > 0:
        if lengths.sum() > 8:
            x = x[:2]
        return x[1:]
    return x + 1


def test_a_site_that_the_latest_variant_does_not_reach_has_its_count():
    more = [(X, LONG), (-X, LONG)]
    report = transpile.explain.with_options(more_inputs=more)(nested, X, SHORT)
    assert rows(report) == [("ahead", ["x"], "", False, 3), ("ahead", ["lengths"], "", False, 3)]


def unrolled(x, count):
    for _ in range(count.item()):
        x = x.sin()
    return x * 2


def test_a_read_that_keeps_changing_gives_its_reason_once(caplog, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    calls = [(X, torch.tensor(count)) for count in range(2, 8)]
    report = transpile.explain.with_options(more_inputs=calls[1:])(unrolled, *calls[0])
    assert str(report).count("keeps changing") == 1 and "variant" not in str(report)

    torch.compiler.reset()
    compiled = transpile.compile(unrolled, backend="eager")
    with caplog.at_level(logging.INFO, "transpile.compile"):
        for call in calls:
            compiled(*call)
    lines = [record.message for record in caplog.records if record.name == "transpile.compile"]
    assert [line.count("keeps changing") for line in lines] == [0, 1]


def with_closure():
    limit = torch.tensor(8)
    return lambda x, lengths: x[:2] if lengths.sum() > limit else x


class Bound:
    def __init__(self):
        self.limit = torch.tensor(8)

    def run(self, x, lengths):
        return x[:2] if lengths.sum() > self.limit else x


@pytest.mark.parametrize(
    ("model", "name"), [(with_closure(), "limit"), (Bound().run, "self.limit")]
)
def test_inputs_have_the_names_that_the_code_gives_them(model, name):
    compiled = transpile.compile(model, backend="eager")
    compiled(X, SHORT)
    assert [one.read.inputs for one in handlings_of(compiled).values()] == [("lengths", name)]


SCRIPT = """
    import torch

    def pick(x, mask):
        return x[mask.nonzero()[:, 0]] + 1

    def repeat(x):
        y = x * 2
        if x.sum() > 0:
            y = torch.cat([y, y])
        return y + 1

    x = torch.ones(3)
    torch.compile(pick)(x, x > 0), torch.compile(repeat)(x)
"""


@pytest.fixture
def saved(command, tmp_path):
    write(tmp_path, {"run.py": SCRIPT})
    assert command("explain --json r.json run.py")[0] == 0
    return Path("r.json")


def test_fix_writes_only_the_mark_for_a_read_that_was_decided_ahead(command, saved):
    assert [one.repair for one in read_report(saved).breaks] == ["ahead", "ahead"]
    assert command("fix --from r.json")[0] == 0
    source = Path("run.py").read_text()
    assert "x[_rt.ahead(mask).nonzero()[:, 0]]" in source
    assert "if _rt.ahead(x.sum() > 0):\n        y = torch.cat([y, y])\n" in source
    status, out, _ = command("explain --baseline r.json run.py")
    assert (status, out.count(": no graph breaks\n")) == (0, 2)


def test_plain_code_gets_no_select_that_the_runtime_refused(command, saved):
    before = Path("run.py").read_text()
    _, out, err = command("fix --plain --from r.json")
    assert Path("run.py").read_text() == before
    assert (out + err).count("decided it ahead of the graph") == 2


def test_a_repair_of_a_later_release_opens_and_a_damaged_one_does_not(tmp_path):
    report = json.loads((Path(__file__).with_name("saved") / "version_1.json").read_bytes())
    first, path = report["models"][0]["breaks"][0], tmp_path / "r.json"
    first["repair"] = "unheard of"
    path.write_text(json.dumps(report))
    assert [one.repair for one in read_report(path).breaks] == ["unheard of", None, None, None]
    first["repair"] = 3
    path.write_text(json.dumps(report))
    with pytest.raises(UsageError, match=r"breaks\[0\]\.repair must be text"):
        read_report(path)
