"""People commit reports. One of the first version must work for ever."""

import json
import shutil
from pathlib import Path

import pytest

from transpile.live.explain.baseline import regressions
from transpile.live.explain.places import Place
from transpile.live.explain.results import GraphBreak
from transpile.observations import BreakKind, Observation
from transpile.saved_report import SavedBreak, read_report

SAVED = Path(__file__).with_name("saved")


@pytest.fixture
def project(tmp_path):
    shutil.copytree(SAVED, tmp_path, dirs_exist_ok=True)


def fields(value, path=""):
    if isinstance(value, dict):
        return {one for key, item in value.items() for one in fields(item, f"{path}.{key}")}
    if isinstance(value, list):
        return {one for item in value for one in fields(item, f"{path}[]")}
    return {(path, type(value))}


def test_version_1_opens():
    found = read_report(SAVED / "version_1.json").breaks
    assert [(b.observation.line, b.observation.kind.value, b.status) for b in found] == [
        (7, "branch", "repaired"),
        (9, "message", "repaired"),
        (10, "scalar", "repaired"),
        (11, "branch", "kept"),
    ]
    assert found[0].observation.tensors == {"flag", "x"}
    assert (found[1].file, found[1].source) == ("version_1.py", 'print("größe", x.shape)')


def test_a_report_that_lists_differences_opens_whole(tmp_path):
    report = json.loads((SAVED / "version_1.json").read_bytes())
    report["models"][0]["differences"] = [{"kind": "alias-became-copy", "subjects": ["output"]}]
    (tmp_path / "report.json").write_text(json.dumps(report))
    assert (
        read_report(tmp_path / "report.json").breaks == read_report(SAVED / "version_1.json").breaks
    )


def test_version_1_is_a_baseline_and_a_new_report_has_all_its_fields(command, project):
    options = "--baseline version_1.json --json new.json --latency --backend eager"
    assert command(f"explain {options} version_1.py")[0] == 0
    old, new = (json.loads(Path(name).read_bytes()) for name in ("version_1.json", "new.json"))
    assert fields(old) <= fields(new)
    assert old["models"][0].keys() <= new["models"][0].keys()


@pytest.mark.parametrize(("style", "call"), [("", "_rt.where(flag"), ("--plain", "torch.where(")])
def test_version_1_drives_fix(command, project, style, call):
    assert command(f"fix {style} --from version_1.json")[0] == 0
    source = Path("version_1.py").read_text(encoding="utf-8")
    assert call in source and "if flag:" not in source


def now(line, source, status="repaired", function="f", file="pack/a.py"):
    place = Place(file, line, False, source)
    return GraphBreak(place, function, BreakKind.BRANCH, "", (), status)


def then(line, source, status="repaired", function="f"):
    seen = Observation(line, BreakKind.BRANCH, frozenset())
    return SavedBreak("pack/a.py", False, function, source, status, seen)


@pytest.mark.parametrize(
    ("breaks", "baseline", "expected"),
    [
        ([now(9, "if a>b: # why", function="g")], [then(1, "if a > b:")], []),
        ([now(1, "if a:", file="src/pack/a.py")], [then(1, "if a:")], []),
        ([now(1, "if a:", file="pack/b.py")], [then(1, "if a:")], [(1, "new graph break")]),
        ([now(1, "print('#1')")], [then(1, 'print("#2")')], [(1, "new graph break")]),
        ([now(1, "if a:"), now(5, "if a:")], [then(5, "if a:")], [(1, "new graph break")]),
        ([now(1, "if a:", "kept")], [then(1, "if a:")], [(1, "no longer repaired")]),
        ([now(1, "if a:")], [then(1, "if a:", "kept"), then(2, "if b:")], []),
        (
            [now(3, "if a:"), now(5, "if a:", "kept")],
            [then(1, "if a:"), then(3, "if a:", "kept")],
            [],
        ),
    ],
)
def test_what_counts_as_a_new_break(breaks, baseline, expected):
    assert [(one.place.line, how) for one, how in regressions(breaks, baseline)] == expected
