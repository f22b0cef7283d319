"""Imports run one way, between modules and between packages, and every package is installed."""

import ast
import graphlib
import importlib.util
import sys
from collections import defaultdict
from pathlib import Path

import pytest
from support.projects import write

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

ROOT = Path(__file__).parents[2]
FOLDERS = {"transpile": "transpile", "rules": "transpile.rules"}


def modules(root):
    """Each module's file and package, by its installed name."""
    found = {}
    for folder, top in FOLDERS.items():
        for path in (root / folder).rglob("*.py"):
            package = ".".join([top, *path.parent.relative_to(root / folder).parts])
            found[package if path.stem == "__init__" else f"{package}.{path.stem}"] = path, package
    return found


def imports(root):
    """What each module imports of ours, also inside functions and under TYPE_CHECKING."""
    ours, graph = modules(root), {}
    for name, (path, package) in ours.items():
        targets = set()
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                targets.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                members = (f"{base}.{alias.name}" for alias in node.names)
                targets.update(member if member in ours else base for member in members)
        graph[name] = (targets & ours.keys()) - {name}
    return graph


def between_packages(graph):
    """The same for the packages and modules right under `transpile`, which only exports them."""
    merged = defaultdict(set)
    for name, targets in graph.items():
        for target in targets:
            if "transpile" not in (name, target):
                merged[name.split(".")[1]].add(target.split(".")[1])
    return {name: targets - {name} for name, targets in merged.items()}


def cycle(graph):
    """Names of which each imports the next, and the last is the first. Empty if there are none."""
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1][::-1]
    return []


def wrongly_listed(root):
    """The packages that are only on disk, or only in pyproject.toml."""
    settings = tomllib.loads((root / "pyproject.toml").read_text(encoding="utf-8"))
    on_disk = {package for _, package in modules(root).values()}
    return on_disk ^ set(settings["tool"]["setuptools"]["packages"])


@pytest.fixture(scope="module")
def graph():
    return imports(ROOT)


def test_no_modules_import_each_other(graph):
    assert "transpile.rule" in graph and "transpile.rules" in graph
    assert not (found := cycle(graph)), " imports ".join(found)


def test_no_packages_import_each_other(graph):
    assert not (found := cycle(between_packages(graph))), " imports ".join(found)


def test_pyproject_lists_every_package():
    assert not wrongly_listed(ROOT)


@pytest.mark.parametrize(
    "statement",
    [
        "import transpile.rules.a",
        "from transpile.rules import a",
        "from transpile.rules.a import RULE",
        "from ..rules import a",
        "def late():\n    from transpile.rules import a",
        "if TYPE_CHECKING:\n    from transpile.rules.a import RULE",
    ],
)
def test_a_cycle_of_modules_is_found(statement, tmp_path):
    files = {"rules/a.py": "from . import b", "rules/b.py": "from transpile.engine import run"}
    write(tmp_path, files | {"transpile/engine/__init__.py": ""})
    assert not cycle(imports(tmp_path))
    write(tmp_path, {"transpile/engine/__init__.py": statement})
    members = {"transpile.rules.a", "transpile.rules.b", "transpile.engine"}
    assert set(cycle(imports(tmp_path))) == members


def test_a_cycle_of_packages_is_found_where_no_modules_form_one(tmp_path):
    files = {"transpile/low/a.py": "", "transpile/high/a.py": "import transpile.low.a"}
    write(tmp_path, files)
    assert not cycle(between_packages(imports(tmp_path)))
    write(tmp_path, {"transpile/low/b.py": "import transpile.high.a"})
    assert not cycle(imports(tmp_path))
    assert set(cycle(between_packages(imports(tmp_path)))) == {"low", "high"}


def test_a_package_that_is_new_or_gone_is_found(tmp_path):
    settings = "[tool.setuptools]\npackages = ['transpile', 'transpile.gone']"
    write(tmp_path, {"pyproject.toml": settings, "transpile/a.py": "", "rules/new/a.py": ""})
    assert wrongly_listed(tmp_path) == {"transpile.gone", "transpile.rules.new"}
