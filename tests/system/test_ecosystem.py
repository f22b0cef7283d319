"""Each of the ecosystem's checks can fail. The real libraries are for scripts/ecosystem."""

import sys
from pathlib import Path

import pytest
from support.projects import write

sys.path.append(str(Path(__file__).parents[2]))

from benchmarks.ecosystem import fixing, sample  # noqa: E402
from benchmarks.ecosystem.__main__ import CHECKS  # noqa: E402
from benchmarks.ecosystem.libraries import Copies, Library  # noqa: E402

SOURCE = '''\
def double(x: int) -> int:
    """
    >>> double(2)
    4
    """
    return x * 2  # twice
'''
BRANCH = "import torch\n\n\ndef f(x: torch.Tensor):\n    return x if x.any() else -x\n"


def copies(root, before, after, **options):
    library = Library("tiny", "1", 88, doctests=("tiny",), **options)
    for side, text in ("before", before), ("after", after):
        write(root / side, {"tiny/__init__.py": "", "tiny/ops.py": text})
    return Copies(library, root / "before", root / "after", root / "packages")


@pytest.mark.parametrize(
    "check, old, new, fault",
    [
        ("compile", "def double", "return\ndef double", "outside function"),
        ("comments", "  # twice", "", "lost `# twice`"),
        ("import", "def double", "import missing\ndef double", "tiny.ops: ModuleNotFoundError"),
        ("torchscript", "x * 2", "(lambda: x * 2)()", "tiny.ops:double: Unsupported"),
        ("doctests", "x * 2", "x * 3", "tiny.ops.double: AssertionError"),
        ("doctests", "def double", "import missing\ndef double", "cannot be reached"),
        ("ruff", "x * 2", "y * 2", "F821"),
        ("mypy", "x * 2", "x / 2", "return-value"),
    ],
)
def test_harm_is_found(tmp_path, check, old, new, fault):
    (found,) = CHECKS[check](copies(tmp_path, SOURCE, SOURCE.replace(old, new))).faults
    assert fault in found


@pytest.mark.parametrize("check", ["compile", "comments", "import", "doctests", "ruff"])
def test_faults_of_the_original_do_not_count(tmp_path, check):
    before = f'{SOURCE}\n\ndef wrong():\n    """\n    >>> wrong()\n    """\n    return missing\n'
    assert not CHECKS[check](copies(tmp_path, before, before.replace("x * 2", "x + x"))).faults


def test_library_that_never_worked_is_a_fault(tmp_path):
    broken = SOURCE.replace("4", "5")
    assert CHECKS["doctests"](copies(tmp_path, broken, broken)).faults


@pytest.mark.parametrize(
    "source, fault", [("import torch\ndef f(:", "status 2"), (SOURCE, "nothing was rewritten")]
)
def test_first_run_must_work(tmp_path, source, fault):
    assert fault in CHECKS["fix"](copies(tmp_path, source, source)).faults[0]


def test_second_run_must_change_nothing(tmp_path):
    assert CHECKS["again"](copies(tmp_path, BRANCH, BRANCH)).faults == ["tiny/ops.py changed again"]


def test_sample_shows_each_edit(tmp_path):
    both = copies(tmp_path, BRANCH, BRANCH)
    assert not fixing.first_run(both).faults
    (edit,) = sample.drawn([both], seed=0, count=5)
    assert sample.shown(edit).startswith("tiny/ops.py:5:12 ternary in f")
    assert "\n+    return _rt.where(" in sample.shown(edit)
