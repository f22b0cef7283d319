"""The arm that is not taken leaves no trace in any gradient."""

import pytest
import torch
import torch.nn.functional as F
from support.programs import (
    BOTH_SIGNS,
    BOTH_SIGNS_TRACKED,
    as_if_from_layers,
    assert_kept,
    assert_one_graph,
    compare,
    tracked,
)
from support.programs import rewritten as new
from torch import nn
from torch.utils.checkpoint import checkpoint

AT_ZERO = [(tracked(3.0, 4.0, 1.0),), (tracked(0.0, 0.0, 0.0),)]


def keyword_operand(x):
    return torch.log(input=x) if x.min() > 0 else x * 2


def in_list(x):
    return torch.cat([x[:1], x[1:]]).sqrt() if x.min() > 0 else x * 2


class Power(nn.Module):
    def __init__(self):
        super().__init__()
        self.exponent = nn.Parameter(torch.tensor(0.5))

    def forward(self, x):
        return (x - 0.5) ** self.exponent if x.min() > 0 else x * 2


def inside_vmap(x):
    def scaled(item, size: torch.Tensor):
        return (item - 9).sqrt() if size > 99 else item * 2

    return torch.vmap(scaled, (0, None))(x, x.sum().detach())


def producer(x):
    length = x.square().sum().sqrt()
    return x / length if length > 0 else x * 1


def producer_as_result(x):
    root = x.sqrt()
    return root if x.min() > 0 else x * 2


def producer_used_later(x):
    root = (x + 1).sqrt()
    y = root * x.log() if x.min() > 0 else x * 2
    return y + root


def producer_gives_tuple(x):
    peak, _ = x.sqrt().max(0)
    return x * peak if x.min() > 0 else x * 2


def producer_of_inner_arm(x):
    root = x.sqrt()
    if x.sum() > -1:
        y = root * 2 if x.min() > 0 else x * 3
    else:
        y = x * 4
    return y


def producer_of_another_result(x):
    root = x.sqrt()
    if x.min() > 0:
        used, unused = root * 2, x * 2
    else:
        used, unused = x * 3, root * 3
    return used + unused.detach()


def producer_lends_only_its_dtype(x):
    root = x.sqrt()
    return root * 2 if x.min() > 0 else x.type_as(root) * 3


def producer_written_into_result(x):
    root = x.sqrt()
    if x.min() > 0:
        y = x * 2
        y.add_(root)
    else:
        y = x * 3
    return y


def producer_lends_only_its_shape(x):
    root = x.sqrt()
    return root * 2 if x.min() > 0 else torch.broadcast_tensors(x * 3, root)[0]


def producer_shared_by_one_result(x):
    root = x.sqrt()
    return (root * 2, x * 2) if x.min() > 0 else (root * 3, root * 4)


def test_an_infinite_gradient_stays_infinite():
    compiled = assert_one_graph(producer_shared_by_one_result, AT_ZERO)
    assert compiled.calls[1]["gradients"][0].isinf().all()


def skips_bad_loss(x):
    loss = (x / x.sum()).square().sum()
    return torch.zeros(()) if loss.isnan() else loss


def inside_checkpoint(x):
    return checkpoint(producer, x, use_reentrant=False)


@pytest.mark.parametrize(
    "program",
    [
        *(keyword_operand, in_list, Power, producer, producer_as_result, producer_used_later),
        *(producer_gives_tuple, producer_of_inner_arm, producer_of_another_result),
        *(producer_lends_only_its_dtype, producer_written_into_result, skips_bad_loss),
        *(inside_checkpoint, inside_vmap, producer_lends_only_its_shape),
    ],
)
def test_no_nan(program):
    compiled = assert_one_graph(program, AT_ZERO)
    found = [grad for call in compiled.calls for grad in call["gradients"] if grad is not None]
    assert found and all(grad.isfinite().all() for grad in found)


@pytest.mark.parametrize("program", [Power, producer, skips_bad_loss])
def test_no_nan_under_inductor(program):
    assert_one_graph(program, AT_ZERO, backend="inductor")


def test_a_shared_producer_is_not_computed_again():
    (graph,) = assert_one_graph(shares_producer, BOTH_SIGNS_TRACKED).graphs
    assert len(graph.graph.find_nodes(op="call_method", target="exp")) == 1


def shares_producer(x):
    h = x.exp()
    return h.log() if x.sum() > 0 else h * 2


def random_producer(x):
    h = F.dropout(x, 0.5).sqrt()
    return h * 2 if x.min() > 0 else x * 1


def overwritten_producer(x):
    h = x.abs() + 1
    h.mul_(3)
    return h.sqrt() if x.min() > 0 else x * 1


class ProducerReadsStatistics(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(1)

    def forward(self, x):
        centred = x - self.norm.running_mean
        normalised = self.norm(x[:, None])[:, 0]
        return centred * 2 if x.min() > 0 else normalised.detach() + x


def long_producer(x):
    h = x
    for _ in range(40):
        h = h.sin()
    return h if x.min() > 0 else x * 1


def producer_under_autocast(x):
    with torch.autocast("cpu"):
        h = (x[None] @ torch.eye(3) / 3).float()[0]
    return h * 2 if x.min() > 0 else x * 1


def producer_with_hook(x):
    h = x.exp()
    h.register_hook(lambda gradient: gradient * 2)
    return h * 2 if x.min() > 0 else x * 1


@pytest.mark.parametrize(
    "program",
    [
        random_producer,
        overwritten_producer,
        ProducerReadsStatistics,
        long_producer,
        producer_under_autocast,
    ],
)
def test_producer_that_cannot_be_repeated(program):
    with as_if_from_layers():
        compiled = compare(program, new(program), AT_ZERO)
    assert (compiled.refusals, compiled.most_graphs_in_a_call) == ([], 1)


def test_producer_with_a_hook():
    assert_kept(producer_with_hook, AT_ZERO, "cannot be computed again")


def takes_root(x, root):
    return root * 2 if x.min() > 0 else x * 1


def test_producer_outside_the_graph():
    x = tracked(0.0, 1.0)
    torch._dynamo.reset()
    torch.compile(new(takes_root), backend="aot_eager")(x, x.sqrt()).sum().backward()
    assert x.grad.tolist() == [1.0, 1.0]


class Choices(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Parameter(torch.ones(3)), nn.Parameter(torch.zeros(3))


class ChoosesWithoutGradients(Choices):
    def forward(self, x):
        with torch.no_grad():
            weight = self.first if x.sum() > 0 else self.second
        return weight * x


class StoresParameter(Choices):
    def forward(self, x):
        self.current = self.first if x.sum() > 0 else self.second
        return self.current * x


def test_choosing_a_parameter_does_not_detach_it():
    assert_one_graph(ChoosesWithoutGradients, BOTH_SIGNS)


def test_a_stored_parameter_stays_a_parameter():
    assert_kept(StoresParameter, BOTH_SIGNS, "a parameter is stored")


def normalises_between_breaks(x: torch.Tensor):
    y = x * 2
    length = x.square().sum().sqrt()

    def doubled():
        return y * 2

    z = y / length if length > 0 else y * 1
    torch._dynamo.graph_break()
    spread = (z - z.mean()).square().sum().sqrt()
    return z / spread if spread > 0 else z + doubled()


def test_a_variable_that_only_arms_captured_does_not_outlive_its_graph():
    program, calls = normalises_between_breaks, [(tracked(0.0, 0.0),), (tracked(1.0, 3.0),)]
    assert compare(program, new(program), calls).most_graphs_in_a_call <= 3
