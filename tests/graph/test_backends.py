import copy
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from branching import SharedProduct, arms, step
from torch import nn
from torch._dynamo.exc import BackendCompilerFailed
from torch._dynamo.utils import counters

import transpile
from transpile.graph import DecompositionTable, Pass, Pipeline

aten = torch.ops.aten
BACKENDS = ["transpile", "transpile_fx"]


@pytest.fixture(autouse=True)
def _fresh(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "inductor"))
    torch._dynamo.reset()
    counters.clear()


def products_in(run):
    with torch.profiler.profile() as profile:
        run()
    return sum(e.count for e in profile.key_averages() if e.key in ("aten::mm", "aten::addmm"))


def test_the_backends_are_found_without_an_import():
    code = """
import sys, torch
assert "transpile" not in sys.modules
assert {"transpile", "transpile_fx"} <= set(torch.compiler.list_backends())
print(torch.compile(lambda x: x * 1 + 2, backend="transpile_fx")(torch.ones(1)).item())
assert "libcst" not in sys.modules
"""
    no_compiler = {"CXX": "/nonexistent", "PATH": ""}
    done = subprocess.run([sys.executable, "-c", code], env=no_compiler, capture_output=True)
    assert done.stdout.strip() == b"3.0", done.stderr.decode()


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_repaired_branch_trains_with_the_products_of_one_arm(backend):
    model = SharedProduct()
    reference = copy.deepcopy(model)
    compiled = transpile.compile(model, backend=backend, fullgraph=True)
    try:
        for x in arms():
            torch.testing.assert_close(
                step(model, compiled, x), step(reference, reference, x), rtol=1e-4, atol=1e-4
            )
        with pytest.raises(ValueError, match="too large"):
            compiled((x + 1000).requires_grad_())
        assert model.calls == 2
        assert products_in(lambda: step(model, compiled, x)) == 3
    finally:
        transpile.undo(compiled)


@pytest.mark.parametrize("backend", BACKENDS)
def test_inference_with_dynamic_sizes_is_verified(backend):
    model, pipeline = SharedProduct(), Pipeline(verify=True)
    compiled = transpile.compile(model, backend=backend, options={"pipeline": pipeline})
    try:
        with torch.no_grad():
            for x in (*arms(), arms()[0][:20], arms()[1][:9]):
                torch.testing.assert_close(compiled(x), copy.deepcopy(model)(x))
            assert products_in(lambda: compiled(x)) == 1
    finally:
        transpile.undo(compiled)
    assert len(pipeline.reports) >= 2 and model.calls == 5


def test_inductor_s_options_and_the_user_s_passes_stay_and_attention_is_still_fused():
    seen = []

    def attention(q, k, v):
        return (q @ k.transpose(-2, -1)).div(4.0).softmax(-1) @ v

    options = {"joint_custom_pre_pass": seen.append, "joint_custom_post_pass": seen.append}
    args = [torch.randn(2, 2, 8, 16) for _ in range(3)]
    result = torch.compile(attention, backend="transpile", options=options)(*args)
    torch.testing.assert_close(result, attention(*args))
    assert len(seen) == 2 and counters["inductor"]["fuse_attention"] == 1


def swap_sine(editor):
    sines = list(editor.calls(aten.sin.default))
    return sum(editor.replace(n, editor.add(n, aten.cos.default, *n.args)) for n in sines)


def test_the_disk_cache_tells_pipelines_apart():
    def run(*passes, **settings):
        torch._dynamo.reset()
        pipeline = Pipeline(**settings)
        for one in passes:
            pipeline.add(one)
        options = {"pipeline": pipeline}
        compiled = torch.compile(lambda x: (x / x).sin(), backend="transpile", options=options)
        return round(compiled(torch.zeros(1)).nan_to_num(9).item(), 2), len(pipeline.reports)

    versioned, unversioned = Pass("swap", swap_sine, version="1"), Pass("swap", swap_sine)
    assert [run(), run()] == [(9, 1), (9, 0)]
    assert run(fast_math=True) == (0.84, 1)
    assert [run(versioned, fast_math=True) for _ in range(2)] == [(0.54, 1), (0.54, 0)]
    assert [run(unversioned, fast_math=True) for _ in range(2)] == [(0.54, 1), (0.54, 1)]


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_table_s_rules_are_used_and_then_forgotten(backend):
    table = DecompositionTable()
    table.register(aten.sin, torch.cos)
    table.register(aten.linear.default, lambda x, w, b=None: x + w if b is None else NotImplemented)

    def function(x):
        return F.linear(x, x).sin() + F.linear(x, x, x[0])

    x, options = torch.randn(2, 2), {"pipeline": Pipeline(decompositions=table)}
    changed = torch.compile(function, backend=backend, options=options)(x)
    torch.testing.assert_close(changed, (x + x).cos() + F.linear(x, x, x[0]))
    torch.testing.assert_close(torch.compile(function, backend=backend)(x), function(x))


