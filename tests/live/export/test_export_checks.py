"""Guards become assertions of the program, which needs nothing but torch.

PYTEST_DONT_REWRITE: the programs must keep their own `assert` statements.
"""

import subprocess
import sys

import pytest
import torch
from support.exports import both_modes, built, exported, marked_line
from support.programs import NEGATIVE, POSITIVE, rewritten
from support.torch_releases import fails_before

import transpile


def checked(x):
    if x.isnan().any():
        raise ValueError(f"NaN at {x.isnan().nonzero()}")
    assert x.max().item() < 100, "too large"
    if x.sum() > 0:
        assert x.min() > 0, "mixed signs"
        return x.log()
    return x * 2


FAILING = {"NaN at <value>": [1, float("nan"), 1], "too large": [1, 1, 200], "mixed": [9, -1, 1]}

WITHOUT_TRANSPILE = f"""
import sys
from math import nan
sys.modules["transpile"] = None
import torch

for path in sys.argv[1:]:
    loaded = torch.export.load(path)
    for module in (loaded.module(), loaded.run_decompositions().module()):
        assert module(torch.ones(3)).tolist() == [0, 0, 0]
        assert module(-torch.ones(3)).tolist() == [-2, -2, -2]
        for message, values in {FAILING}.items():
            try:
                module(torch.tensor(values, dtype=torch.float32))
            except RuntimeError as error:
                assert message in str(error), error
                print("raised")
"""


