"""A warm run must say and write exactly what a cold one would."""

import os
import shutil
from pathlib import Path

import pytest
from support.commands import cli as cli
from support.projects import STEP, python, rewritten, write

from transpile import cache as cache_module
from transpile.codemod.job import Job
from transpile.codemod.torchscript import across_files

HERE = Path()
EXPORT = "import torch\nfrom {} import step\ntorch.jit.script(step)\n"


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    root = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("TRANSPILE_CACHE_DIR", str(root))
    return root / "codemod"


@pytest.fixture
def work(cli, monkeypatch):
    """Runs the command, and returns the names of the files that went through the rewriter."""
    names, real = [], Job.run_on
    monkeypatch.setattr(Job, "run_on", lambda j, old: names.append(j.path.name) or real(j, old))

    def run(*arguments):
        names.clear()
        cli(*arguments)
        return set(names)

    write(HERE, {"model.py": STEP + "    print(x)\n", "other.py": "import torch\n"})
    return run


def test_a_warm_run_does_no_work_and_prints_the_same(cli, work, monkeypatch):
    cold = cli("fix", "--diff", "--no-cache"), cli("check", "--no-cache")
    cli("fix", "--diff", "--show-refused")
    monkeypatch.delattr(across_files, "scripted_across")
    assert work("fix", "--diff") == work("check") == set()
    assert (cli("fix", "--diff"), cli("check")) == cold
    assert work("fix") == set() and rewritten(HERE) == {"model.py"}


def test_a_warm_run_loads_no_rewriter(cli, tmp_path):
    write(HERE, {"model.py": STEP})
    python("-m", "transpile", "check", cwd=tmp_path)
    done = python("-X", "importtime", "-m", "transpile", "check", cwd=tmp_path)
    assert "model.py:5:5 branch" in done.stdout
    imported = {line.split()[-1] for line in done.stderr.splitlines()}
    assert not imported & {"libcst", "black", "transpile.rule", "multiprocessing"}


def test_fix_after_check_skips_only_the_files_with_nothing_to_fix(work):
    assert work("check") == {"model.py", "other.py"}
    assert work("fix") == {"model.py"} == rewritten(HERE)


def test_code_that_seems_never_to_be_compiled_is_listed_only_on_request(cli):
    write(HERE, {"model.py": STEP.replace("def step", "def beam_search")})
    cold = cli("fix", "--no-cache"), cli("check", "--no-cache")
    assert "refused" not in cold[0][1] and "seems never to be compiled" in cold[1][1]
    assert (cli("fix"), cli("check")) == cold == (cli("fix"), cli("check"))


def test_another_spelling_of_a_path_is_cached_and_shown_as_given(cli, work):
    work("check")
    assert work("check", os.path.abspath("model.py")) == set()
    assert cli("check", os.path.abspath("model.py"))[1].startswith(os.path.abspath("model.py"))


def test_an_edit_counts_even_if_size_and_date_stay(cli, work):
    work("check")
    before = Path("model.py").stat()
    Path("model.py").write_text(Path("model.py").read_text().replace("x.sum()", "len(xs)"))
    os.utime("model.py", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert work("check") == {"model.py"}
    assert "branch" not in cli("check")[1]


@pytest.mark.parametrize(
    ("setting", "flags"),
    [
        ("line-length = 40", []),
        ("plain = true", []),
        ("ignore = ['branch']", []),
        ("ignore = ['brnach']", []),
        ("enable = ['drop-log']", []),
        ("keep = ['step']", []),
        ("exclude = ['model.py']", []),
        ("", ["--plain"]),
        ("", ["--enable", "drop-log"]),
        ("", ["--enable", "drop"]),
    ],
)
def test_settings_and_options_count(cli, setting, flags):
    write(HERE, {"model.py": STEP.replace("    return", "    print(x)\n    return")})
    before = cli("fix", "--diff")
    write(HERE, {"pyproject.toml": f"[tool.transpile]\n{setting}"})
    assert before != cli("fix", "--diff", *flags) == cli("fix", "--diff", "--no-cache", *flags)


def test_another_rewriter_starts_afresh(work, monkeypatch):
    work("check")
    monkeypatch.setattr(cache_module, "rewriter_fingerprint", lambda: "other")
    assert work("check") == {"model.py", "other.py"}


@pytest.mark.parametrize("exclude", [[], ["export.py"]])
def test_scripting_in_another_file_counts(cli, exclude):
    write(HERE, {"model.py": STEP, "pyproject.toml": f"[tool.transpile]\nexclude = {exclude}"})
    assert cli("check")[0] == 1
    for source, status in (("import torch\n", 1), (EXPORT.format("model"), 0)):
        write(HERE, {"export.py": source})
        assert cli("check")[0] == status
    os.unlink("export.py")
    assert cli("check")[0] == 1


def test_so_does_a_file_that_was_not_named_but_passes_an_import_on(cli):
    write(HERE, {"model.py": STEP, "export.py": EXPORT.format("api")})
    assert cli("check", "model.py", "export.py")[0] == 1
    for source, status in (("from model import step\n", 0), ("step = None\n", 1)):
        write(HERE, {"api.py": source})
        assert cli("check", "model.py", "export.py")[0] == status


def test_so_does_a_package_around_the_files(cli, monkeypatch):
    def scripted_across(*arguments):
        searches.append(arguments)
        return real(*arguments)

    searches, real = [], across_files.scripted_across
    monkeypatch.setattr(across_files, "scripted_across", scripted_across)
    write(HERE, {"top/inner/model.py": STEP})
    for files in ({}, {}, {"top/__init__.py": ""}):
        write(HERE, files)
        cli("check", "top/inner")
    assert len(searches) == 2


@pytest.mark.parametrize(
    "damage",
    [
        lambda entry: os.truncate(entry, 0),
        lambda entry: os.truncate(entry, entry.stat().st_size - 1),
        lambda entry: entry.write_bytes(entry.read_bytes().swapcase()),
        lambda entry: entry.chmod(0o666),
    ],
)
def test_a_damaged_or_exposed_cache_is_rebuilt(cli, work, cache, damage):
    cold = cli("fix", "--diff")
    for entry in cache.iterdir():
        damage(entry)
    assert work("fix", "--diff") == {"model.py", "other.py"}
    assert work("fix", "--diff") == set()
    assert cli("fix", "--diff") == cold


def test_a_cache_that_cannot_be_written_changes_nothing(cli, work, cache):
    cold = cli("check")
    shutil.rmtree(cache)
    cache.write_text("a file where the directory should be")
    assert cli("check") == cold


def test_no_cache_neither_reads_nor_writes(work, cache):
    assert work("check", "--no-cache") and not cache.exists()
    assert work("check") == work("check", "--no-cache") == {"model.py", "other.py"}


def test_only_entries_that_are_long_unused_are_dropped(work, cache):
    write(cache, {"a" * 64: "", "b" * 64: "", "notes.txt": ""})
    for name in ("a" * 64, "notes.txt"):
        os.utime(cache / name, (0, 0))
    work("check")
    assert [(cache / n).exists() for n in ("a" * 64, "b" * 64, "notes.txt")] == [False, True, True]
