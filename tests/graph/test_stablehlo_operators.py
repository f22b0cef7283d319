"""Every rule of the emitter against eager mode."""

import math

import pytest
import stablehlo_cases as cases
import torch
from stablehlo_support import compile_quickly, differences, emitted, needs_jax

from transpile.graph.decompositions.names import expand
from transpile.graph.lowering.opset import identify
from transpile.graph.stablehlo import torch_releases
from transpile.graph.stablehlo.emitter import RULES

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

# The first dtype of a family must take every expression. The others take what eager mode does.
FAMILIES = {
    "EXACT": "float32 float64 float16 bfloat16 int64 uint8 bool",
    "BITS": "int64 int8 uint8",
    "FUNCTIONS": "float32 float64 bfloat16",
    "PROMOTIONS": "float32",
    "SHAPES": "float32 uint8",
    "INDEXING": "float32 int32 bool",
    "REDUCTIONS": "float32 float16 int16 bool",
    "LAYERS": "float32 bfloat16",
    "SPECTRA": "float32",
    "COMPOSITES": "float32",
}
RUNS = [(family, dtype) for family, dtypes in FAMILIES.items() for dtype in dtypes.split()]


@needs_jax
@pytest.mark.parametrize(("family", "dtype"), RUNS)
def test_same_as_eager(family, dtype, monkeypatch):
    is_first = dtype == FAMILIES[family].split()[0]
    if not is_first:
        compile_quickly(monkeypatch)
    pool, exact = cases.pool(getattr(torch, dtype)), family in ("EXACT", "SHAPES")
    wrong = differences(getattr(cases, family), pool, exact, needs_all=is_first)
    assert not wrong, "\n".join(wrong)


@needs_jax
@pytest.mark.parametrize(("skips", "wanted"), [(True, [0, 7]), (False, [255, 255])])
def test_a_bound_beyond_the_dtype_follows_the_release(skips, wanted, monkeypatch):
    def program(x, bound):
        return x.clamp(-1), x.clamp(bound.item())

    monkeypatch.setattr(torch_releases, "skips_bounds_beyond_dtype", lambda: skips)
    arguments = torch.tensor([0, 7], dtype=torch.uint8), torch.tensor(-1)
    assert [each.tolist() for each in emitted(program, *arguments)(*arguments)] == [wanted] * 2


@needs_jax
@pytest.mark.parametrize(("has_angle", "wanted"), [(True, math.pi), (False, 0.0)])
def test_the_angle_of_negative_zero_follows_the_release(has_angle, wanted, monkeypatch):
    monkeypatch.setattr(torch_releases, "gives_negative_zero_an_angle", lambda: has_angle)
    x = torch.tensor([-0.0, 0.0, -1.0], dtype=torch.float64)
    assert emitted(torch.angle, x)(x).tolist() == [wanted, 0.0, math.pi]


def test_each_rule_is_for_a_known_operator():
    for name in RULES:
        if not name.startswith("number."):
            (operator,) = expand(name)
            assert identify(operator, gives_number=False) == (name, True)
