"""Size, nesting and newer syntax: a rewrite up to the limit, and a clear refusal past it."""

import ast
import importlib
import sys
from pathlib import Path

import pytest
from support.commands import cli as cli
from support.projects import STEP, python

import transpile
from transpile.engine import limits

SHAPES = {
    "sum": lambda n: "y = x" + " + x" * n,
    "calls": lambda n: "y = " + "f(" * n + "x" + ")" * n,
    "methods": lambda n: "y = x" + ".t()" * (n // 2),
    "signs": lambda n: "y = " + "-" * n + "x",
    "elif": lambda n: "if a: y = x" + "\n        elif a: y = x" * n + "\n        else: y = x",
}


def nested(statement):
    """The statement stands in an arm, so it is moved as well as analysed."""
    return STEP.replace("z = x + y", f"{statement}\n        z = y")


def loops(count):
    headers = "".join(f"{' ' * (n + 1)}for _ in x:\n" for n in range(count))
    return (
        f"import torch\ndef step(x):\n{headers}{' ' * 30}x = -x if x.sum() > 0 else x\n return x\n"
    )


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_nesting(shape):
    assert transpile.rewrite(nested(shape(limits.MOST_LEVELS - 6))).findings
    with pytest.raises(transpile.RewriteError, match="^4:1 `step` is nested .* limit is 150"):
        transpile.rewrite(nested(shape(limits.MOST_LEVELS)))
    with pytest.raises(transpile.RewriteError, match="nested too deeply"):
        transpile.rewrite(nested(shape(10_000)))


def test_loops_in_loops():
    assert transpile.rewrite(loops(limits.MOST_LOOPS)).findings
    with pytest.raises(transpile.RewriteError, match="11 loops in one another"):
        transpile.rewrite(loops(limits.MOST_LOOPS + 1))


def test_too_many_early_returns_are_refused_before_any_is_tried(monkeypatch):
    monkeypatch.delattr("transpile.engine.function.Rewrite")
    exits = "".join(f"    if x.sum() > {n}:\n        return x * {n}\n" for n in range(40))
    result = transpile.rewrite(f"import torch\ndef step(x):\n{exits}    return x\n")
    assert result.findings[-1].message == "the function is nested too deeply to rewrite"


def test_a_deep_function_is_no_obstacle_if_it_is_kept_or_has_no_site():
    deep = nested(SHAPES["sum"](300)).replace("step", "deep")
    assert transpile.rewrite(deep + STEP, keep=["deep"]).findings
    assert transpile.rewrite(f"{STEP}def deep(x):\n    {SHAPES['sum'](300)}").findings


PAST_LIMITS = {
    "large": (lambda: STEP + "#" * limits.MOST_CHARACTERS, "the limit is 5,000,000"),
    "deep": (lambda: nested(SHAPES["sum"](200)), "the limit is 150"),
}


@pytest.mark.parametrize("source, cause", PAST_LIMITS.values(), ids=PAST_LIMITS)
def test_fix_and_the_hook_leave_such_a_file_and_say_why(cli, monkeypatch, source, cause):
    Path("vast.py").write_text(text := source().replace("import torch", "if 0: import torch"))
    status, _, err = cli("fix")
    assert (status, Path("vast.py").read_text() == text) == (2, True)
    assert err.startswith("vast.py:") and cause in err and err.count("\n") == 1

    monkeypatch.syspath_prepend(Path.cwd())
    with transpile.install("vast"), pytest.warns(RuntimeWarning, match=cause):
        assert importlib.import_module("vast").step
    del sys.modules["vast"]


@pytest.mark.parametrize(
    "source",
    ["#" * (limits.MOST_CHARACTERS + 1), SHAPES["calls"](300), "def f[T = int](): ..."],
    ids=["large", "deep", "newer"],
)
def test_a_file_without_torch_is_past_no_limit(source):
    assert transpile.rewrite(source).findings == ()


@pytest.mark.parametrize(
    "line, version",
    [
        ("try: pass\nexcept* OSError: pass", (3, 11)),
        ("a[*b]", (3, 11)),
        ("type Pair = tuple[int, int]", (3, 12)),
        ("class Box[T]: ...", (3, 12)),
        ('f"{a["key"]}"', (3, 12)),
        ("f\"{'\\n'.join(a)}\"", (3, 12)),
        ("type A = int\ndef f[T = int](): ...", (3, 13)),
        ('t"{a}"', (3, 14)),
        ("try: pass\nexcept OSError, KeyError: pass", (3, 14)),
    ],
)
def test_newer_syntax_is_rewritten_or_names_its_python(line, version):
    source = f"{STEP}{line}\n"
    if sys.version_info >= version:
        assert ast.parse(transpile.rewrite(source).code).body[1].module == "transpile"
    else:
        with pytest.raises(transpile.RewriteError, match="run transpile with Python") as raised:
            transpile.rewrite(source)
        assert raised.value.cause.endswith("Python {}.{} or later".format(*version))


@pytest.mark.parametrize(
    "line", ["print 'old'", "f'{a'", "type A = int\ndef broken(:", "f(a=1, b)"]
)
def test_a_mistake_is_not_blamed_on_the_version(line):
    with pytest.raises(transpile.RewriteError) as raised:
        transpile.rewrite(f"{STEP}{line}\n")
    assert "needs Python" not in raised.value.cause


def test_libcst_and_black_load_only_for_work(tmp_path):
    script = (
        "import sys, transpile\n"
        "for source, width in (sys.argv[1], 88), (sys.argv[2], None), (sys.argv[2], 40):\n"
        "    assert transpile.rewrite(source, line_length=width).findings\n"
        "    print(*sorted({'black', 'libcst'} & set(sys.modules)))"
    )
    refused = STEP.replace("x + y", "x.shape").replace("x.sum", "x.bernoulli().sum")
    assert python("-c", script, refused, STEP, cwd=tmp_path).stdout == "\nlibcst\nblack libcst\n"
