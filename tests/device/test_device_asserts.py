"""What runs while compiling launches no kernel that asserts, which would end all use of CUDA."""

import pytest
import torch
import torch.nn.functional as F
from asserting_device import DEVICE, asserting_device
from fake_device import simulate
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import transpile
from transpile.graph import Pipeline, check_decomposition

aten = torch.ops.aten
pytestmark = pytest.mark.skipif(torch.backends.mps.is_built(), reason="it replaces MPS's kernels")


@pytest.fixture
def device():
    with asserting_device() as kernels:
        yield kernels


def traced_on_device(program, *inputs):
    return simulate(program, inputs, transpile.compile, device="mps", backend="eager", calls=1)


def graph_on_device(function, *shapes):
    with FakeTensorMode():
        inputs = [torch.empty(shape, device=DEVICE) for shape in shapes]
        return make_fx(function, tracing_mode="fake")(*inputs)


def resizing(x):
    return F.interpolate(x, scale_factor=2) if x.sum() > 0 else x.repeat(1, 1, 2, 2)


def squaring(x):
    if x.sum() > 0:
        x = x @ x
    return x


def beyond_a_constant(x):
    if x.sum() > 0:
        table = torch.ones(2, device=x.device)
        x = x + table[torch.full((), 5, device=x.device)[None]].item()
    return x


def test_the_device_notices_a_bad_index(device):
    with pytest.raises(IndexError):
        torch.ones(2, device=DEVICE)[torch.full((1,), 5, device=DEVICE)]
    assert device.asserted == ["index"]


def test_interpolation_in_an_arm(device):
    run = traced_on_device(resizing, torch.ones(1, 1, 2, 2))
    assert device.asserted == [] and "interpolate" in str(run.graphs[0].graph)


@pytest.mark.parametrize(("dtype", "is_repaired"), [(torch.float16, True), (torch.int64, False)])
def test_the_device_still_says_which_dtypes_it_takes(device, dtype, is_repaired):
    run = traced_on_device(squaring, torch.ones(2, 2, dtype=dtype))
    assert "mm" in device.launched and ("matmul" in str(run.graphs[0].graph)) == is_repaired


def test_a_bad_index_among_constants_in_an_arm(device):
    run = traced_on_device(beyond_a_constant, torch.ones(2))
    assert device.asserted == [] and run.graphs


def test_folding_a_bad_index(device):
    def function(x):
        return x + torch.ones(2, device=DEVICE)[torch.full((1,), 5, device=DEVICE)]

    Pipeline().run(graph_on_device(function, [2]))
    assert device.asserted == [] and "fill_" in device.launched


def looked_up(x):
    return x[x.isnan() * 99]


def looked_up_under_cond(x):
    def arm(x):
        return (looked_up(x),)

    return torch.ops.higher_order.cond(x.sum() > 0, arm, arm, (x,))


def cross_entropy(x):
    return F.binary_cross_entropy(x.sigmoid() * 1, x.sigmoid())


@pytest.mark.parametrize(
    ("function", "operator"),
    [
        (looked_up, "index"),
        (looked_up_under_cond, "index"),
        (cross_entropy, "binary_cross_entropy"),
    ],
)
def test_verifying_on_values_that_the_graph_does_not_take(device, function, operator):
    Pipeline(verify=True).run(graph_on_device(function, [64]))
    assert device.asserted == [] and operator in device.launched


def test_checking_a_decomposition_on_extreme_values(device):
    def by_table(x):
        return torch.cat([x * 0, x])[(x > 0).long() + (x > 50).long() * 9]

    with pytest.raises(AssertionError, match="at 100: the rule raises IndexError"):
        check_decomposition(aten.relu, by_table, [torch.ones(1, device=DEVICE)])
    assert device.asserted == []
