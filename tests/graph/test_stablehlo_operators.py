"""Every rule of the emitter against eager mode."""

import pytest
import stablehlo_cases as cases
import torch
from stablehlo_support import compile_quickly, differences, needs_jax

from transpile.graph.decompositions.names import expand
from transpile.graph.lowering.vocabulary import identify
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


def test_each_rule_is_for_a_known_operator():
    for name in RULES:
        if not name.startswith("number."):
            (operator,) = expand(name)
            assert identify(operator, gives_number=False) == (name, True)
