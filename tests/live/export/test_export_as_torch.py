"""Models that torch exports as they are. What is done for deployment must not harm them."""

import io
import warnings

import pytest
import torch
import torch.nn.functional as F
from support.data_dependent import Calling
from support.exports import both_modes
from torch import nn

import transpile

X = torch.tensor([[1.0, -2.0, 3.0], [-4.0, 5.0, 6.0]])


@torch.no_grad()
def has_a_literal(x):
    return x - torch.tensor([1.0, 2.0, 3.0])


def gives_a_narrow_float(x):
    return x[x > 0].to(torch.float8_e4m3fn)


def gives_an_unsigned_int(x):
    return x[x > 0].to(torch.uint16)


def names_its_arguments(x):
    return F.one_hot(input=x.argmax(1), num_classes=3)


def selects_under_vmap(x):
    return torch.vmap(lambda row: torch.where(row > 0, row > 1, row < -1))(x)


def gives_a_root(x):
    return x * 2, torch.sym_sqrt(x.abs().sum().item())


@pytest.mark.parametrize(
    "program",
    [
        *(has_a_literal, gives_a_narrow_float, gives_an_unsigned_int, names_its_arguments),
        *(selects_under_vmap, gives_a_root),
    ],
)
def test_it_runs(program):
    module = transpile.export(Calling(program), (X,)).module()
    torch.testing.assert_close(module(-X), program(-X), rtol=0, atol=0)


def test_a_result_that_was_replaced_can_be_saved():
    torch.export.save(transpile.export(Calling(gives_a_root), (X,)), file := io.BytesIO())
    torch.testing.assert_close(torch.export.load(file).module()(-X), gives_a_root(-X))


def checks_a_complex_result(x):
    if x.isnan().any():
        raise ValueError("not a number")
    return torch.complex(x / 0, x).conj()


@both_modes
def test_a_check_leaves_a_complex_result_as_it_is(strict):
    module = transpile.export(Calling(checks_a_complex_result), (X,), strict=strict).module()
    torch.testing.assert_close(module(X), checks_a_complex_result(X))


def clears_columns(x):
    y = x * 2
    y[:, x[0] > 0] = 0
    return y


class Outer(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = Calling(clears_columns)

    def forward(self, x):
        return self.inner(x) + 1


@pytest.mark.filterwarnings("ignore")
def test_unflatten_keeps_a_masked_store():
    program = transpile.export(Outer(), (X,), preserve_module_call_signature=("inner",))
    torch.testing.assert_close(torch.export.unflatten(program)(-X), Outer()(-X))


@pytest.mark.filterwarnings("ignore")
def test_a_weight_that_a_hook_computes_is_no_specialisation():
    model = nn.Sequential(nn.utils.weight_norm(nn.Linear(3, 3)))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "transpile")
        torch.testing.assert_close(transpile.export(model, (X,)).module()(-X), model(-X))
