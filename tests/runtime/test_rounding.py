"""Under Inductor, a graph with a repair rounds 16-bit values as eager mode does."""

import torch
from support.programs import assert_one_graph
from support.torch_releases import misses_float16_overflow
from torch._inductor import config

from transpile import runtime as rt
from transpile.runtime._private import releases


def overflows(x, scale):
    square, fine = x * x, x.bfloat16() + 0.01
    print("step")
    tests = [square.isinf().any(), square.float(), fine.float() - x.bfloat16().float()]
    for _ in range(2):
        print("turn")
        tests.append(x * x / 1000)
    small = x / 1000
    small *= scale
    large = scale.item()
    return (
        tests,
        small,
        x / scale,
        x / large,
        (x / 1000).mul_(large),
        x * 0 - large / 2,
        x / 20 - large / 6667,
    )


@misses_float16_overflow
def test_what_a_break_rounded_stays_rounded():
    calls = [(torch.tensor([300.0, 2.0]).half(), torch.tensor(1e5))]
    assert_one_graph(overflows, calls, backend="inductor")


def rejects_overflow(x):
    rt.guard((x * 1000).isinf().any(), OverflowError)
    return x


def test_an_older_inductor_keeps_the_break_for_float16(monkeypatch, caplog):
    monkeypatch.setattr(releases, "ROUNDS_ON_THE_CPU", False)
    torch._dynamo.reset()
    with caplog.at_level("INFO", "transpile.runtime"):
        torch.compile(rejects_overflow)(torch.ones(2).half())
    assert "would miss an overflow" in caplog.text


def squares(x):
    rt.defer(print)("step")
    return x * x


def test_only_graphs_with_16_bits_pay():
    seen = []

    def backend(graph, _):
        seen.append(config.emulate_precision_casts)
        return graph

    torch._dynamo.reset()
    for dtype in (torch.float16, torch.float32):
        torch.compile(squares, backend=backend)(torch.ones(2, dtype=dtype))
    assert seen == [True, False]
