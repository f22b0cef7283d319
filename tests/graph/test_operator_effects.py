"""Impure operators, replacement, and operators among rewritten code."""

import io
import itertools

import pytest
import torch
from operator_helpers import OPAQUE, Calling, fresh_module, same, whole
from support.living import imported, reasons, statuses
from torch._dynamo.utils import counters
from torch.testing import assert_close

import transpile
from transpile.graph import OperatorModule, TensorType
from transpile.graph.operators.extensions import extension_of

module = pytest.fixture(fresh_module, name="module")


@pytest.mark.parametrize("is_training", [False, True])
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_impure_calls_keep_their_order_and_count(module, backend, is_training):
    log = []

    def backward(gradient, x, *, label):
        log.append(f"back {label}")
        return gradient

    @module.operator(kernel=same, backward=backward, pure=False)
    def tick(x, *, label: str):
        log.append(label)
        return x + len(log)

    @module.operator(kernel=lambda x: None, pure=False, differentiable=False)
    def mark(x):
        log.append("mark")

    def model(x, large):
        # To save memory, Inductor would rather make each call just before its result is used.
        first, second = tick(large, label="first"), tick(x, label="twice")
        tick(x, label="unused")
        mark(torch.tensor(1.0))
        third, last = tick(x, label="twice"), tick(large, label="last")
        return (last @ last).sum() + (second @ third).sum(), first @ large

    def observe(function):
        log.clear()
        inputs = [torch.ones(n, n, requires_grad=is_training) for n in (2, 64)]
        results = function(*inputs)
        if is_training:
            sum(result.sum() for result in results).backward()
        return list(log), results, [one.grad for one in inputs]

    wanted, found = observe(model), observe(whole(model, backend))
    assert wanted[0][:6] == ["first", "twice", "unused", "mark", "twice", "last"]
    assert found[0] == wanted[0]
    assert_close(found[1:], wanted[1:])


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_keeps_impure_calls(module, strict):
    log = []

    @module.operator(kernel=lambda x: None, pure=False, differentiable=False)
    def mark(x, *, label: int):
        log.append(label)

    def model(x):
        mark(x, 1), mark(x, 2), mark(x, 1)
        return x + 1

    program = torch.export.export(Calling(model), (torch.ones(1),), strict=strict)
    assert [one.is_pure for n in program.graph.nodes if (one := extension_of(n.target))] == [0] * 3
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    for one in (torch.export.load(file), program.run_decompositions({})):
        log.clear()
        one.module()(torch.ones(1))
        assert log == [1, 2, 1]


def define(module, factor, dtype=torch.float32, **options):
    return module.operator(
        kernel=lambda x: TensorType(x.shape, dtype),
        backward=lambda gradient, x: (gradient * factor).float(),
        name="scale",
        **{"pure": True, **options},
    )(lambda x: (x * factor).to(dtype))


def value_and_gradient(function):
    x = torch.ones(2, requires_grad=True)
    y = function(x)
    y.sum().backward()
    return y.dtype, y[0].item(), x.grad[0].item()


def test_compiled_code_follows_a_replacement(module):
    scale = define(module, 2)
    compiled = whole(lambda x: scale(x) + 1)
    assert value_and_gradient(compiled) == (torch.float32, 3, 2)
    x = torch.ones(1, requires_grad=True)
    pending = scale(x) + whole(lambda x: scale(x))(x)
    define(module, 3, torch.float64, replace=True)
    assert value_and_gradient(compiled) == (torch.float64, 4, 3)
    define(module, 4, pure=False, replace=True)
    assert value_and_gradient(compiled) == (torch.float32, 5, 4)
    module.inline(lambda x: x * 5, name="scale", replace=True)
    assert value_and_gradient(compiled) == (torch.float32, 6, 5)
    pending.backward()
    assert x.grad.item() == 4


def test_an_exported_program_runs_a_replacement_only_if_it_fits(module):
    x = torch.ones(2)
    program = torch.export.export(Calling(define(module, 2)), (x,)).module()
    define(module, 3, replace=True)
    assert program(x).tolist() == [3, 3]
    define(module, 3, torch.float64, replace=True)
    with pytest.raises(RuntimeError, match="traced when it gave float32:1d, but .* float64:1d"):
        program(x)
    define(module, 3, pure=False, replace=True)
    with pytest.raises(RuntimeError, match="scale: it was replaced"):
        program(x)


