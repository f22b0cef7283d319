"""`transpile vendor`, and the setting that makes `fix` import the copy."""

import errno
import importlib
import json
from pathlib import Path

import pytest
from support.commands import cli as cli
from support.programs import BOTH_SIGNS, compare, load
from support.projects import STEP, python, write

import transpile
from transpile import runtime
from transpile.cli import vendor

COPY = "_transpile_runtime"
MODEL = """\
import torch


def forward(x: torch.Tensor, inner=None):
    if x.isnan().any():
        raise ValueError(f"not a number in {x.numel()}")
    print("peak", x.max().item())
    x = inner(x) if inner else x
    if x.sum() > 0:
        x = x / x.max().item()
    return x + x[x > 0].sum()
"""


def contents(folder="."):
    return {path: path.read_bytes() for path in Path(folder).rglob("*.py")}


def adopt(cli, package, source=MODEL):
    """Follows the command's own instructions."""
    write(Path(), {f"{package}/__init__.py": "", f"{package}/model.py": source})
    status, out, _ = cli("vendor", package)
    assert status == 0
    Path(package, "pyproject.toml").write_text(out[out.index("[tool") :])
    assert cli("fix", package)[0] == 0
    return Path(package, "model.py")


def test_fix_imports_the_copy_and_knows_it_again(cli):
    model = adopt(cli, "app", STEP)
    line = f"from app import {COPY} as _rt\n"
    assert model.read_text() == transpile.rewrite(STEP).code.replace(
        "from transpile import runtime as _rt\n", line
    )
    before = contents()
    assert cli("fix", ".", *map(str, before))[0] == cli("check")[0] == 0
    assert contents() == before

    model.write_text(model.read_text() + STEP.replace("import torch", "").replace("step", "more"))
    cli("fix")
    assert (model.read_text().count("import "), model.read_text().count(" _rt.where(")) == (2, 2)


@pytest.mark.parametrize("name, arm", [("when", "x[0] = 1"), ("ahead", "del x")])
def test_fix_writes_no_call_that_an_older_copy_lacks(cli, name, arm):
    model, copy = adopt(cli, "app", STEP), Path("app", COPY, "__init__.py")
    copy.write_text(copy.read_text().replace(f"def {name}(", f"def _{name}("))
    model.write_text(source := f"import torch\ndef f(x):\n    if x.any():\n        {arm}\n")
    status, _, err = cli("fix", "app")
    assert (status, model.read_text()) == (2, source)
    assert f"has no `{name}`; run `transpile vendor` again" in err
    assert cli("vendor", "app")[0] == cli("fix", "app")[0] == 0
    assert f"_rt.{name}(" in model.read_text()


def test_earlier_repairs_move_to_the_copy(cli):
    expected = adopt(cli, "app", STEP).read_text()
    assert adopt(cli, "app", transpile.rewrite(STEP).code).read_text() == expected


def test_check_names_a_file_in_which_only_the_import_moves(cli):
    settings = "[tool.transpile]\nvendored-in = 'app'"
    write(Path(), {"pyproject.toml": settings, "model.py": transpile.rewrite(STEP).code})
    status, out, _ = cli("check")
    assert status == 1 and out.startswith("model.py:2:1 vendored-in ")
    assert out.endswith("Can fix 1 site in 1 of 1 file.\n")
    (result,) = json.loads(cli("check", "--output-format", "sarif")[1])["runs"][0]["results"]
    assert result["ruleId"] == "vendored-in"


def test_a_folder_whose_name_cannot_be_imported(cli):
    write(Path("my-\x1bproject"), {"__init__.py": "", "app/__init__.py": ""})
    status, out, _ = cli("vendor", "my-\x1bproject/app")
    assert status == 0 and "my-\\x1bproject" in out and out.endswith('vendored-in = "app"\n')


def test_a_folder_of_scripts(cli):
    write(Path(), {"model.py": STEP})
    out = cli("vendor", ".")[1]
    Path("pyproject.toml").write_text(out[out.index("[tool") :])
    cli("fix")
    assert f"\nimport {COPY} as _rt\n" in Path("model.py").read_text()
    assert cli("check")[0] == 0


def test_the_copy_is_two_packages_and_loses_no_module(cli):
    cli("vendor", ".")
    assert {path.parent for path in contents(COPY)} == {Path(COPY), Path(COPY, "_private")}
    installed = contents(Path(transpile.__file__).with_name("runtime"))
    modules = [
        sorted(path.stem for path in files if path.stem != "__init__")
        for files in (contents(COPY), installed)
    ]
    assert modules[0] == modules[1]
    assert set(modules[0]).isdisjoint(runtime.__all__)  # a module would replace the function


