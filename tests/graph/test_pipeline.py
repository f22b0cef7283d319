import copy
import io
import logging
import pickle

import pytest
import torch
from branching import SharedProduct, arms, step
from passing import assert_identical, operators, trace
from torch import nn
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx

import transpile
from transpile.graph import DecompositionTable, Pass, PassError, Pipeline

aten = torch.ops.aten
X = torch.randn(3, 4)


def with_pass(run, **settings):
    pipeline = Pipeline(**settings)
    pipeline.add(Pass("mine", run))
    return pipeline


def retargeting(old, new):
    """A pass that edits nodes directly."""

    def run(editor):
        nodes = list(editor.calls(old))
        for node in nodes:
            node.target = new
        return len(nodes)

    return run


def test_passes_run_by_priority_then_in_order_and_only_if_they_apply():
    pipeline, ran = Pipeline(), []
    for name, priority in (("b", 100), ("a", 100), ("first", 999), ("never", 100)):
        note = lambda _, name=name: ran.append(name) or False  # noqa: E731
        pipeline.add(Pass(name, note, priority=priority, applies=lambda _, n=name: n != "never"))
    pipeline.run(trace(lambda x: x.sin(), X))
    assert ran == ["first", "b", "a"]
    assert [one.name for one in pipeline.passes][:2] == ["first", "fold-constants"]


def test_the_report_counts_runs_rewrites_and_nodes():
    pipeline, traced = Pipeline(), trace(lambda x: (x * 1).exp() + x.exp(), X)
    pipeline.run(traced)
    (report,) = pipeline.reports
    rows = {one.name: (one.runs, one.rewrites, one.nodes_removed) for one in report.passes}
    assert (rows["algebra"], rows["merge-duplicates"]) == ((2, 1, 1), (2, 1, 1))
    assert (rows["reduce-strength"], rows["sink-selects"]) == ((2, 1, 0), (0, 0, 0))
    assert str(report).endswith("4 nodes became 2 in 2 rounds.")
    assert operators(traced) == dict(mul=1, exp=2, add=1)


def test_the_limit_on_rounds_is_reported(caplog):
    pipeline = with_pass(lambda _: True)
    with caplog.at_level(logging.WARNING, "transpile.graph"):
        pipeline.run(trace(lambda x: x.sin(), X))
    assert (pipeline.reports[0].rounds, pipeline.reports[0].converged) == (10, False)
    assert "still changing" in caplog.text


def test_a_removed_pass_does_not_run_and_can_come_back():
    pipeline, traced = Pipeline(), trace(lambda x: x**2, X)
    removed = pipeline.remove("reduce-strength")
    assert operators(pipeline.run(traced)) == {"pow": 1}
    pipeline.add(removed)
    assert operators(pickle.loads(pickle.dumps(pipeline)).run(traced)) == {"mul": 1}


def test_protected_nodes_survive():
    traced = trace(lambda x: [x.cos(), (x * 1).exp() - x.exp()][1], X)
    pipeline = Pipeline(protect=lambda node: node.name in ("cos", "mul"))
    assert operators(pipeline.run(traced)) == dict(cos=1, mul=1, exp=2, sub=1)


def test_a_direct_edit_gets_its_metadata_and_later_passes_see_it():
    pipeline = with_pass(retargeting(aten.isnan.default, aten.sign.default))
    module = pipeline.run(trace(lambda x: (x.isnan() * 1).float().sum(), X))
    assert operators(module) == dict(sign=1, sum=1)


def erase_cosine(editor):
    return sum(editor.graph.erase_node(node) is None for node in editor.calls(aten.cos.default))


