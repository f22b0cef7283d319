"""The runtime among torch's other features, in threads, and where torch is unsuitable."""

import concurrent.futures
import logging
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
from support.programs import BOTH_SIGNS, NEGATIVE, POSITIVE, assert_kept, assert_one_graph, run
from support.programs import rewritten as new

import transpile.runtime
from transpile.runtime._private import selftest, supported

logger = logging.getLogger("model")


class Model(torch.nn.Module):
    def forward(self, x):
        if x.isnan().any():
            raise ValueError("not a number")
        print("input", x)
        return x.log() if x.min() > 0 else x * 2


class Branches(torch.nn.Module):
    def forward(self, x):
        print("exporting")
        logger.info("exporting")
        assert (x < 9).all(), "too large"
        return x.log() if x.min() > 0 else x * 2


def mismatched(x):
    y = x.sin()
    y = y.sum(0, keepdim=True) if y.sum() > 0 else y * 2
    return y.cos()


def mismatched_in_loop(x):
    for _ in range(4):
        y = x.double().sin().cos().exp().abs().sqrt().neg().tanh().relu() + 1 if x.sum() > 0 else x
    return y


def test_fullgraph():
    assert_one_graph(Model, BOTH_SIGNS, fullgraph=True)


def test_fullgraph_error_gives_the_reason(without_prologue):
    torch._dynamo.reset()
    with pytest.raises(torch._dynamo.exc.Unsupported, match="differ in the shape"):
        torch.compile(new(mismatched), backend="eager", fullgraph=True)(POSITIVE)


def test_nested_graph_breaks():
    with torch._dynamo.config.patch(nested_graph_breaks=True):
        assert_one_graph(Model, BOTH_SIGNS)
        assert_kept(mismatched, BOTH_SIGNS, "shape")


def test_inference_mode():
    with torch.inference_mode():
        assert_one_graph(Model, BOTH_SIGNS)


@pytest.mark.parametrize("program", [mismatched, mismatched_in_loop])
def test_a_refusal_costs_no_graph(program):
    compiled = assert_kept(program, BOTH_SIGNS, "differ")
    assert compiled.most_graphs_in_a_call == run(program, BOTH_SIGNS, "eager").most_graphs_in_a_call


def test_strict_export_gives_both_arms_and_none_of_our_operators():
    exported = torch.export.export(new(Branches)(), (POSITIVE,), strict=True)
    assert "transpile" not in {getattr(n.target, "namespace", "") for n in exported.graph.nodes}
    for x in (POSITIVE, NEGATIVE):
        assert torch.equal(exported.module()(x), Branches()(x))


def scaled(x, scale):
    if x.min() < -50:
        raise ValueError(f"thread {scale}")
    return x.log() * scale if x.min() > 0 else x * scale


def test_threads_compile_and_run_at_once():
    torch._dynamo.reset()
    function = new(scaled)

    def work(scale):
        call = torch.compile(function, backend="eager") if scale % 2 else function
        for x in [POSITIVE, NEGATIVE] * 20:
            assert torch.equal(call(x, scale), scaled(x, scale))
            with pytest.raises(ValueError, match=f"thread {scale}"):
                call(x - 99, scale)

    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(2, 8)))