def test_a_frozen_buffer_that_is_written_without_a_trace_is_read_again():
    class Shifted(nn.BatchNorm1d):
        def forward(self, x):
            return x - self.running_mean * 3

    model, x = Shifted(2), torch.randn(4, 2)
    options = {"pipeline": Pipeline(freeze=True)}
    compiled = torch.compile(model, backend="transpile_fx", options=options)
    with torch.no_grad():
        for _ in range(2):
            assert torch.equal(compiled(x), model(x))
            nn.BatchNorm1d.forward(model, x)


def test_a_copy_that_protects_what_the_backward_pass_reads_stays():
    queue, x = torch.ones(2, 2), torch.ones(2, 2, requires_grad=True)
    result = torch.compile(lambda x: x @ queue.clone(), backend="transpile_fx")(x)
    queue.data.add_(5)
    assert torch.autograd.grad(result.sum(), x)[0].tolist() == [[2, 2]] * 2


def test_frozen_weights_are_prepared_once_and_again_after_a_change():
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(4, 4))
            self.register_buffer("total", torch.zeros(4))

        def forward(self, x):
            self.total += 1
            return x + self.weight @ self.weight + self.total * 3, self.weight * 3

    options, x = {"pipeline": Pipeline(freeze=True)}, torch.ones(4)
    first, second = Scaled(), Scaled()
    compiled = {
        m: torch.compile(m, backend="transpile_fx", options=options) for m in (first, second)
    }

    def check(model):
        expected, actual = copy.deepcopy(model)(x), compiled[model](x)
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
        actual[1].zero_()

    with torch.no_grad():
        check(first)
        assert products_in(lambda: compiled[first](x)) == 0
        for change in (
            lambda: None,
            lambda: first.weight.mul_(2),
            lambda: first.load_state_dict(second.state_dict()),
            lambda: setattr(first.weight, "data", torch.randn(4, 4)),
        ):
            change()
            check(first)
        check(second)
        check(first)
    compiled[first](x)[0].sum().backward()
    assert first.weight.grad is not None


def test_the_fx_backend_is_bit_exact_and_its_results_can_be_written():
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv1d(8, 8, 3, padding=1),
        nn.BatchNorm1d(8),
        nn.Dropout(0.3),
        nn.TransformerEncoderLayer(16, 2, 32, batch_first=True),
    )
    outcomes = []
    for backend in ("aot_eager", "transpile_fx"):
        own = copy.deepcopy(model)
        compiled = torch.compile(lambda x, own=own: own(x).flatten(1) * 1, backend=backend)
        torch.manual_seed(1)
        result = step(own, lambda x, f=compiled: f(x).add_(1), torch.randn(2, 8, 16))
        outcomes.append([result, own.state_dict(), torch.rand(1)])
    torch.testing.assert_close(*outcomes, rtol=0, atol=0)


def test_the_fx_backend_optimises_inside_a_cond():
    def function(x):
        return torch.cond(x.sum() > 0, lambda x: (x @ x) * (x @ x), lambda x: x.sin(), (x,))

    x, compiled = torch.ones(4, 4), torch.compile(function, backend="transpile_fx")
    assert compiled(x).eq(16).all() and torch.equal(compiled(-x), (-x).sin())
    assert products_in(lambda: compiled(x)) == 1


@pytest.mark.parametrize(
    ("backend", "arguments", "message"),
    [
        ("transpile", {"options": {"pipeline": "fast"}}, "must be a Pipeline"),
        ("transpile", {"options": {"fast_math": True}}, r"Pipeline\(fast_math="),
        ("transpile", {"options": {"no_such": 1}}, "no_such"),
        ("transpile_fx", {"mode": "max-autotune"}, "has no mode 'max-autotune'"),
        ("transpile_fx", {"options": {"freezing": True}}, "has no option `freezing`"),
    ],
)
def test_wrong_options_are_named(backend, arguments, message):
    with pytest.raises(BackendCompilerFailed, match=message):
        torch.compile(lambda x: x + 1, backend=backend, **arguments)(torch.ones(1))
