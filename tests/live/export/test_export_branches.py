"""Both arms are in the program, and a branch that cannot be is an error at its line."""

import math

import pytest
import torch
from support.exports import assert_right, both_modes, built, exported, marked_line
from support.programs import NEGATIVE, POSITIVE
from torch import nn

import transpile


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 3)

    def forward(self, x, *, scale=1.0):
        if x.min() > 0 and x.max() < 20:
            return self.linear(x.log()) * scale
        return x * scale


class Averaging(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(3))

    def forward(self, x):
        if x.sum() > 0:
            self.mean += x
        else:
            self.mean.data.mul_(0.5)
        return x - self.mean


def unequal_sizes(x):
    if x.sum() > 0:
        y = x[:2] * torch.tensor([2.0, 3.0])
        y[0] = 1.0
        return y
    return x + 1


def doubles_until_large(x):
    while x.abs().sum() < 20:
        x = x * torch.tensor([2.0, 3.0, 2.0])
    return x


def reads_a_number(x):
    count = int(x.sum())
    return x * math.sqrt(x.abs().sum()) if count > 0 else x + count


def catches_everything(x):
    try:
        if x.sum() > 0:
            x = x * 2
    except Exception:
        pass
    return x


def formats_a_number(x):
    print(f"{x.sum().item():.2f}")
    return x * 2


def skips_nan(x):
    mean = x.log().mean().item()
    if mean != mean:
        return x
    return x * mean


@both_modes
@pytest.mark.parametrize("program", [skips_nan, Averaging, unequal_sizes, doubles_until_large])
def test_both_arms(program, strict):
    assert_right(program, strict)


@pytest.mark.parametrize("program", [reads_a_number, catches_everything, formats_a_number])
def test_what_plain_python_on_fake_tensors_gets_wrong(program):
    assert_right(program, strict=False)


@both_modes
def test_the_arm_not_taken_does_not_spoil_the_gradient(strict):
    model, example = built(Gated), POSITIVE.clone().requires_grad_()
    modules = model, transpile.export(model, (example,), strict=strict).module()
    for start in (POSITIVE, NEGATIVE):
        x = start.clone().requires_grad_()
        torch.testing.assert_close(*(torch.autograd.grad(m(x).sum(), x) for m in modules))


@both_modes
def test_dynamic_shapes_and_keywords(strict):
    model, shapes = built(Gated), {"x": {0: torch.export.Dim("batch")}, "scale": None}
    args, kwargs = (torch.ones(2, 3),), {"scale": 2.0}
    module = transpile.export(model, args, kwargs, dynamic_shapes=shapes, strict=strict).module()
    for x in (POSITIVE.repeat(5, 1), NEGATIVE.repeat(3, 1)):
        torch.testing.assert_close(module(x, **kwargs), model(x, **kwargs))


def test_a_literal_in_a_branch():
    program = exported(unequal_sizes)
    for module in (program.module(), program.run_decompositions().module()):
        assert module(POSITIVE.clone().requires_grad_()).tolist() == [1, 6]


def scales_without_gradients(x):
    scale = 1 / float(x.sum())
    with torch.no_grad():
        y = x * scale
    return y + x


def test_a_float_that_enters_a_block_is_saved(tmp_path):
    torch.export.save(exported(scales_without_gradients), tmp_path / "model.pt2")
    loaded = torch.export.load(tmp_path / "model.pt2").run_decompositions()
    torch.testing.assert_close(loaded.module()(NEGATIVE), scales_without_gradients(NEGATIVE))


def draws_in_an_arm(x):
    if x.sum() > 0:
        x = x + torch.rand(3)
    return x + torch.rand(3)


def test_only_the_arm_that_is_taken_draws():
    module = exported(draws_in_an_arm).module()
    for x in (POSITIVE, NEGATIVE):
        with torch.random.fork_rng():
            expected = draws_in_an_arm(x)
        assert torch.equal(module(x), expected)


def unequal_dtypes(x):
    return x.double() if x.sum() > 0 else x  # here


def writes_its_choice(x):
    y = x * 1
    z = y if x.sum() > 0 else y * 2  # here
    z.add_(1)
    return y + z


@both_modes
@pytest.mark.parametrize(
    ("program", "reason"), [(unequal_dtypes, "differ in the dtype"), (writes_its_choice, "a copy")]
)
def test_a_branch_that_cannot_be_exported(program, reason, strict):
    code = program.__code__
    with pytest.raises(RuntimeError, match=f"cannot be exported: .*{reason}") as raised:
        exported(program, strict)
    assert marked_line(program) in str(raised.value)
    assert program.__code__ is code


class Averaging(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 3)
        self.register_buffer("total", torch.zeros(3))

    def forward(self, x):
        if x.sum() > 0:
            y = self.linear(x)
            self.total += x
        else:
            y = x[:2] * 3  # another size, so this is a `cond`
        return y


@both_modes
def test_a_buffer_that_a_cond_writes_gets_no_history(strict):
    assert_right(Averaging, strict)
    program = exported(Averaging, strict)
    assert "cond" in str(program.graph)
    module = program.module()
    assert module(POSITIVE).requires_grad and not module.total.requires_grad


def looks_up_by_a_chosen_number(x):
    count = 4 if x.sum() > 0 else 1
    return x * {"n4": 2.0, "n1": 3.0}.get(f"n{count}", 9.0)


@both_modes
def test_a_chosen_number_that_becomes_a_key_is_an_error(strict):
    with pytest.raises(RuntimeError, match=r"test_export_branches.py:\d+: cannot be exported"):
        exported(looks_up_by_a_chosen_number, strict)