def test_a_saved_program_runs_and_checks_without_transpile(tmp_path):
    paths = [tmp_path / "non_strict.pt2", tmp_path / "strict.pt2"]
    for strict, path in zip((False, True), paths, strict=True):
        torch.export.save(exported(checked, strict), path)
    command = [sys.executable, "-c", WITHOUT_TRANSPILE, *map(str, paths)]
    done = subprocess.run(command, capture_output=True, text=True, check=False, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert done.stdout.split() == ["raised"] * 4 * len(FAILING)


@both_modes
@pytest.mark.parametrize("by_torch", [False, True])
def test_source_that_is_already_rewritten(by_torch, strict, monkeypatch):
    if by_torch:
        monkeypatch.setattr("transpile.export", torch.export.export)
    module = exported(rewritten(checked), strict).module()
    for x in (POSITIVE, NEGATIVE):
        assert torch.equal(module(x), checked(x))
    with pytest.raises(RuntimeError, match="mixed signs"):
        module(torch.tensor([9.0, -1.0, 1.0]))


def checked_in_blocks(x):
    with torch.autocast("cpu", enabled=False):
        assert x.max() < 100, "too large"
    with torch.no_grad():
        scale = x.sum()
        with torch.autocast("cpu", enabled=False):
            assert scale > 0, "not positive"
        scale = scale * 2
    return x * scale, scale


@both_modes
def test_a_check_inside_no_grad_or_autocast(strict, tmp_path):
    torch.export.save(exported(checked_in_blocks, strict), tmp_path / "model.pt2")
    loaded = torch.export.load(tmp_path / "model.pt2")
    x = POSITIVE.clone().requires_grad_()
    assert torch.autograd.grad(loaded.module()(x)[0].sum(), x)[0].tolist() == [12, 12, 12]
    for module in (loaded.module(), loaded.run_decompositions().module()):
        for x, message in ((NEGATIVE, "not positive"), (POSITIVE * 50, "too large")):
            with torch.enable_grad():
                with pytest.raises(RuntimeError, match=message):
                    module(x)
                assert torch.is_grad_enabled()


def sized_in_a_block(x):
    with torch.no_grad():
        rows = x[x > 0]
        torch._check(rows.shape[0] > 1)
        count, peak = (x > 1).sum().item(), x.max().item()
        scaled = rows * peak
    return x * scaled.sum(), scaled, count


@both_modes
def test_a_check_of_a_size_inside_no_grad(strict, tmp_path):
    torch.export.save(exported(sized_in_a_block, strict), tmp_path / "model.pt2")
    loaded = torch.export.load(tmp_path / "model.pt2")
    for module in (loaded.module(), loaded.run_decompositions().module()):
        torch.testing.assert_close(module(POSITIVE * 2), sized_in_a_block(POSITIVE * 2))
        with torch.enable_grad():
            with pytest.raises(RuntimeError, match="Runtime assertion failed"):
                module(NEGATIVE)
            assert torch.is_grad_enabled()


def opens_two_blocks(x):
    with torch.autocast("cpu", enabled=False):
        with torch.no_grad():
            scale = x.sum()
        return x * scale


def test_a_program_with_an_empty_block_loads(tmp_path):
    torch.export.save(exported(opens_two_blocks), tmp_path / "model.pt2")
    module = torch.export.load(tmp_path / "model.pt2").module()
    torch.testing.assert_close(module(NEGATIVE), opens_two_blocks(NEGATIVE))


def selects_twice(x):
    rows = x[x[:, 0] > 0]
    return rows[rows > 0]


def test_a_bound_beyond_64_bits():
    x, shapes = torch.linspace(-2, 3, 12).view(4, 3), ({0: torch.export.Dim.AUTO},)
    module = transpile.export(built(selects_twice), (x,), dynamic_shapes=shapes).module()
    torch.testing.assert_close(module(x[1:]), selects_twice(x[1:]))


def checked_by_torch(x):
    torch._check_tensor_all(x > 0)
    return x * 2


@pytest.mark.parametrize(
    "strict", [False, pytest.param(True, marks=fails_before((2, 13), "export loses the symbol"))]
)
def test_a_check_of_torch_whose_value_nothing_uses(strict):
    module = exported(checked_by_torch, strict).module()
    assert torch.equal(module(POSITIVE), POSITIVE * 2)
    with pytest.raises(RuntimeError, match="assertion failed"):
        module(NEGATIVE)
    assert not torch._dynamo.config.do_not_emit_runtime_asserts


def recovers(x):
    try:
        assert x.min() > 0  # here
    except AssertionError:
        return x * 0
    return x


@both_modes
def test_a_check_that_the_model_catches_is_an_error(strict):
    with pytest.raises(RuntimeError, match="`try`") as raised:
        exported(recovers, strict)
    assert marked_line(recovers) in str(raised.value)


def talks(x):
    print("sum", x.sum())
    if x.sum() > 0:
        print("positive")
        x = x * 2
    return x + 1


@both_modes
def test_the_program_prints_nothing(strict, capsys):
    module = exported(talks, strict).module()
    assert "positive" not in capsys.readouterr().out
    assert torch.equal(module(POSITIVE), POSITIVE * 2 + 1)
    assert capsys.readouterr().out == ""


def guarded(x):
    if (x <= 0).any():
        raise ValueError("not positive")
    return x.log()


def test_a_check_still_fails_once_its_assertion_is_dropped_as_in_onnx():
    program = exported(guarded).run_decompositions()
    for node in program.graph.find_nodes(
        op="call_function", target=torch.ops.aten._assert_async.msg
    ):
        program.graph.erase_node(node)
    program.graph.eliminate_dead_code()
    assert torch.equal(program.module()(POSITIVE), POSITIVE.log())
    with pytest.raises(IndexError):
        program.module()(NEGATIVE)


def stops_early(x):
    for _ in range(3):
        if x.sum() > 8:
            break
        x = x.abs() * 2
    return x


def test_no_select_is_between_booleans():
    program = exported(stops_early)
    selects = program.graph.find_nodes(op="call_function", target=torch.ops.aten.where.self)
    assert {node.meta["val"].dtype for node in selects} == {torch.float32}
    for x in (POSITIVE, POSITIVE * 2, NEGATIVE / 9):
        assert torch.equal(program.module()(x), stops_early(x))
