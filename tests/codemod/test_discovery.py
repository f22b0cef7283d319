import subprocess
from pathlib import Path

import pytest
from support.projects import write

from transpile.codemod.files.discovery import discover


@pytest.fixture(autouse=True)
def _inside_a_repository(tmp_path, monkeypatch):
    (tmp_path / ".git").mkdir()
    monkeypatch.chdir(tmp_path)


def found(*paths):
    return [path.as_posix() for path in discover(map(Path, paths)).files]


def touch(*names):
    write(Path(), dict.fromkeys(names, ""))


def test_only_the_projects_own_python_files():
    touch("b.py", "a/c.py", "a/notes.txt", "dir.py/d.py", ".git/hook.py")
    touch("env/pyvenv.cfg", "env/bin/tool.py", "x/site-packages/lib.py")
    assert found(".") == ["a/c.py", "b.py", "dir.py/d.py"]


def test_gitignore_files_nest():
    write(
        Path(),
        {".gitignore": "/build/\ngen_*.py\nbad\\\n[z-a]\n", "src/.gitignore": "!gen_kept.py\n"},
    )
    write(Path(), {".git/info/exclude": "scratch.py"})
    touch("build/a.py", "src/build/a.py", "src/gen_a.py", "src/gen_kept.py", "src/scratch.py")
    assert found(".") == found("src") == ["src/build/a.py", "src/gen_kept.py"]


@pytest.mark.parametrize(
    "patterns",
    [
        "logs/**\n!logs/x/m.py",
        "logs/**\n!logs/m.py",
        "logs/**\n!logs/x/\n!logs/x/m.py",
        "[[:upper:]]*.py",
        "*\n!*/\n!m.py",
        "\\!a.py\n:b.py\n\\*.py",
        "\ufefflow.py\r\nUp.py  \n[\n[[:odd:]]\n",
        "logs/*\n!logs/x\nm.py/",
        "**/x/**\n/m.py",
    ],
)
def test_the_files_are_those_that_git_lists(patterns):
    write(Path(), {".gitignore": patterns})
    touch("logs/m.py", "logs/x/m.py", "logs/x/n.py", "Up.py", "low.py", "!a.py", ":b.py", "*.py")
    subprocess.run(["git", "init", "-q"], check=True)
    listed = subprocess.check_output(["git", "ls-files", "-o", "--exclude-standard", "*.py"])
    assert sorted(found(".")) == sorted(listed.decode().split())
    assert 0 < len(found(".")) < 8


def test_the_repositorys_configuration_is_not_used(tmp_path, monkeypatch):
    write(Path(), {".gitignore": "b.py", "more": "a.py", "a.py": "", "b.py": ""})
    for command in (
        ["init", "-q"],
        ["add", "a.py"],
        ["config", "core.fsmonitor", f"touch '{tmp_path}/ran' #"],
        ["config", "core.excludesFile", "more"],
    ):
        subprocess.run(["git", *command], check=True)
    monkeypatch.setenv("GIT_DIR", str(tmp_path / ".git"))  # As under a git hook.
    assert found(".") == ["a.py"] and not Path("ran").exists()
    subprocess.run(["git", "status"], capture_output=True)
    assert Path("ran").exists()


def test_git_need_not_be_installed(monkeypatch):
    monkeypatch.setenv("PATH", "/nowhere")
    write(Path(), {".gitignore": "b.py", "a.py": "", "b.py": ""})
    assert found(".") == ["a.py"]


def test_patterns_hold_through_a_link_and_inside_another_repository():
    write(Path(), {"src/.gitignore": "b.py", "src/lib/.gitignore": "c.py"})
    touch("src/a.py", "src/b.py", "src/lib/.git", "src/lib/c.py", "src/lib/d.py")
    Path("link").symlink_to("src")
    assert found("link") == ["link/a.py", "link/lib/d.py"]


def test_a_named_path_overrides_gitignore():
    write(Path(), {".gitignore": "build/\n"})
    touch("build/lib/a.py", "script")
    assert found("build") == found("build/lib") == found("build/lib/a.py") == ["build/lib/a.py"]
    assert found("script") == ["script"]


def test_exclude_holds_for_named_files_too():
    write(Path(), {"pyproject.toml": "[tool.transpile]\nexclude = ['vendor']"})
    touch("a.py", "vendor/b.py")
    assert found(".") == found("a.py", "vendor/b.py") == found("a.py", "vendor") == ["a.py"]


def test_settings_inside_an_excluded_directory_are_not_read():
    write(Path(), {"pyproject.toml": "[tool.transpile]\nexclude = ['templates/']"})
    write(Path(), {"templates/app/pyproject.toml": "{{ not toml }}", "templates/app/a.py": ""})
    assert found(".") == []


def test_each_file_once_despite_links_and_repeats():
    touch("src/z.py")
    Path("src/alias.py").symlink_to("z.py")
    Path("src/loop").symlink_to(".")
    Path("src/dangling.py").symlink_to("nowhere.py")
    assert found("src", "src/z.py", ".") == ["src/z.py"]


@pytest.mark.parametrize(
    "inner",
    [{".git": ""}, {"pyproject.toml": "[tool.transpile]"}, {"pyproject.toml": "{{ not toml }}"}],
)
def test_a_named_path_stays_excluded_inside_another_project(inner):
    write(Path(), {"pyproject.toml": "[tool.transpile]\nexclude = ['third/']"})
    write(Path("third/lib"), {"a.py": "", **inner})
    assert found("third/lib/a.py") == found("third/lib") == found("third") == []


def test_a_link_does_not_get_past_what_protects_its_target():
    settings = "[tool.transpile]\nexclude = ['third/']\nkeep = ['ops/*.py::fused']"
    write(Path(), {"pyproject.toml": settings})
    touch("third/a.py", "ops/b.py", "env/pyvenv.cfg", "env/c.py", "app/own.py")
    for target in "third/a.py", "ops/b.py", "env/c.py":
        Path("app", Path(target).name).symlink_to(f"../{target}")
    assert found(".") == ["app/own.py", "app/b.py"]
    assert found("app/a.py", "app/c.py") == ["app/c.py"]
    link = Path("app/b.py")
    assert discover([Path()]).files[link].kept(link) == ("fused",)