def test_a_second_run_replaces_the_copy(cli):
    cli("vendor", ".")
    fresh = contents()
    write(Path(COPY), {"_gone.py": "", "_traced.py": "edited"})
    assert cli("vendor", ".")[0] == 0
    assert contents() == fresh


def test_a_full_disk_leaves_the_earlier_copy(cli, monkeypatch):
    def files():
        return [(Path("__init__.py"), "")]

    def write_bytes(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    cli("vendor", ".")
    before = contents(), sorted(Path().iterdir())
    monkeypatch.setattr(vendor, "_files", files)
    monkeypatch.setattr(Path, "write_bytes", write_bytes)
    status, _, error = cli("vendor", ".")
    assert (status, error) == (2, f"transpile: cannot write {COPY}: No space left on device\n")
    assert (contents(), sorted(Path().iterdir())) == before


@pytest.mark.parametrize(
    "directory, message",
    [("absent", "is not a directory"), ("", "is empty"), (".", "is not a copy")],
)
def test_a_wrong_directory_is_left_alone(cli, directory, message):
    write(Path(), {f"{COPY}/__init__.py": "mine = 1"})
    status, _, error = cli("vendor", directory)
    assert status == 2 and message in error
    assert list(contents().values()) == [b"mine = 1"]


@pytest.mark.parametrize("value", ["'src/app'", "'app.'", "'class'", "['app']", "1"])
def test_a_wrong_setting(cli, value):
    write(Path(), {"model.py": STEP, "pyproject.toml": f"[tool.transpile]\nvendored-in = {value}"})
    status, _, error = cli("fix")
    assert status == 2 and "vendored-in must be a package name" in error


SCRIPT = """
import contextlib, functools, io, json, sys, warnings
sys.modules["transpile"] = None
import torch
import alpha.model, beta.model, original

def observed(function):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        for x in ([1.0, 2.0], [-3.0, 1.0], [float("nan"), 1.0]):
            try:
                print(function(torch.tensor(x)))
            except ValueError as error:
                print(repr(error))
    return out.getvalue()

def graphs(outer, inner=None):
    torch._dynamo.reset()
    seen = []
    def backend(graph, inputs):
        seen.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
    expected = observed(functools.partial(original.forward, inner=inner and original.forward))
    for function in (outer, torch.compile(outer, backend=backend)):
        assert observed(functools.partial(function, inner=inner)) == expected
    return len(seen)

counts = {"alpha": graphs(alpha.model.forward), "beta": graphs(beta.model.forward)}
counts["nested"] = graphs(alpha.model.forward, alpha.model.forward)
counts["mixed"] = graphs(alpha.model.forward, beta.model.forward)

torch.__version__ = type(torch.__version__)("9.0.0")
import later.model
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    counts["later"] = graphs(later.model.forward)
print(json.dumps([counts, [str(w.message) for w in caught if "transpile" in str(w.message)]]))
"""


def test_copies_run_side_by_side_without_transpile(cli, tmp_path, monkeypatch):
    monkeypatch.delenv("TRANSPILE_UNTESTED_TORCH", raising=False)  # It would admit torch 9.
    for package in ("alpha", "beta", "later"):
        adopt(cli, package)
    write(tmp_path, {"original.py": MODEL})
    done = python("-c", SCRIPT, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    counts, (warning,) = json.loads(done.stdout)
    assert (counts["alpha"], counts["beta"], counts["nested"]) == (1, 1, 1)
    assert counts["mixed"] > 1 and counts["later"] > 1
    assert warning.startswith("transpile does not work with torch 9.0.0 (it is tested up to")


def test_a_copy_beside_the_installed_runtime(cli, tmp_path, monkeypatch):
    adopt(cli, "beside")
    monkeypatch.syspath_prepend(tmp_path)
    original = load("beside_original", MODEL).forward
    copied = importlib.import_module("beside.model").forward
    installed = load("beside_installed", transpile.rewrite(MODEL).code).forward
    for new in (installed, copied):
        compiled = compare(original, new, BOTH_SIGNS, places=False, compiler=transpile.compile)
        assert (compiled.breaks, compiled.most_graphs_in_a_call) == (0, 1)
    compare(
        lambda x: original(x, original), lambda x: copied(x, installed), BOTH_SIGNS, places=False
    )
