"""Where an Inductor kernel would be wrong and the break hid that, the graph keeps torch's own."""

import torch
from support.programs import assert_one_graph


def scattered_and_gathered(x: torch.Tensor, rows: torch.Tensor):
    for _ in range(1):
        if x.sum() > 0:
            x = x + 1
    out = torch.zeros(12, 4)
    out[rows] = x.view(3, 3, 4).transpose(0, 1).reshape(9, 4)[rows % 9]
    return out.view(4, 3, 4).transpose(0, 1).contiguous() @ torch.arange(8.0).view(4, 2)


def test_inductor_does_not_reuse_the_memory_of_such_a_write():
    calls = [(torch.rand(9, 4, requires_grad=True), torch.tensor([11, 3, 5, 0, 8, 1, 10, 6, 4]))]
    assert_one_graph(scattered_and_gathered, calls, backend="inductor")


def drops_attention(x):
    weights = x.softmax(-1)
    print("between")
    dropped = (1 - torch.empty_like(weights).bernoulli_(0.6)).bool()
    return weights.masked_fill(dropped, 0)


def test_a_bernoulli_draw_is_made_before_a_fused_softmax_reads_it():
    calls = [(torch.linspace(-1, 1, 20).view(4, 5).requires_grad_(),)] * 2
    assert_one_graph(drops_attention, calls, backend="inductor")
