"""`set_default_device`, which is common on a GPU, sends each call through a function mode."""

import pytest
import torch
from support.programs import BOTH_SIGNS, assert_one_graph


def gives_a_float(x: torch.Tensor):
    return x * 2, x.sum().item() / 3


def layerdrop(x):
    for _ in range(4):
        if torch.rand(()) < 0.5:
            continue
        x = x + 1
    return x


@pytest.mark.parametrize("program, backend", [(gives_a_float, "eager"), (layerdrop, "inductor")])
def test_under_a_default_device(program, backend):
    with torch.device("cpu"):
        assert_one_graph(program, BOTH_SIGNS, backend=backend)
