"""One function of an imported module is rewritten, with what a run showed about it."""

import ast
import inspect
from dataclasses import replace
from functools import partial
from pathlib import Path
from textwrap import dedent, indent

import pytest
import torch
from support.observing import observed

import transpile
from transpile import runtime
from transpile.engine.observed import ModuleSource
from transpile.findings import RewriteError
from transpile.observations import BreakKind, Observation


def repair(annotated, **options):
    source, seen = observed(annotated)
    return ModuleSource(source, "_rt").repair(seen[0].line, seen, **options)


def in_method(body, name="save"):
    """By its name and its signature, `save` is never compiled and has no tensor."""
    header = f"import math\nclass A(Base):\n    def {name}(self, x, flag: bool = False, s=None):\n"
    return header + indent(dedent(body).strip("\n") + "\nreturn x\n", " " * 8)


def fixed(result):
    return [(finding.line, finding.rule) for finding in result.findings if finding.fixed]


@pytest.mark.parametrize(
    "body, expected",
    [
        ("if flag: #! branch flag\n    x = -x", "_rt.where(flag,"),
        ("if flag: #! branch\n    x = -x", "_rt.where(flag,"),
        ("if self.ready: #! branch self.ready\n    x = -x", "_rt.where(self.ready,"),
        ("if helper(x): #! branch\n    x = -x", "_rt.where(helper(x),"),
        ("if s['k']: #! branch\n    return -x", "return _rt.where(s['k'],"),
        ("if (\n    s.k  #! branch\n):\n    x = -x", "_rt.where(s.k,"),
        ("if s is not None and s.k: #! branch\n    x = -x", "where(s.k,"),
        ("if self.training and s.k: #! branch\n    x = -x", "where(s.k,"),
        ("if s.a or s.b: #! branch\n    x = -x", "_rt.either(s.a, lambda: s.b)"),
        ("if any(s[k] for k in s): #! branch\n    x = -x", "_rt.where(_rt.lift(any)(s[k] for"),
        ("if not s.k: #! branch\n    raise ValueError()", "_rt.guard(_rt.negate(s.k),"),
        ("x = x if s.k else -x #! branch", "_rt.where(s.k,"),
        ("assert s.k #! branch", "assert _rt.holds(s.k)"),
        ("x = x * (not s.k) #! branch", "_rt.negate(s.k)"),
        ("x = s.a or s.b #! branch", "_rt.where((_left := s.a),"),
        ("while s.go(x): #! branch\n    x = x / 2", "_rt.repeat(lambda x: s.go(x),"),
        ("while flag: #! branch flag\n    flag = f(flag)", "_rt.repeat(lambda flag: flag,"),
        ("for f in s:\n    if f.k: #! branch\n        break\n    x = f(x)", "_rt.surely(_stop)"),
        ("x = s(lambda v: v if s.k else -v) #! branch", "lambda v: _rt.where(s.k,"),
        ("def f(v):\n    return v if s.k else -v #! branch", "return _rt.where(s.k,"),
        ("s(flag.item()) #! scalar", "s(_rt.lift(flag).item())"),
        ("x = s.k.tolist() #! scalar", "_rt.lift(s.k).tolist()"),
        ("x = float(flag) / int(x.size(0)) #! scalar", "_rt.lift(float)(flag) / int(x.size(0))"),
        ("x = math.sqrt(s['k']) #! scalar", "_rt.lift(math.sqrt)(s['k'])"),
        ("x = s[flag] #! scalar flag", "_rt.lift(s)[flag]"),
        ("x = x[self.w].mean() #! size", "_rt.lift(x)[self.w]"),
        ("y = x[s.w] * 2 #! size\nx[s.w] = y", "_rt.lift(x)[s.w]"),
        ("self.out.info('a') #! message", "_rt.defer(self.out.info)('a')"),
        ("say('a') #! message", "_rt.defer(say)('a')"),
        ("self.table = s(x) #! store", "_rt.lift(self).table = s(x)"),
    ],
)
def test_an_observation_shows_a_site_that_the_source_does_not(body, expected):
    source, seen = observed(in_method(body))
    module = ModuleSource(source, "_rt")
    result = module.repair(3, seen)
    assert expected in result.after
    assert any(finding.fixed for finding in result.at(seen[0].line))
    assert module.repair(3).tree is None


