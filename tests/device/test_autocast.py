"""Under CUDA's float16 autocast, a branch rounds as eager mode does, and copies nothing."""

import pytest
import torch
from fake_device import simulate

import transpile


def branches(x, w):
    with torch.autocast("cuda", torch.float16):
        h = (x @ w) * 3
        h = h.clamp(-1e4, 1e4) if h.isinf().any() else h + 1
        return h @ w


@pytest.mark.parametrize("has_gradients", [False, True])
def test_a_branch_adds_no_copy_and_no_wait(has_gradients):
    inputs = torch.ones(8, 8), torch.ones(8, 8, requires_grad=has_gradients)
    run = simulate(branches, inputs, transpile.compile, calls=1)
    assert len(run.graphs) == 1 and run.waits == []
    assert "torch.ops." not in run.host_code and "copy_(" not in run.host_code
    [testing] = [kernel for kernel in run.kernels if "isinf(" in kernel]
    assert ".to(tl.float16)" in testing.partition("isinf(")[0]  # or the overflow would not show