def swap_draws(editor):
    first, second = editor.calls(aten.rand.default)
    first.prepend(second)
    return True


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (lambda _: None, "returned None"),
        (lambda _: 1 / 0, "failed: ZeroDivisionError"),
        (erase_cosine, "removed the protected node `cos`"),
        (retargeting(aten.sin.default, aten.isnan.default), "changed the dtype.* of result 0"),
        (swap_draws, "changed the order of effects"),
    ],
)
def test_a_pass_that_breaks_an_invariant_is_named(run, message):
    traced = trace(lambda x: [x.cos(), (x + torch.rand(4) - torch.rand(4)).sin()][1], X)
    with pytest.raises(PassError, match=f"pass 'mine' {message}"):
        with_pass(run, protect=lambda node: node.name == "cos").run(traced)


def bypassing(target):
    def run(editor):
        nodes = list(editor.calls(target))
        for node in nodes:
            node.replace_all_uses_with(node.args[0])
            editor.graph.erase_node(node)
        return len(nodes)

    return run


def checked(x):
    aten._assert_async.msg(x.sum() > 0, "negative")
    return x.sin()


@pytest.mark.parametrize(
    ("function", "run", "message"),
    [
        (lambda x: x.sin(), retargeting(aten.sin.default, aten.cos.default), "result 0 differs"),
        (lambda x: (x + 0).sin(), bypassing(aten.add.Tensor), "on NaN, infinities and zeros"),
        (lambda x: x.clone(), bypassing(aten.clone.default), "memory shared by input `x_1` and"),
        (lambda x: [x.add_(1), X * 3][1], bypassing(aten.add_.Tensor), "input `x_1`"),
        (checked, bypassing(aten._assert_async.msg), "the first assertion to fail"),
    ],
)
def test_verification_names_the_first_pass_that_changes_a_result(function, run, message):
    traced = trace(function, torch.randn(8, 8))
    Pipeline(verify=True).run(traced)
    pipeline = with_pass(run, verify=True)
    pipeline.add(Pass("later", retargeting(aten.sin.default, aten.tan.default), priority=1))
    state = torch.get_rng_state()
    with pytest.raises(PassError, match=message) as raised:
        pipeline.run(traced)
    assert raised.value.name == "mine" and torch.equal(state, torch.get_rng_state())


def test_verification_allows_fast_math_its_rounding_and_no_more():
    traced = trace(lambda x: (x.log().exp() / 3 + torch.rand(4)).sin(), X)
    assert "log" not in operators(Pipeline(fast_math=True, verify=True).run(traced))
    with pytest.raises(PassError, match="mine"):
        with_pass(bypassing(aten.sin.default), fast_math=True, verify=True).run(traced)


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda: Pipeline(fast_math="no"), TypeError, "`fast_math` must be True or False"),
        (lambda: Pipeline(protect=["x"]), TypeError, "`protect` must be a function"),
        (lambda: Pipeline(decompositions="core"), TypeError, "DecompositionTable"),
        (lambda: Pipeline().add(print), TypeError, "a Pass is needed"),
        (lambda: Pipeline().add(Pass("algebra", print)), ValueError, "'algebra' already"),
        (lambda: Pipeline().remove("algebr"), ValueError, "there are fold-constants"),
        (lambda: Pass("mine", print, priority="high"), TypeError, "'mine': `priority` must be"),
        (lambda: Pipeline().run(nn.ReLU()), TypeError, "transpile.export"),
        (lambda: Pipeline().run(torch.fx.symbolic_trace(nn.ReLU())), ValueError, "make_fx"),
        (lambda: transpile.export(nn.ReLU(), (X,), pipeline=True), TypeError, "`pipeline` must"),
    ],
)
def test_bad_input_is_named(action, error, message):
    with pytest.raises(error, match=message):
        action()


