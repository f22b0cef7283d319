"""`fix --from` and `check --from` take the sites that a report saw break."""

import json
import os
import runpy

import pytest
import torch
from support.observing import observed
from support.projects import write

import transpile
from transpile.analysis import evidence
from transpile.cli import main
from transpile.codemod.from_report.relocation import all_functions
from transpile.engine.module import parse_module, rewrite_module
from transpile.engine.registry import select_rules

MODEL = """
    import torch


    class A:
        def forward(self, x, flag=False):
            if self.debug:
                print(x)
            if flag: #! branch flag x
                x = x + 1
            return x


    class B:
        def forward(self, x, flag=False):
            if flag:
                x = x + 1
            return x
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    write(tmp_path, {"pyproject.toml": ""})
    monkeypatch.chdir(tmp_path)
    return tmp_path


def measure(project, files, **fields):
    """Writes `files`, and then a report of the breaks that their comments name."""
    breaks = []
    for name, annotated in files.items():
        source, seen = observed(annotated)
        write(project, {name: source})
        os.utime(project / name, (1, 1))
        functions = list(all_functions(parse_module(source).body))
        for one in seen:
            names = ["<module>", *(f.name for f in functions if one.line in f.lines)]
            entry = dict(file=name, line=one.line, function=names[-1], kind=one.kind.value)
            entry |= dict(source=source.split("\n")[one.line - 1].strip(), status="repaired")
            breaks.append(entry | dict(tensors=sorted(one.tensors), installed=False) | fields)
    report = dict(format="transpile-explain", version=1, root=".", models=[{"breaks": breaks}])
    write(project, {"report.json": json.dumps(report)})
    os.utime(project / "report.json", (2, 2))


@pytest.fixture
def run(capsys):
    def run(command, *arguments, status=0):
        assert main([command, "--from", "report.json", *arguments]) == status
        captured = capsys.readouterr()
        return captured.out + captured.err

    return run


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))


@pytest.mark.parametrize(
    "style, repair",
    [
        ([], "x = _rt.where(flag, lambda: x + 1, lambda: x)"),
        (["--plain"], "x = torch.where(torch.as_tensor(flag).bool(), x + 1, x)"),
    ],
)
def test_only_the_site_that_broke_changes_and_only_once(project, run, style, repair):
    measure(project, {"model.py": MODEL, "other.py": MODEL.replace("#!", "#")})
    model, other = project / "model.py", (project / "other.py").read_text()
    expected = model.read_text().replace("if flag:\n            x = x + 1", repair, 1)
    assert "model.py:8:9 branch" in run("check", *style, status=1)
    assert f"+        {repair}" in run("fix", "--diff", *style)
    assert "Fixed 1 site in 1 of 1 file." in run("fix", *style)
    once = model.read_text()
    assert once.replace("from transpile import runtime as _rt\n", "") == expected
    assert "model.py:8 left: it has been rewritten" in run("fix", *style)
    run("check", *style)
    assert (model.read_text(), (project / "other.py").read_text()) == (once, other)

    namespace = runpy.run_path(str(model))
    module, x = namespace["A"](), torch.zeros(2)
    module.debug = False
    compiled = torch.compile(module.forward, backend="eager", fullgraph=True)
    for flag in (True, False):
        assert torch.equal(compiled(x, torch.tensor(flag)), x + flag)
        assert torch.equal(module.forward(x, flag), x + flag)


def repaired_lines(body, plain=False, enable=(), ignore=()):
    source, seen = observed(body)
    result = rewrite_module(
        source, select_rules(ignore, enable), plain, 88, (), evidence.Measured(seen)
    )
    return sorted({finding.line for finding in result.findings if finding.fixed}), result


# A site that must come along is marked `#+`. Every other line without `#!` has to stay.
@pytest.mark.parametrize(
    "source",
    [
        """
        def arms(x, y):
            if y.sum() > 0: #! branch
                print("a") #+
                x = x * 2 if x.max() > 1 else x #+
            elif y.min() > 0: #+
                x = -x
            return x if x.min() > 0 else -x
        """,
        """
        def rest_after_a_return(x, mode):
            if mode:
                x = x if x.min() > 0 else -x
            if x.sum() > 0: #! branch
                return x
            return x if x.min() > 0 else -x #+
        """,
        """
        def guard(x):
            if x.isnan().any(): #! branch
                print("bad") #+
                raise ValueError("nan")
            elif x.min() > 0:
                x = -x
            return x
        """,
        """
        def number(x):
            n = x.sum().item() #! scalar
            k = int(n) #+
            m = x.max().item()
            return x * k if n > 0 else x * m #+
        """,
        """
        def read_behind_a_test(x):
            n = x.sum().item() #+
            m = x.max().item()
            return x if n > 0 else x * m #! branch
        """,
        """
        def flags(x):
            ok = not x.any() #! branch
            x = x if ok else -x #+
            if x.min() > 0: #! branch
                k = 1
            else:
                k = 2
            return x if k == 1 else -x #+
        """,
        """
        def peak(x):
            return x.max().item() #! scalar
        def caller(x):
            x = x if x.sum() > 2 else -x
            return x if peak(x) > 2 else -x #+
        """,
        """
        def loop(x, layers, mode):
            for layer in layers:
                x = x if x.sum() > 0 else layer(x) #! branch
                if mode:
                    print(x)
            return x
        """,
    ],
)
def test_a_site_brings_those_that_it_needs(source):
    lines = source.strip("\n").split("\n")
    assert repaired_lines(source)[0] == [n for n, line in enumerate(lines, 1) if "#" in line]


def test_an_exit_brings_the_rest_of_its_loop():
    lines, _ = repaired_lines("""
        def f(x):
            for _ in range(3):
                if x.sum() > 9: #! branch
                    break
                x = x * 2 if x.max() > 0 else x
            return x if x.max() > 0 else -x
    """)
    assert lines == [2, 5]


def test_a_site_that_stays_brings_nothing_and_gives_its_true_reason():
    source = """
        import torch
        def f(x, y):
            if y.sum() > 0: #! branch
                print("a")
                del y
            return x
    """
    lines, result = repaired_lines(source, ignore=["ahead"])
    assert (lines, [f.message for f in result.findings]) == ([], ["an arm uses `del`"])


def test_an_opt_in_acts_on_the_sites_that_broke():
    source = """
        def f(x):
            if x.min() < 0: #! branch
                raise ValueError("a")
            assert x.max() < 9
    """
    assert repaired_lines(source, enable=["device-assert"])[1].code.count("on_device") == 1


def test_the_plain_style_does_not_guess_among_operands():
    source = """
        import torch
        def f(x, s):
            return x if s.a and s.b else -x #! branch
    """
    assert repaired_lines(source)[0] == [3]
    assert "does not show which" in repaired_lines(source, plain=True)[1].findings[0].message


def test_the_plain_style_leaves_a_site_that_the_runtime_refused(project, run):
    measure(project, {"model.py": MODEL}, status="kept")
    assert "model.py:8 left: the run found no exact repair" in run("check", "--plain")
    assert "model.py:8:9 branch" in run("check", status=1)


def test_from_a_measured_run_to_one_graph(project, run):
    source = """
        import torch
        def step(x, state, debug=False):
            if debug:
                print(x)
            for _ in range(2):
                x = x * 2 if state["grow"] else x
                x = x - 1 if x.max() > 3 else x
            return x
    """
    write(project, {"steps.py": source})
    arguments = torch.ones(2), {"grow": torch.tensor(True)}
    step = runpy.run_path(str(project / "steps.py"))["step"]
    transpile.explain.with_options(backend="eager")(step, *arguments).to_json("report.json")
    assert "Fixed 2 sites" in run("fix")
    assert "print(x)" in (project / "steps.py").read_text()
    fixed = runpy.run_path(str(project / "steps.py"))["step"]
    compiled = torch.compile(fixed, backend="eager", fullgraph=True)
    assert torch.equal(compiled(*arguments), step(*arguments))


def test_a_file_that_never_imports_torch_is_fixed(project, run):
    measure(project, {"m.py": "def f(x, k):\n    return x if k else -x #! branch k\n"})
    run("fix")
    assert "where" in (project / "m.py").read_text()
    assert runpy.run_path("m.py")["f"](1, False) == -1


@pytest.mark.parametrize("function", ["A.forward", "A.forward.<locals>.<lambda>"])
def test_a_line_that_moved_in_its_function_is_found(project, run, function):
    measure(project, {"model.py": MODEL}, function=function)
    edit(project / "model.py", "        if self.debug", "        x = -x\n\n        if self.debug")
    assert "model.py:10:9 branch" in run("fix")


def test_a_line_of_another_function_that_took_its_place_is_not_it(project, run):
    twice = "def {}(x, k):\n    return x if k else -x"
    measure(project, {"m.py": twice.format("f") + " #! branch k\n"})
    edit(project / "m.py", "def f", twice.format("g") + "\ndef f")
    assert "m.py:4:12 ternary" in run("check", status=1)


@pytest.mark.parametrize(
    "old, new, reason",
    [
        ("if flag:", "if not flag:", "has changed"),
        ("if self.debug", "if flag:\n            x = -x\n        if self.debug", "others read"),
    ],
)
def test_a_line_that_cannot_be_found_again_is_left(project, run, old, new, reason):
    measure(project, {"model.py": MODEL})
    edit(project / "model.py", old, new)
    before = (project / "model.py").read_text()
    output = run("fix")
    assert reason in output and "1 break left" in output
    assert (project / "model.py").read_text() == before


def test_a_second_run_spares_a_twin_that_slid_to_the_saved_line(project, run):
    source = """
        import torch
        def f(x, k):
            if k: #! branch k
                x = -x
            if x.sum() > 0: #! branch
                x = -x
            if x.sum() > 0:
                x = x * 2
            return x
    """
    measure(project, {"m.py": source})
    run("fix", "--plain")
    once = (project / "m.py").read_text()
    assert once.split("\n")[4].strip() == "if x.sum() > 0:"
    run("fix", "--plain")
    assert (project / "m.py").read_text() == once
    measure(project, {"m.py": once.replace("> 0:", "> 0: #! branch")})
    assert "Fixed 1 site" in run("fix", "--plain")


def test_files_outside_the_paths_are_listed_and_left(project, run):
    names = ["src/a.py", "b.py", "vendor/c.py", "gone.py", "env/site-packages/d.py"]
    measure(project, dict.fromkeys(names, MODEL))
    write(project, {"pyproject.toml": '[tool.transpile]\nexclude = ["vendor/"]'})
    (project / "gone.py").unlink()
    output = run("fix", "src", "vendor")
    assert "b.py:8 left: the file is not among those searched" in output
    assert "c.py:8 left: the `exclude` setting" in output
    assert "gone.py:8 left: the file no longer exists" in output
    assert "Fixed 1 site in 1 of 1 file; 4 breaks left." in output
    run("fix")
    changed = [
        name for name in names if name != "gone.py" and "_rt" in (project / name).read_text()
    ]
    assert changed == ["src/a.py", "b.py"]
    assert "typo.py error" in run("fix", "typo.py", status=2)


def test_an_installed_package_is_left(project, run, monkeypatch):
    measure(project, {"site-packages/lib_of_a.py": MODEL}, file="lib_of_a.py", installed=True)
    monkeypatch.syspath_prepend(project / "site-packages")
    assert "lib_of_a.py:8 left: the file is in an installed package" in run("fix")


def test_torchscript_limits_hold_on_disk(project, run):
    script = "import torch\nfrom model import A\ntorch.jit.script(A())\n"
    measure(project, {"model.py": MODEL, "export.py": script})
    assert "model.py:8 left: TorchScript" in run("check")


def test_every_break_is_accounted_for(project, run):
    source = """
        import torch
        g = lambda x: x if x else -x #! branch x
        def f(x):
            x = unknown(x) #! other
            return x.nonzero() #! size x
    """
    measure(project, {"m.py": source})
    write(project, {"pyproject.toml": "[tool.transpile]\nignore = ['ahead']"})
    output = run("fix")
    assert "m.py:2 left: only code inside a `def`" in output
    assert "m.py:4 left: no rule" in output
    assert "m.py:5:12 data-size refused" in output


def test_a_report_without_breaks_changes_nothing(project, run):
    measure(project, {"model.py": MODEL.replace("#!", "#")})
    assert run("fix") == "The report has no breaks to fix.\n"