@pytest.mark.parametrize(
    "body",
    [
        "if s is None or isinstance(s, str) or s == 'a': #! branch s\n    x = -x",
        "if not torch.compiler.is_compiling() and s.k: #! branch\n    x = -x",
        "if flag: #! other x\n    x = -x",
        "x.data = s #! store",
        "self.weight.scale = s #! store",
        "if flag: #! branch flag\n    del x",
        "try:\n    assert flag #! branch flag\nexcept AssertionError:\n    pass",
        "s().update(logging.root.level) #! message",
        "s.setLevel(10) #! message",
        "self.out.exception('a') #! message",
        "x = x * (flag.item() is True) #! scalar flag",
        "if flag:  # transpile: ignore #! branch flag\n    x = -x",
    ],
)
def test_what_an_observation_does_not_overrule(body):
    result = repair("import torch\n" + in_method(body), ignore=["ahead"])
    assert (result.tree, result.after) == (None, result.before)


def test_a_store_on_a_tensor_subclass_stays():
    assert repair(in_method("self.k = x #! store").replace("Base", "torch.Tensor")).tree is None


def test_a_test_with_a_tensor_explains_the_break_by_itself():
    result = repair(in_method("x = (x if flag else -x) if x.sum() > 0 else x #! branch x"))
    assert "x if flag else -x" in result.after


def test_a_call_ahead_of_the_tensor_may_give_one_too():
    result = repair(in_method("if s.on and f(x) and x.sum() > 0: #! branch\n    x = -x"))
    assert "_rt.where(_rt.both(f(x), lambda: x.sum() > 0)" in result.after


def test_an_observed_logger_is_one_in_the_other_arms_too():
    body = "s.info('a') #! message\nif x.sum() > 0:\n    s.warning('b')\ns.flush()"
    after = repair(in_method(body)).after
    assert "_rt.defer(s.warning)" in after
    assert "defer(s.flush)" not in after


@pytest.mark.parametrize(
    "body",
    [
        "if x.sum() > 0: #! branch x\n    x = x + torch.randn(3)",
        "if x.sum() > 0: #! branch x\n    x = x[1:]",
        "x = torch.zeros(x.sum().item()) #! scalar x",
        "x = x[x > 0].sort() #! size x",
        "parts = [x, -x]\nx = parts[x.argmax()] #! scalar x",
    ],
)
def test_no_heuristic_vetoes_a_break_that_a_run_has_not_failed_to_repair(body):
    source, (seen,) = observed("import torch\n" + in_method(body, "forward"))
    module = ModuleSource(source, "_rt")
    repair_with = partial(module.repair, seen.line, ignore=["ahead"])
    (guessed,) = repair_with().findings
    (measured,) = repair_with([seen]).findings
    (borne_out,) = repair_with([replace(seen, is_unrepaired=True)]).findings
    assert (guessed.fixed, measured.fixed, borne_out) == (False, True, guessed)


@pytest.mark.parametrize("name", ["__init__", "main", "test_it", "to_list"])
def test_guesses_about_what_is_compiled_give_way(name):
    source = in_method("self.n = torch.nn.ReLU()\nprint(x)\nx = x * x.max().item() #! other", name)
    source, seen = observed("import torch\n" + source)
    module = ModuleSource(source, "_rt")
    assert fixed(module.repair(4, seen)) == [(6, "log"), (7, "scalar")]
    assert (7, "scalar") not in fixed(module.repair(4))


def test_in_a_test_only_the_function_that_broke_is_rewritten():
    result = repair("""
        def test_it(x):
            assert x.sum() > 0
            def broke(x):
                return x if x else -x #! branch x
            def other(x):
                return x if x.sum() > 0 else -x
    """)
    assert fixed(result) == [(4, "ternary")]


def test_torchscript_is_no_reason_to_leave_a_function_but_settings_and_compilers_are():
    source = """
        import numba, torch
        {}
        def f(x):
            return x if x.sum() > 0 else -x #! branch x
        scripted = torch.jit.script(f)
    """
    assert fixed(repair(source.format(""))) == [(4, "ternary")]
    assert repair(source.format("@numba.jit")).tree is None
    assert repair(source.format(""), keep=["f"]).tree is None
    assert repair(source.format(""), ignore=["ternary"]).tree is None