@pytest.mark.parametrize("tracing_mode", ["real", "fake", "symbolic"])
@pytest.mark.parametrize("preset", ["none", "core"])
def test_a_traced_module_keeps_its_calling_convention(tracing_mode, preset):
    def function(pair):
        return {"y": torch.nn.functional.silu(pair[0] ** 2) / 4, "z": [pair[1][1:] * 1 + 2, None]}

    traced = make_fx(function, tracing_mode=tracing_mode)([X, X + 1])
    module = Pipeline(decompositions=DecompositionTable(preset), verify=True).run(traced)
    torch.testing.assert_close(module([-X, X]), function([-X, X]))
    assert "pow" not in operators(module) and ("silu" in operators(module)) == (preset == "none")


def reloaded(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    return torch.export.load(file)


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("preset", ["none", "core"])
def test_an_exported_branch_has_one_product_and_keeps_its_check_and_its_state(preset, freeze):
    model = SharedProduct()
    pipeline = Pipeline(verify=True, freeze=freeze, decompositions=DecompositionTable(preset))
    x, rows = arms()[0].requires_grad_(), ({0: Dim("rows", min=8)},)
    program = reloaded(transpile.export(model, (x,), dynamic_shapes=rows, pipeline=pipeline))
    assert operators(program)["linear"] + operators(program)["addmm"] == 1
    module = program.module()
    for x in (arms()[0], arms()[1][:9]):
        assert torch.equal(module(x), model(x))
        if not freeze:
            torch.testing.assert_close(step(module, module, x), step(model, model, x))
    assert module.calls == model.calls
    with pytest.raises(RuntimeError, match="too large"):
        module(x + 1000)


class Weighted(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.randn(4, 4)), nn.Parameter(torch.randn(4))
        self.inner = nn.Tanh()

    def forward(self, x):
        with torch.no_grad():
            scale = self.weight.norm()
        return self.inner(x @ (self.weight / scale) * 1) + self.bias + torch.tensor([1.0, 2]).sum()


def test_freezing_drops_the_weights_that_it_has_folded_and_leaves_the_original_whole():
    model = Weighted()
    program = torch.export.export(model, (X,))
    code = program.graph_module.code
    frozen = reloaded(Pipeline(freeze=True).run(program))
    assert list(frozen.state_dict) == ["bias"] and "div" not in operators(frozen)
    assert_identical(model, frozen.module(), [X])
    assert program.graph_module.code == code and len(program.state_dict) == 2
    assert_identical(model, Pipeline(freeze=True).run(frozen).module(), [X])


def test_no_gradient_passes_a_block_without_gradients():
    model = Weighted()
    module = Pipeline().run(torch.export.export(copy.deepcopy(model), (X,))).module()
    torch.testing.assert_close(step(module, module, X), step(model, model, X))


@pytest.mark.parametrize("freeze", [False, True])
def test_an_argument_may_have_the_name_of_a_builtin(freeze):
    model = nn.Sequential(nn.Linear(4, 4))
    result = transpile.export(model, (X,), pipeline=Pipeline(freeze=freeze)).module()(X)
    assert torch.equal(result, model(X)) and result.requires_grad != freeze


def test_a_dynamic_size_that_turns_out_to_be_1_is_still_squeezed():
    class Squeezing(nn.Module):
        def forward(self, x):
            return x.sum(1).squeeze().sin()

    program = torch.export.export(Squeezing(), (X,), dynamic_shapes=({0: Dim("rows", min=1)},))
    assert Pipeline().run(program).module()(X[:1]).shape == ()


def test_a_program_still_unflattens():
    model = Weighted()
    program = torch.export.export(model, (X,), preserve_module_call_signature=("inner",))
    module = torch.export.unflatten(Pipeline().run(program))
    assert torch.equal(module(X), model(X)) and torch.equal(module.inner(X), X.tanh())


def test_a_program_rejects_a_dtype_for_which_its_laws_may_not_hold():
    class Zeroed(nn.Module):
        def forward(self, x):
            return x - x + 1

    module = Pipeline().run(torch.export.export(Zeroed(), (torch.arange(3),))).module()
    with pytest.raises(RuntimeError, match="dtype"):
        module(torch.full((3,), torch.nan))
