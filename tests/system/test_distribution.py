"""The ways in which users get the project, each from a copy of the working tree."""

import os
import shutil
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest
from support.projects import STEP, rewritten, write

CHECKOUT = Path(__file__).parents[2]
PIP = [sys.executable, "-m", "pip"]


def run(*command, cwd, status=0, **extra):
    # Variables such as GIT_DIR and PYTHONPATH would lead back to the checkout.
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("GIT_", "PYTHONPATH"))}
    done = subprocess.run(command, cwd=cwd, env=inherited | extra, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout


def commit(directory):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
    run("git", "init", cwd=directory)
    run("git", "add", ".", cwd=directory)
    run("git", *identity, "commit", "--no-gpg-sign", "--no-verify", "-m", "Start", cwd=directory)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    copy = tmp_path_factory.mktemp("repository")
    for name in ("transpile", "rules"):
        shutil.copytree(CHECKOUT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
    for file in filter(Path.is_file, CHECKOUT.iterdir()):
        if file.name != ".git":  # It is a file in a worktree.
            shutil.copy(file, copy)
    commit(copy)
    return copy


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    out = tmp_path_factory.mktemp("dist")
    run(*PIP, "wheel", "--no-deps", "--no-build-isolation", repository, cwd=out)
    (built,) = out.glob("*.whl")
    return built


def test_the_wheel_holds_every_module_and_one_top_level_package(repository, wheel):
    tracked = run("git", "ls-files", "transpile", "rules", cwd=repository).split()
    expected = {name if name.startswith("transpile/") else f"transpile/{name}" for name in tracked}
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected


def test_the_wheel_is_marked_as_typed(wheel):
    with zipfile.ZipFile(wheel) as archive:
        assert archive.read("transpile/py.typed") == b""  # "partial" would send checkers elsewhere


@pytest.mark.install
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_a_new_environment_rewrites_a_file_without_torch(origin, repository, wheel, tmp_path):
    environment, project = tmp_path / "environment", tmp_path / "project"
    venv.create(environment, symlinks=True)
    requirement = wheel if origin == "wheel" else f"git+{repository.as_uri()}"
    run(*PIP, "--python", environment, "install", "--no-compile", requirement, cwd=tmp_path)
    assert has_package(environment, "libcst") and not has_package(environment, "torch")

    write(project, {"model.py": STEP})
    run(environment / "bin/transpile", "fix", cwd=project)
    assert rewritten(project) == {"model.py"}


@pytest.mark.install
def test_pre_commit(repository, tmp_path):
    project = tmp_path / "project"
    files = {
        "model.py": STEP,
        "vendor/model.py": STEP,
        "notes.txt": "not (Python",
        "pyproject.toml": "[tool.transpile]\nexclude = ['vendor']",
        # try-repo deletes its environment, so a look inside must come from within the run.
        ".spy/sitecustomize.py": """
            import importlib.util, sys
            if sys.argv[0].endswith("transpile"):
                print("torch:", importlib.util.find_spec("torch"))
        """,
    }
    write(project, files)
    commit(project)
    command = [sys.executable, "-m", "pre_commit", "try-repo", repository, "--all-files"]
    settings = {"PRE_COMMIT_HOME": str(tmp_path / "home"), "PYTHONPATH": str(project / ".spy")}
    output = run(*command, cwd=project, status=1, PIP_NO_COMPILE="0", **settings)

    check, fix = output.split("- hook id: transpile-check")[1].split("- hook id: transpile-fix")
    assert "- exit code: 1" in check and "model.py:5:5 branch" in check
    assert "files were modified" in fix and "files were modified" not in check
    assert "torch: None" in check
    assert rewritten(project) == {"model.py"}


def has_package(environment, name):
    return any(environment.glob(f"lib/*/site-packages/{name}"))