SITES = """\
import torch
class A:
    @staticmethod
    def f(x):
        if (x <
                0).any():
            raise ValueError("negative")
        for _ in range(3):
            if x.sum() > 9:
                break
            x = x * 2
        return x if x.max() > 1 else -x
    def g(x):
        return x if x.max() > 1 else -x
"""
ALL = {5: "guard", 8: "loop-exit", 12: "ternary"}


@pytest.mark.parametrize("line, site", [(5, 5), (6, 5), (7, 5), (8, 8), (9, 8), (12, 12)])
def test_a_line_names_its_site_before_the_repair_and_after(line, site):
    module = ModuleSource(SITES, "_rt")
    assert [finding.line for finding in module.repair(4).at(line)] == [site]
    findings = module.repair(4, left=[line]).findings
    assert {f.line: f.rule for f in findings} == {n: ALL[n] for n in ALL if n != site}


def test_spans_and_lines_outside_functions():
    module = ModuleSource(SITES, "_rt")
    assert [module.span_of(n) for n in (2, 3, 12, 13, 99)] == [
        None,
        (3, 12),
        (3, 12),
        (13, 14),
        None,
    ]
    assert module.repair(1).tree is None
    assert module.repair(4).at(4) == ()
    with pytest.raises(RewriteError, match="1:5"):
        ModuleSource("def (", "_rt")


def test_the_tree_has_one_function_changed_at_its_own_lines_and_no_import():
    module = ModuleSource(SITES, "_rt")
    first = module.repair(4, [Observation(12, BreakKind.BRANCH, frozenset("x"))])
    assert ast.dump(module.repair(4).tree) == ast.dump(first.tree)
    assert "guard" not in ast.unparse(module.repair(13).tree)
    assert "import runtime" not in ast.unparse(first.tree)
    namespace = {"_rt": runtime}
    exec(compile(first.tree, "model.py", "exec"), namespace)
    assert "_rt" not in namespace["A"].g.__code__.co_names
    with pytest.raises(ValueError, match="negative") as caught:
        namespace["A"].f(-torch.ones(2))
    assert {entry.lineno + 1 for entry in caught.traceback if entry.path == "model.py"} == {7}


def test_a_module_that_was_fixed_on_disk_keeps_its_name_for_the_runtime():
    source = transpile.rewrite(SITES).code
    module = ModuleSource(source, "_other")
    assert all(module.repair(n).tree is None for n in (5, source.count("\n")))


def test_an_observation_follows_its_site_through_the_rounds():
    result = repair("""
        def f(x, s, mode):
            if mode:
                if s.first: #! branch
                    return x
            print(x)
            if s.second: #! branch
                x = x * 2 if s.third else x #! branch
            return x
    """)
    assert [line for line, _ in fixed(result)] == [3, 5, 6, 7]


def test_torchs_own_loss_gets_its_guard(monkeypatch):
    loss = torch.nn.functional.gaussian_nll_loss
    path, (lines, start) = inspect.getsourcefile(loss), inspect.getsourcelines(loss)
    line = start + next(i for i, text in enumerate(lines) if "torch.any(var < 0)" in text)
    module = ModuleSource(Path(path).read_text(encoding="utf-8"), "_rt")
    result = module.repair(line, [Observation(line, BreakKind.BRANCH, frozenset({"var"}))])
    assert fixed(result) == [(line, "guard")]
    node = next(n for n in result.tree.body if getattr(n, "name", "") == loss.__name__)
    monkeypatch.setitem(loss.__globals__, "_rt", runtime)
    namespace = {}
    exec(compile(ast.Module([node], []), path, "exec"), loss.__globals__, namespace)
    compiled = torch.compile(namespace[loss.__name__], backend="eager", fullgraph=True)
    x, var = torch.arange(3.0), torch.ones(3)
    torch.testing.assert_close(compiled(x, -x, var), loss(x, -x, var))
    with pytest.raises(ValueError, match="negative"):
        compiled(x, -x, -var)
