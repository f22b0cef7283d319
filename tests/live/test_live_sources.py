"""A function is repaired only from the source that it was compiled from."""

import gc
import linecache
import runpy
import sys
from textwrap import dedent

import pytest
import torch
from support import frozen_heap
from support.living import Counting, assert_equal_on, imported, reasons, statuses
from support.programs import BOTH_SIGNS, NEGATIVE, POSITIVE, load

import transpile

# Deciding ahead needs no source, and would hide a rewrite that failed.
pytestmark = pytest.mark.usefixtures("without_prologue")

SOURCE = """
    def f(x, flag):
        x = x * 2
        if x.sum() > 0:
            x = x + 1
        if flag:
            x = x * 3
        return x - 1
"""
CALLS = [(x, torch.tensor(flag)) for (x,) in BOTH_SIGNS for flag in (True, False)]


def plain(name="<string>", module="live_plain"):
    return load(module, compile(dedent(SOURCE), name, "exec")).f


def graphs_per_call(function):
    backend = Counting()
    compiled = transpile.compile(function, backend=backend)
    assert_equal_on(CALLS, compiled, plain())
    return backend.runs_in(compiled, *CALLS[0]), compiled


def test_no_file_changes(tmp_path, monkeypatch):
    module = imported(tmp_path / "m.py", SOURCE, monkeypatch)
    before = (tmp_path / "m.py").read_bytes()
    assert graphs_per_call(module.f)[0] == 1
    assert (tmp_path / "m.py").read_bytes() == before


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (lambda path: path.write_text(path.read_text().replace("+ 1", "+ 50")), "source file now"),
        (lambda path: path.write_text("def f(:\n" * 9), "cannot be read"),
        (lambda path: path.unlink(), "not available"),
    ],
)
def test_a_file_that_changed_after_the_import(tmp_path, monkeypatch, edit, reason):
    module = imported(tmp_path / "m.py", SOURCE, monkeypatch)
    edit(tmp_path / "m.py")
    _, compiled = graphs_per_call(module.f)
    assert set(statuses(compiled)) == {"kept"} and reason in reasons(compiled)


def test_a_notebook_cell(monkeypatch):
    text = dedent(SOURCE)
    entry = len(text), None, text.splitlines(keepends=True), "<cell 1>"
    monkeypatch.setitem(linecache.cache, "<cell 1>", entry)
    assert graphs_per_call(plain("<cell 1>", "live_cell"))[0] == 1


@pytest.mark.parametrize(
    "form",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: ("# coding: latin-1\n# é\n\f" + text.replace("    ", "\t")).encode("latin-1"),
    ],
)
def test_files_as_people_save_them(tmp_path, monkeypatch, form):
    (tmp_path / "saved.py").write_bytes(form(dedent(SOURCE)))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "saved", raising=False)
    assert graphs_per_call(__import__("saved").f)[0] == 1


def test_a_module_that_is_not_in_sys_modules(tmp_path):
    (tmp_path / "m.py").write_text("import torch\n" + dedent(SOURCE))
    assert graphs_per_call(runpy.run_path(tmp_path / "m.py")["f"])[0] == 1


def test_a_module_that_is_imported_again_and_again(tmp_path, monkeypatch):
    for step in range(torch._dynamo.config.recompile_limit + 1):
        source = f"STEP = {step}\ndef f(x):\n    return x + STEP if x.sum() > 0 else x\n"
        function = imported(tmp_path / "m.py", source, monkeypatch).f
        compiled = transpile.compile(function, backend="eager", fullgraph=True)
        torch.testing.assert_close(compiled(POSITIVE), POSITIVE + step)


def test_source_that_fix_has_rewritten(tmp_path, monkeypatch):
    module = imported(tmp_path / "m.py", transpile.rewrite(dedent(SOURCE)).code, monkeypatch)
    assert graphs_per_call(module.f)[0] == 1


def test_a_module_that_the_hook_has_loaded(tmp_path, monkeypatch):
    (tmp_path / "hooked_live.py").write_text(dedent(SOURCE))
    monkeypatch.syspath_prepend(tmp_path)
    with transpile.install("hooked_live"):
        function = __import__("hooked_live").f
    code = function.__code__
    graphs, compiled = graphs_per_call(function)
    transpile.undo(compiled)
    assert graphs == 1 and function.__code__ is code


def test_suppression_comments_hold(tmp_path, monkeypatch):
    source = SOURCE.replace("if flag:", "if flag:  # transpile: ignore")
    _, compiled = graphs_per_call(imported(tmp_path / "m.py", source, monkeypatch).f)
    assert statuses(compiled) == ["repaired", "kept"]


def test_settings_hold(tmp_path, monkeypatch):
    (tmp_path / "pyproject.toml").write_text('[tool.transpile]\nexclude = ["m.py"]\n')
    _, compiled = graphs_per_call(imported(tmp_path / "m.py", SOURCE, monkeypatch).f)
    assert "settings exclude" in reasons(compiled)


@pytest.mark.parametrize(
    "setting, graphs", [("", 1), ('exclude = ["m.py"]', 2), ('ignore = ["unsupported"]', 2)]
)
def test_settings_hold_for_unsupported_code(tmp_path, monkeypatch, setting, graphs):
    (tmp_path / "pyproject.toml").write_text(f"[tool.transpile]\n{setting}\n")
    source = """
        def f(x):
            x = torch.autograd.Variable(x * 2)
            return x.sin()
    """
    backend = Counting()
    compiled = transpile.compile(
        imported(tmp_path / "m.py", source, monkeypatch).f, backend=backend
    )
    assert torch.equal(compiled(POSITIVE), (POSITIVE * 2).sin())
    assert backend.runs_in(compiled, POSITIVE) == graphs


def test_functions_that_the_collector_has_frozen(tmp_path, monkeypatch):
    module = imported(tmp_path / "m.py", SOURCE, monkeypatch)
    frozen_heap.thaw()
    gc.freeze()
    try:
        assert graphs_per_call(module.f)[0] == 1
    finally:
        gc.unfreeze()
        frozen_heap.freeze()


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_torchscript_still_compiles_a_repaired_function(tmp_path, monkeypatch):
    function = imported(tmp_path / "m.py", SOURCE, monkeypatch).f
    assert graphs_per_call(function)[0] == 1
    assert_equal_on(
        [(POSITIVE, CALLS[0][1]), (NEGATIVE, CALLS[1][1])], torch.jit.script(function), plain()
    )