def python(script, **environment):
    command = [sys.executable, "-c", textwrap.dedent(script)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    assert done.returncode == 0, done.stderr
    return done


def test_site_keys_do_not_depend_on_the_process_or_on_other_sites():
    script = """
        import sys, torch
        from transpile import runtime as rt
        def other(x): rt.defer(print)("other", end=" "); rt.guard(x < 0, KeyError); return x.histc()
        def ours(x): rt.guard(x.sum() < 0, lambda: KeyError(f"{x} {x.dim() in {1, 'a', 'b'}}")); return x.histc()
        def show_key(graph, inputs):
            effect, = graph.graph.find_nodes(op="call_function", target=torch.ops.transpile.effect.default)
            print(effect.args[1])
            return graph
        if sys.flags.hash_randomization:
            torch.compile(other, backend="eager")(torch.ones(1))
        torch.compile(ours, backend=show_key)(torch.ones(1))
    """  # noqa: E501
    first, second = (python(script, PYTHONHASHSEED=seed).stdout for seed in "01")
    assert second == f"other {first}"


def test_on_an_unsuitable_torch_the_runtime_is_plain_python():
    done = python("""
        import torch, warnings
        from torch._dynamo.comptime import ComptimeContext
        from transpile import runtime as rt
        warnings.simplefilter("always")
        del ComptimeContext._i_will_not_complain_if_bc_breaks_InstructionTranslator
        def step(x):
            rt.defer(print)(rt.late(lambda: x.item()))
            return rt.where(x > 0, lambda: x + 1, lambda: x - 1)
        for value in (1, -1):
            print(torch.compile(step, backend="eager")(torch.tensor(value)).item())
    """)
    assert done.stdout.split() == ["1", "2", "-1", "-2"]
    assert done.stderr.count("transpile does not work with torch") == 1


@pytest.mark.parametrize(
    "release, override, reason",
    [((2, 10), "1", "needs 2.11 or later"), ((9, 0), "", "set TRANSPILE_UNTESTED_TORCH=1")],
)
def test_an_untested_release_is_unsuitable(monkeypatch, release, override, reason):
    monkeypatch.setattr(supported, "RELEASE", release)
    monkeypatch.setenv("TRANSPILE_UNTESTED_TORCH", override)
    with pytest.raises(RuntimeError, match=reason):
        selftest.run()


def test_a_newer_release_can_be_tried(monkeypatch):
    monkeypatch.setattr(supported, "RELEASE", (9, 0))
    monkeypatch.setenv("TRANSPILE_UNTESTED_TORCH", "1")
    supported.check()


def test_on_an_unsuitable_torch_compile_is_torchs():
    done = python("""
        import torch, torch._dynamo, transpile
        del torch._dynamo.variables.TensorVariable._warn_capture_scalar_outputs
        step = transpile.compile(lambda x: x + 1 if x > 0 else x - 1, backend="eager")
        print(step(torch.tensor(1)).item())
    """)
    assert done.stdout == "2\n"
    assert "has no _warn_capture_scalar_outputs" in done.stderr


def test_rewritten_code_imports_without_torch():
    done = python("""
        import sys
        sys.modules["torch"] = None
        from transpile import runtime as rt
        rt.defer(print)(rt.where(rt.both(1, lambda: []), lambda: "then", lambda: "otherwise"))
    """)
    assert (done.stdout, done.stderr) == ("otherwise\n", "")


def test_eager_code_does_not_load_dynamo():
    done = python("""
        import sys, torch
        from transpile import runtime as rt
        print(rt.where(torch.ones(1), lambda: "torch._dynamo" in sys.modules, lambda: None))
    """)
    assert done.stdout == "False\n"


def test_the_folders_import_one_way():
    order = "private devices operators prologue graph export effects autograd symbolic"
    order += " ahead unsupported branches backend"
    layers = [f"_{name}" for name in order.split()]
    for path in Path(transpile.runtime.__file__).parent.glob("*/*.py"):
        imported = re.findall(r"from transpile\.runtime\.(\w+)", path.read_text())
        assert set(imported).isdisjoint(layers[layers.index(path.parent.name) + 1 :]), path


def test_private_torch_api_is_used_in_one_place():
    folder = Path(transpile.runtime.__file__).parent
    outside = [path for path in folder.rglob("*.py") if path.parent.name != "_private"]
    assert [path.name for path in outside if "torch._" in path.read_text()] == []
    others = [*folder.parent.glob("live/ex*/*.py"), *folder.parent.glob("live/*.py")]
    unquoted = re.compile(r'(?<!")torch\._(?!_)')  # `torch.__file__` is public
    assert [p.name for p in others if unquoted.search(p.read_text())] == []
    assert any("torch._" in path.read_text() for path in folder.glob("_private/*.py"))
