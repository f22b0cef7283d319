"""In a package that supports TorchScript, `fix` rewrites only what TorchScript rejects."""

import ast
import importlib.util

import pytest
import torch
from support.projects import write

from transpile.analysis.python.imports import Imports
from transpile.analysis.torchscript.subset import compiled_calls, rejects_call, rejects_text
from transpile.codemod.files.discovery import discover
from transpile.codemod.torchscript import search_cache
from transpile.codemod.torchscript.across_files import scripted_across
from transpile.settings import SettingsError

HINT = "import torch\ndef hinted(x):\n    return x if torch.jit.is_scripting() else -x"
HINTS = {f"lib/hint{n}.py": HINT for n in range(3)}
OPS = """
    import torch
    from . import sizes, Base, Free

    def plain(x): return x
    def loose(x, **options): return x
    def calls_loose(x): return loose(x)
    def calls_across(x): return sizes(x)
    def calls_in_eager_mode(x, y=None):
        if y is not None:
            x = loose(x)
        return x

    class Net(torch.nn.Module):
        def forward(self, x): return self.inner(x)
        def inner(self, x): return x
    class Inherits(Base):
        def inner(self, x): return x
    class InheritsFree(Free):
        def inner(self, x): return x
    class NoModule(dict):
        def inner(self, x): return x
"""
PACKAGE = {
    ".git/HEAD": "",
    "lib/__init__.py": "from .base import *",
    "lib/base.py": """
        import numpy, torch
        def sizes(x): return numpy.prod(x.shape)
        class Base(torch.nn.Module):
            def forward(self, x): return self.inner(x)
        class Free(torch.nn.Module):
            def forward(self, *inputs): return self.inner(*inputs)
    """,
    "lib/ops.py": OPS,
}
KEPT = {"plain", "calls_in_eager_mode", "Net.forward", "Net.inner", "Inherits.inner"}


def setting(value):
    return {"pyproject.toml": f"[tool.transpile]\nscriptable = {value}"}


@pytest.mark.parametrize(
    "files, expected",
    [
        (HINTS, KEPT),
        ({"lib/hint.py": HINT}, set()),
        (HINTS | {f"lib/empty{n}.py": "" for n in range(300)}, set()),
        ({name.replace("lib/", "scripts/"): text for name, text in HINTS.items()}, set()),
        (setting("true"), KEPT),
        (HINTS | setting("false"), set()),
    ],
)
def test_what_users_could_script_is_kept(tmp_path, files, expected):
    write(tmp_path, PACKAGE | files)
    assert scripted_across(discover([tmp_path]))[tmp_path / "lib/ops.py"] == expected


def test_a_long_chain_of_calls_is_kept(tmp_path):
    chain = "".join(f"def f{n}(x): return f{n + 1}(x)\n" for n in range(400))
    write(tmp_path, {".git/HEAD": "", "ops.py": f"import torch\n{chain}"} | setting("true"))
    assert len(scripted_across(discover([tmp_path]))[tmp_path / "ops.py"]) == 400


def test_an_annotation_that_is_too_deep_to_judge_is_kept(tmp_path):
    source = f"import torch\ndef f(x: {'|'.join(['int'] * 600)}): return x"
    write(tmp_path, {".git/HEAD": "", "ops.py": source} | setting("true"))
    assert scripted_across(discover([tmp_path]))[tmp_path / "ops.py"] == {"f"}


def test_cache_follows_the_setting(tmp_path):
    for value, expected in ("true", KEPT), ("false", set()):
        write(tmp_path, PACKAGE | setting(value))
        found = search_cache.scripted_in(discover([tmp_path]), [tmp_path])
        assert found[tmp_path / "lib/ops.py"] == expected


def test_setting_must_be_true_or_false(tmp_path):
    write(tmp_path, PACKAGE | setting("'yes'"))
    with pytest.raises(SettingsError, match="scriptable must be true or false"):
        discover([tmp_path])


@pytest.mark.parametrize(
    "parameters, body",
    [
        ("x", "y = x + 1"),
        ("x", "y = [v for v in [x]]"),
        ("x", "print(f'{x}')"),
        ("x", "if not torch.jit.is_scripting():\n        y = numpy.ones(1)"),
        ("x", "if torch.jit.is_scripting():\n        return x\n    y = numpy.ones(1)"),
        ("x, *, k: int", "pass"),
        ("x, *rest", "pass"),
        ("x, *, k: int = 1", "pass"),
        *((f"x, k: {kind}", "pass") for kind in ("Sequence[int]", "Callable", "Literal['a']")),
        ("x, k: tuple[int, ...]", "pass"),
        ("x", "y = lambda: x"),
        ("x", "y = {1}"),
        ("x", "y = [v for v in [1] if v]"),
        ("x", "print(f'{x!r}')"),
        ("x", "print(f'{1.0:.2f}')"),
        ("x", "y = torch.add(**{'input': x, 'other': x})"),
        ("x", "if x.sum() > 0:\n        y = numpy.ones(1)"),
        *(("x", f"y = {call}") for call in ("torch.finfo(x.dtype)", "map(abs, [x])", "type(x)")),
        *(("x", f"y = {call}") for call in ("tuple([x])", "callable(x)", "next(iter([x]))")),
    ],
)
def test_torchscript_agrees(tmp_path, parameters, body):
    head = "import numpy, torch\nfrom typing import Callable, Literal, Sequence\n"
    file = tmp_path / "subject.py"
    file.write_text(f"{head}def f({parameters}):\n    {body}\n    return x\n")
    tree = ast.parse(file.read_text())
    calls = compiled_calls(tree.body[-1].body)
    expected = rejects_text(tree.body[-1]) or any(rejects_call(c, Imports(tree)) for c in calls)
    spec = importlib.util.spec_from_file_location("subject", file)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    try:
        torch.jit.script(module.f)
    except Exception:
        assert expected
    else:
        assert not expected
