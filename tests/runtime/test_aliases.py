"""What leaves a graph is the object that the program passed on. An untaken arm leaves no trace."""

import mmap

import pytest
import torch
from support.programs import (
    BOTH_SIGNS,
    BOTH_SIGNS_TRACKED,
    NEGATIVE,
    POSITIVE,
    assert_kept,
    assert_one_graph,
    rewritten,
    run,
    tracked,
)
from torch import nn


def compiled(program, backend="aot_eager", **options):
    torch._dynamo.reset()
    subject = rewritten(program)
    subject = subject() if isinstance(subject, type) else subject
    return subject, torch.compile(subject, backend=backend, fullgraph=True, **options)


def passes_on(x):
    if x.sum() > 0:
        x = x / 2
    return x


def passes_on_twice(x):
    if x.sum() > 0:
        x = x / 2
    if x.max() > 1:
        x = x - 1
    return x


def views_the_result(x):
    if x.sum() > 0:
        x = x / 2
    return x[1:].unsqueeze(0), *x.split(x.shape[0] - 1)


def views_in_an_arm(x):
    return x[:2] if x.sum() > 0 else x[1:]


def gives_both(x):
    h = x.exp()
    y = h * 2 if x.sum() > 0 else h
    return h[1:], y


def picks_a_row(x):
    return x[x.argmax().item()]


def makes_no_turn(x):
    while x.sum() > 1:
        x = x / 2
    return x


PASSING_ON = [passes_on, passes_on_twice, views_the_result, views_in_an_arm, gives_both]


@pytest.mark.parametrize("program", [*PASSING_ON, picks_a_row, makes_no_turn])
def test_results_share_memory_as_in_eager_mode(program):
    assert_one_graph(program, BOTH_SIGNS)


@pytest.mark.parametrize("program", [views_the_result, gives_both])
def test_so_they_do_with_gradients_and_changing_sizes(program):
    calls = [(tracked(1.0, 2.0, 3.0),), (tracked(-1.0, 0.0, -3.0, 1.0),)]
    assert_one_graph(program, calls, dynamic=True)


def test_an_input_is_given_back_itself():
    _, call = compiled(passes_on_twice)
    x = NEGATIVE.clone()
    assert call(x) is x and call(POSITIVE) is not POSITIVE


def test_a_write_to_a_result_is_seen_by_autograd():
    _, call = compiled(gives_both)
    x = tracked(-1.0, 0.0, -3.0)
    part, whole = call(x)
    part.mul_(0)
    assert whole[1:].eq(0).all() and whole._version


def asks_for_identity(x):
    return x + (passes_on(x) is x)


def zero_if_negative(x):
    return x.sum() if x.sum() > 0 else torch.zeros(())


def asks_for_gradients(x):
    return x + (zero_if_negative(x) * 2).requires_grad


@pytest.mark.parametrize(
    "program, reason", [(asks_for_identity, "with `is`"), (asks_for_gradients, "has gradients")]
)
def test_a_caller_in_the_graph_gets_the_answer_of_the_taken_arm(program, reason):
    assert_kept(program, BOTH_SIGNS_TRACKED, reason)


class Resets(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("state", torch.ones(3))

    def forward(self, x):
        if x.sum() > 0:
            self.state = torch.zeros(3)
        return x + self.state


def test_a_buffer_is_not_replaced_by_an_arm_that_is_not_taken():
    model, call = compiled(Resets)
    before = model.state
    with torch.inference_mode():
        call(NEGATIVE)
    assert model.state is before


class Caches(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("frequency", torch.ones(3))

    def forward(self, x):
        if x.sum() > 0:
            if not hasattr(self, "table"):
                self.table = self.frequency * 2
            x = x + self.table
        return x * 2


def test_a_cache_is_filled_when_its_arm_is_first_taken():
    model, call = compiled(Caches)
    call(NEGATIVE)
    assert not hasattr(model, "table")
    model.frequency.fill_(7)
    assert call(POSITIVE).tolist() == [30, 32, 34]


class Lazy(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Sequential(nn.LazyLinear(2)), nn.LazyLinear(2)

    def forward(self, x):
        return self.a(x) if x.sum() > 0 else self.b(input=x)


@pytest.mark.parametrize("x, expected", [(POSITIVE, [False, True]), (NEGATIVE, [True, False])])
def test_a_lazy_module_waits_for_its_arm(x, expected):
    torch._dynamo.reset()
    model = rewritten(Lazy)()
    torch.compile(model, backend="eager")(x)
    assert [nn.parameter.is_lazy(layer.weight) for layer in (model.a[0], model.b)] == expected


class DrawsFirst(Lazy):
    def forward(self, x):
        x = x + torch.rand(3)
        if x.isnan().any():
            raise ValueError("not a number")
        return self.b(x)


def test_a_lazy_module_draws_its_weights_in_turn():
    eager, ours = run(DrawsFirst, BOTH_SIGNS[:1]), run(
        rewritten(DrawsFirst), BOTH_SIGNS[:1], "eager"
    )
    torch.testing.assert_close(ours.calls[0]["result"], eager.calls[0]["result"])


def clamps(x):
    if x.sum() > 0:
        x.clamp_(max=2)
    return x * 2, x


def clamps_then_checks(x):
    if x.sum() > 0:
        x.clamp_(max=2)
    if x.max() < 3:
        raise ValueError("small")
    return x * 2


@pytest.mark.parametrize("program", [clamps, clamps_then_checks])
def test_an_input_is_written_only_by_the_arm_that_is_taken(program):
    assert_one_graph(program, BOTH_SIGNS)


def clamps_if_both(x):
    if x.min() > -5:
        if x.sum() > 0:
            x.clamp_(max=2)
    return x * 2


def test_a_nested_write_needs_both_conditions():
    assert_one_graph(clamps_if_both, [*BOTH_SIGNS, (NEGATIVE * 9,)])


@pytest.mark.filterwarnings("ignore:The given buffer is not writable")
def test_read_only_memory_is_left_alone_under_inductor():
    x = torch.frombuffer(mmap.mmap(-1, 12, access=mmap.ACCESS_READ), dtype=torch.float32)
    assert compiled(clamps, "inductor")[1](x)[1] is x
    assert x._version == 0


class Scales(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(3))
        self.register_buffer("scale", torch.ones(3))

    def forward(self, x):
        if x.sum() > 0:
            self.scale.mul_(2)
        return self.weight * x * self.scale


def test_a_buffer_that_is_written_late_may_be_needed_by_backward():
    assert_one_graph(Scales, BOTH_SIGNS)


def passes_on_a_select(x, y):
    a = x if x.sum() > 0 else x * 2
    return a if x.max() > 2 else y


def test_a_select_that_only_one_later_arm_uses():
    calls = [(torch.tensor(x, requires_grad=True), POSITIVE) for x in ([3.0], [1.0], [-1.0])]
    assert_one_graph(passes_on_a_select, [(x, y[:1]) for x, y in calls])