def test_the_disk_cache_never_serves_an_edited_definition(module, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    generations = itertools.count()

    def as_in_a_new_process(factor, dtype):
        torch.compiler.reset()
        counters.clear()
        if next(generations):
            module["scale"]._entry.history.clear()
        scale = define(module, factor, dtype, replace=True)
        found = value_and_gradient(whole(lambda x: scale(x), "inductor"))
        return *found, counters["aot_autograd"]["autograd_cache_hit"]

    assert as_in_a_new_process(2, torch.float32) == (torch.float32, 2, 2, 0)
    assert as_in_a_new_process(3, torch.float32) == (torch.float32, 3, 3, 1)
    assert as_in_a_new_process(4, torch.float64) == (torch.float64, 4, 4, 0)


REWRITTEN = """
from transpile.graph import OperatorModule

module, log = OperatorModule("rewritten", replace=True), []

@module.operator(kernel=lambda x: x, pure={pure}, differentiable=False)
def root(x):
    log.append(x.min().item())
    assert x.min() >= 0
    return x.sqrt()

@module.inline
def folded(x):
    if x.sum() > 0:
        return x * 2
    return -x

def branch(x):
    if x.min() >= 0:
        x = root(x)
    return x + 1

def inlined(x):
    if x.max() < 2:
        x = folded(x)
    return x + 1

def guarded(x, large):
    early = root(large)
    if x.min() < 0:
        raise ValueError("negative")
    return root(large + 3), early @ large
"""


@pytest.mark.parametrize("pure", [True, False])
def test_an_arm_that_calls_an_operator_runs_only_when_it_is_taken(tmp_path, monkeypatch, pure):
    torch.compiler.reset()
    program = imported(tmp_path / "arms.py", REWRITTEN.format(pure=pure), monkeypatch)
    compiled = transpile.compile(program.branch, backend="aot_eager")
    assert [compiled(torch.tensor([v])).item() for v in (4.0, -4.0, 9.0)] == [3, -3, 4]
    assert (program.log, statuses(compiled)) == ([4, 9], ["repaired"])


@pytest.mark.usefixtures("without_prologue")
@pytest.mark.parametrize("pure", [True, False])
def test_an_arm_that_calls_an_operator_keeps_its_break(tmp_path, monkeypatch, pure):
    torch.compiler.reset()
    program = imported(tmp_path / "arms.py", REWRITTEN.format(pure=pure), monkeypatch)
    compiled = transpile.compile(program.branch, backend="aot_eager")
    assert [compiled(torch.tensor([v])).item() for v in (4.0, -4.0, 9.0)] == [3, -3, 4]
    assert program.log == [4, 9]
    assert statuses(compiled) == ["kept"]
    assert "an arm runs `root" in reasons(compiled) or "rewritten.root" in reasons(compiled)


def test_an_inline_operator_is_repaired_like_other_code(tmp_path, monkeypatch):
    torch.compiler.reset()
    program = imported(tmp_path / "inlined.py", REWRITTEN.format(pure=True), monkeypatch)
    compiled = transpile.compile(program.inlined, backend="aot_eager", fullgraph=True)
    assert [compiled(torch.tensor([v])).item() for v in (1.0, -4.0, 9.0)] == [3, 5, 10]
    assert statuses(compiled) == ["repaired"] * 2


def test_a_guard_stays_between_impure_calls(tmp_path, monkeypatch):
    torch.compiler.reset()
    program = imported(tmp_path / "guarded.py", REWRITTEN.format(pure=False), monkeypatch)
    compiled, large = transpile.compile(program.guarded, fullgraph=True), torch.ones(64, 64)
    compiled(torch.ones(1), large)
    with pytest.raises(ValueError, match="negative"):
        compiled(-torch.ones(1), large)
    assert program.log == [1, 4, 1]


def test_a_replaced_module_takes_over_its_operators(module):
    old = define(module, 2)
    new = OperatorModule(module.name, replace=True)
    assert (new.operators(), OperatorModule.named(module.name)) == ({}, new)
    define(new, 3)
    assert old(torch.ones(())).item() == 3
    with pytest.raises(ValueError, match="this module has been replaced"):
        module.operator(kernel=same, name="late", **OPAQUE)(same)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_its_parts_may_use_autograd(module, is_compiled):
    def backward(gradient, x):
        return torch.autograd.functional.vjp(torch.cos, x, gradient)[1]

    @module.operator(kernel=same, backward=backward, pure=True)
    def slope(x):
        with torch.enable_grad():
            x.requires_grad_().sin().sum().backward()
        return x.grad

    def model(x):
        return slope(x)

    call = whole(model) if is_compiled else model
    plain, x = torch.tensor([1.0, 2.0]), torch.tensor([1.0, 2.0], requires_grad=True)
    assert_close(call(plain), plain.cos())
    assert not plain.requires_grad and plain.grad is None
    assert_close(torch.autograd.grad(call(x).sum(), x)[0], -plain.sin())
