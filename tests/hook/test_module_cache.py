import os
import shutil
from pathlib import Path

import pytest
from support.projects import STEP, python, write

import transpile
import transpile.engine.module
from transpile.hook.loader import RewritingLoader
from transpile.settings import SettingsFinder

# Compiles `model` under the hook without running it, which would import torch.
PROBE = """
import importlib.util, sys, transpile
transpile.install("model")
code = importlib.util.find_spec("model").loader.get_code("model")
print("rewritten" * ("transpile" in code.co_names), *{"libcst", "black"} & set(sys.modules))
"""
COLD, WARM = ["rewritten", "libcst"], ["rewritten"]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    write(tmp_path, {".git/HEAD": "", "model.py": STEP})
    monkeypatch.setenv("TRANSPILE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache" / "modules"


@pytest.fixture
def misses(tmp_path, monkeypatch):
    """Loads a file, and says whether that took the engine."""
    calls = []
    real = transpile.engine.module.rewrite_module

    def rewrite(source, *options):
        calls.append(source)
        return real(source, *options)

    def load(name="model.py"):
        calls.clear()
        path = str(tmp_path / name)
        code = RewritingLoader("model", path, SettingsFinder()).get_code("model")
        assert code.co_filename == path
        assert ("transpile" in code.co_names) == ("step" in code.co_names)
        return bool(calls)

    monkeypatch.setattr(transpile.engine.module, "rewrite_module", rewrite)
    return load


def probe(root, *flags):
    done = python(*flags, "-c", PROBE, cwd=root)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.split()


def test_a_warm_import_loads_no_rewriter_and_each_optimisation_level_has_its_entry(tmp_path):
    assert probe(tmp_path) == COLD
    assert probe(tmp_path, "-OO") == COLD
    assert probe(tmp_path) == probe(tmp_path, "-OO") == WARM


def test_a_module_without_torch_needs_no_rewriter_and_no_entry(tmp_path, cache):
    write(tmp_path, {"model.py": "x = 1"})
    assert probe(tmp_path) == []
    assert not cache.exists()


def test_a_change_to_the_rewriter_or_a_plug_in_is_a_miss(tmp_path):
    # A copy in the working directory shadows the installed package.
    shutil.copytree(Path(transpile.__file__).parent, tmp_path / "transpile")
    rules = Path(__file__).parents[2] / "rules"
    shutil.copytree(rules, tmp_path / "transpile/rules", dirs_exist_ok=True)
    plug_in = {
        "extra-1.dist-info/METADATA": "Name: extra\nVersion: 1\n",
        "extra-1.dist-info/entry_points.txt": "[transpile.rules]\nextra = extra.rule\n",
        "extra/__init__.py": "",
        "extra/rule.py": "",
    }
    write(tmp_path, plug_in)
    script = "from transpile.cache import *; print(rewriter_fingerprint())"

    def fingerprint():
        return python("-c", script, cwd=tmp_path).stdout

    seen = [fingerprint()]
    assert seen[0] and fingerprint() == seen[0]
    for package in ("transpile/engine", "transpile/analysis", "transpile/rules", "extra"):
        with open(tmp_path / package / "__init__.py", "a") as file:
            file.write("# edited\n")
        seen.append(fingerprint())
    for library in ("black", "libcst"):
        write(tmp_path, {f"{library}-99.dist-info/METADATA": f"Name: {library}\nVersion: 99\n"})
        seen.append(fingerprint())
    assert len(set(seen)) == len(seen)


def test_the_key_covers_source_path_options_and_rewriter(tmp_path, cache, misses, monkeypatch):
    assert misses() and not misses()
    write(tmp_path, {"model.py": STEP.replace("x + y", "x - y")})
    assert misses() and not misses()
    write(tmp_path, {"pyproject.toml": "[tool.transpile]\nignore = ['log']"})
    assert misses() and not misses()
    monkeypatch.setattr("transpile.cache.rewriter_fingerprint", lambda: "other")
    assert misses() and not misses()
    assert len(list(cache.iterdir())) == 1
    shutil.copy(tmp_path / "model.py", tmp_path / "copy.py")
    assert misses("copy.py") and not misses()


def test_nothing_to_rewrite_is_remembered_too(tmp_path, misses):
    write(tmp_path, {"model.py": "import torch\n"})
    assert misses() and not misses()


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-9], lambda data: data.replace(b"relu", b"tanh")],
)
def test_a_damaged_entry_is_a_miss_and_is_replaced(cache, misses, damage):
    misses()
    (entry,) = cache.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert misses() and not misses()


def test_a_cache_that_cannot_be_written_is_a_miss(cache, misses):
    cache.parent.write_text("a file where the directory should be")
    assert misses() and misses()


def test_entries_are_private_and_others_are_not_trusted(cache, misses):
    misses()
    (entry,) = cache.iterdir()
    assert (cache.stat().st_mode & 0o777, entry.stat().st_mode & 0o777) == (0o700, 0o600)
    entry.chmod(0o666)
    assert misses() and not misses()


def test_an_entry_of_another_user_is_not_trusted(misses, monkeypatch):
    assert misses() and not misses()
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert misses()


def test_entries_are_private_whatever_the_umask(cache, misses):
    before = os.umask(0)
    try:
        misses()
    finally:
        os.umask(before)
    assert not any(path.stat().st_mode & 0o077 for path in (cache.parent, *cache.parent.rglob("*")))


@pytest.mark.parametrize("plant", [lambda entry, moved: os.mkfifo(entry), Path.symlink_to])
def test_a_pipe_or_a_link_is_no_entry(tmp_path, cache, misses, plant):
    misses()
    (entry,) = cache.iterdir()
    plant(entry, entry.rename(tmp_path / "moved"))
    assert misses() and not misses()
