"""Python numbers that come from tensors keep Python's precision, types and exceptions."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from support.living import compared
from support.programs import (
    BOTH_SIGNS,
    BOTH_SIGNS_TRACKED,
    NEGATIVE,
    POSITIVE,
    assert_kept,
    assert_one_graph,
    compare,
    rewritten,
    run,
    tracked,
)
from support.torch_releases import fails_before
from torch import nn

from transpile import runtime as rt

NAN, INF = math.nan, math.inf
ODD = [(torch.tensor([value, 0.5, 0.25]),) for value in (2.5, -3.5, NAN, INF, 0.0)]
INTEGERS = [(torch.tensor(values),) for values in ([7, 2, 1], [-7, 2, 1], [7, -2, 0], [5, 0, 2])]


def keeps_double_precision(x: torch.Tensor):
    peak = x.max().item()
    return x * ((peak + 1e9) - 1e9)


def promotes_as_a_number(x: torch.Tensor):
    mean, count = x.mean().item(), int((x > 0).sum())
    whole = x.long()
    return (
        x.sum() * mean,
        whole * mean,
        whole.int() * count,
        x.bfloat16().sum() * mean,
        whole / 2.0**count,
    )


def compares_with_itself(x: torch.Tensor):
    first = x[0].item()
    return x - 1 if first != first else x + 1


def takes_extremes(x: torch.Tensor):
    first = x[0].item()
    return x * max(first, 1.0) + min(2.0, first) + abs(first) * (first > 1) + max(0, first)


def divides(x: torch.Tensor):
    return x * (1 / x[0].item()) + 7.5 // x[1].item() + x[1].item() % -0.3


def divides_integers(x: torch.Tensor):
    a, b = x[0].item(), x[1].item()
    return x * (a // b) + a % b + (a + 1) % 3


def calls_math(x: torch.Tensor):
    first = float(x[0])
    return x * math.sqrt(first) + math.log(first) + math.exp(-first) + math.tanh(x[1])


def rounds(x: torch.Tensor):
    first = x[0].item()
    return x * round(first) + math.floor(first) + math.ceil(first) + int(x[0])


def never_wraps(x: torch.Tensor):
    big = x[0].item()
    square = big * big * 4
    return x * 1.0 if square > 10**18 else x * (square / 2)


def fills(x: torch.Tensor):
    low = x.min().item()
    y = x.masked_fill(x > 1, low) + torch.full((3,), low) + torch.full_like(x, low)
    y[0] = low
    return y + torch.tensor([low, 1.0, 2]) + torch.where(x > 1, x, low) + x.clamp(low + 0.5, 2.5)


def passes_keywords(x: torch.Tensor):
    rate = x.sum().item() / 10
    y = torch.add(x, x, alpha=rate).addcmul(x, x, value=-rate)
    return y.sub_(x, alpha=rate).addcdiv_(x, x + 9, value=rate).lerp(x, rate)


def passes_tensors_as_numbers(x: torch.Tensor):
    low = x.min().detach()
    padded = F.pad(x, (1, 1), value=low)
    return padded, x.new_full((2,), low), x.clamp(-2, low), torch.nan_to_num(x / 0, posinf=low)


def chooses_numbers(x: torch.Tensor):
    if x.sum() > 0:
        rate, steps, is_on = 0.1, 2, True
    else:
        rate, steps, is_on = 0.3, 5, False
    return x * rate + steps if is_on else x.double().float() - steps


def is_a_number_or_a_tensor(x: torch.Tensor):
    length = x.clamp(min=0).square().sum().sqrt()
    scale = rt.where(length > 1, lambda: 1 / length, lambda: 0.1)
    extra = rt.where(x.max() > 5, lambda: 0, lambda: rt.where(length > 0, length.log, lambda: 0))
    return x * (2 * scale - 1), x.double() * scale, x.sum() + extra


def adds_a_tensor_in_place(x: torch.Tensor):
    count = (x > 0).sum().item()
    total = count
    total += x.long().abs().sum()
    return x * count / total


def scales_half_precision(x: torch.Tensor):
    small = (x.abs() + 1).half() / 1e6
    scale = 1 / small.max().item()
    return scale * small, torch.zeros(3).add_(small, alpha=1 / scale) * 1e10


def indexes_by_an_input(x: torch.Tensor, at: torch.Tensor):
    ring = torch.arange(3.0)
    slot = int(at)
    old = ring[slot].clone()
    ring[slot] = rt.lift(x)[at]
    return old, ring


def returns_numbers(x: torch.Tensor):
    total, count = x.sum().item(), int((x > 0).sum())
    return x * total, total, count, count > 1


def lists_numbers(x: torch.Tensor):
    low, high = x[:2].tolist()
    return (x - low) * high


def indexes(x: torch.Tensor):
    at = int(x[2])
    table = torch.arange(12.0).view(4, 3) + x
    out = torch.zeros(4)
    out[at] = 1.0
    return table[at] * 1, table[:, at - 1] * 1, out


def quantifies(x: torch.Tensor):
    if any(part.sum() < 0 for part in x.unbind()) or not all(x > -9):
        return x * 2
    return x - 1 if all([x.sum() > 7, x.max().item() > 1]) else x + 1


def accumulates_flags(x: torch.Tensor):
    is_fine = x[0].item() > 0
    is_fine &= x[1].item() < 3
    is_fine |= x[2].item() < -2
    chosen = is_fine
    chosen &= x > 1
    return x * is_fine + chosen


def compares_tensors(x: torch.Tensor):
    if torch.equal(x, x.abs()) and not x.equal(x[:2]):
        x = x + 1
    if torch.allclose(x, x.round(), atol=0.1) and 0 not in x:
        x = x * 2
    return x * 3 if math.isnan(x.sum()) or bool(x.min() > 4) else x * 1


def logs_a_number(x: torch.Tensor):
    mean = x.mean().item()
    print(f"mean {mean:.2f}", mean)
    return x - mean


@pytest.mark.parametrize(
    "program, calls",
    [
        (keeps_double_precision, BOTH_SIGNS_TRACKED),
        (promotes_as_a_number, BOTH_SIGNS),
        (compares_with_itself, ODD),
        (takes_extremes, ODD),
        (divides, ODD),
        (divides_integers, INTEGERS),
        (calls_math, ODD),
        (rounds, ODD),
        (never_wraps, [(torch.tensor([value]),) for value in (3, 2**31, 2**62)]),
        (fills, BOTH_SIGNS_TRACKED),
        (passes_keywords, BOTH_SIGNS),
        (passes_tensors_as_numbers, BOTH_SIGNS_TRACKED),
        (chooses_numbers, BOTH_SIGNS_TRACKED),
        (returns_numbers, BOTH_SIGNS),
        (adds_a_tensor_in_place, BOTH_SIGNS),
        pytest.param(
            scales_half_precision,
            BOTH_SIGNS,
            marks=fails_before((2, 12), "Dynamo multiplies by `alpha` in float16"),
        ),
        (indexes_by_an_input, [(POSITIVE, torch.tensor(at)) for at in (0, 2, -1, 3)]),
        (lists_numbers, BOTH_SIGNS),
        (indexes, [*BOTH_SIGNS, (POSITIVE - 2,)]),
        (quantifies, BOTH_SIGNS),
        (accumulates_flags, BOTH_SIGNS),
        (compares_tensors, [*BOTH_SIGNS, *ODD]),
        (logs_a_number, BOTH_SIGNS),
    ],
)
def test_one_graph(program, calls):
    assert_one_graph(program, calls)


@pytest.mark.parametrize("program", [compares_with_itself, calls_math, takes_extremes])
def test_inductor(program):
    assert_one_graph(program, ODD, backend="inductor")


def floats_at_their_edges(x: torch.Tensor):
    a, b = rt.lift(x).tolist()
    return a // 0.1, a % 0.1, a // b, a % b, a + 0, 0 - a, a < 2**53 + 1, rt.lift(int)(a) + 1 > a


def ints_at_their_edges(x: torch.Tensor):
    a, b = rt.lift(x).tolist()
    rt.defer(print)(a + b, -a)
    return a + 1 > a, a > 2.0**53, abs(a) / 2, a * a >= b * b, a // b, (a + 1) // 2 > 0


def takes_a_root(x: torch.Tensor):
    a, b = rt.lift(x).tolist()
    rt.defer(print)("once")
    return a**b, abs(a ** (1 / 3)) > 1


@pytest.mark.parametrize(
    "program, firsts, seconds, backend",
    [
        (floats_at_their_edges, [1.0, -0.0, -0.3, 2.0**53, 1e30], [0.1, -3.0, -INF], "inductor"),
        (ints_at_their_edges, [7, 2**53 + 1, 2**63 - 1, -(2**63)], [-1, 2**63 - 1], "aot_eager"),
        (takes_a_root, [8.0, -8.0, 0.0], [0.5, 2.0, -1.0], "aot_eager"),
    ],
)
def test_results_are_those_of_python(program, firsts, seconds, backend):
    dtype = torch.float64 if type(firsts[0]) is float else torch.int64
    calls = [(torch.tensor(pair, dtype=dtype),) for pair in itertools.product(firsts, seconds)]
    expected, compiled = run(program, calls), run(program, calls, backend)
    assert (compiled.refusals, len(compiled.graphs)) == ([], 1)
    for ours, pythons in zip(compiled.calls, expected.calls, strict=True):
        for aspect in ("error", "output", "result"):
            assert repr(ours[aspect]) == repr(pythons[aspect])  # tells -0.0 from 0.0


def clips(x: torch.Tensor):
    total = 0
    for part in (x[:2], x[2:4]):
        total += part.sum().item() ** 2
    return x.mul_(1 / (total**0.5 + 1))


def test_a_root_that_is_surely_real_needs_no_saved_inputs():
    assert_one_graph(clips, [(torch.ones(2**20 + 1),)])


def test_a_number_may_stand_against_a_tensor():
    calls = [*BOTH_SIGNS_TRACKED, (tracked(2.0, 4.0, 6.0),)]
    compiled = compare(is_a_number_or_a_tensor, is_a_number_or_a_tensor, calls)
    assert (compiled.refusals, compiled.breaks, compiled.most_graphs_in_a_call) == ([], 0, 1)


def test_dynamic_shapes():
    calls = [(torch.arange(size) - 1.0,) for size in (3, 4, 5)]
    assert len(assert_one_graph(divides, calls, dynamic=True).graphs) == 1


class Averages(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(()))
        self.last = 0.0

    def forward(self, x):
        self.total += x.sum()
        y = x * (1 / float(self.total))
        self.last = y.sum().item()
        return y


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_an_exception_keeps_earlier_writes(backend):
    calls = [(POSITIVE,), (-POSITIVE,), (NEGATIVE,)]
    compiled = assert_one_graph(Averages, calls, backend=backend)
    assert compiled.calls[1]["error"][0] == "ZeroDivisionError"


def repeat_rows(x, count):
    return x.repeat(count)


def branch_on(x, value):
    return x + 1 if value else x


def insist_on(x, value):
    assert value
    return x * 2


def becomes_a_size(x):
    return repeat_rows(x * 2, rt.lift((x > 0).sum()).item())


def meets_a_plain_if(x):
    return branch_on(x * 2, value=rt.lift(x.sum()).item() > 0)


def meets_a_plain_assert(x):
    return insist_on(x * 2, value=rt.lift(x.sum()).item() > 0)


def leaves_as_a_huge_int(x):
    return rt.lift(x.long().max()).item() * 2**62, x + 1


def leaves_as_int_or_float(x):
    return max(rt.lift(x.sum().abs()).item(), 0), x + 1


def asks_for_the_type(x):
    scale = rt.where(x.sum() > 0, lambda: x.sum(), lambda: 1.0)
    return x * scale if torch.is_tensor(scale) else x + 1


def changes_the_dtype(x):
    return x.long().sum() * rt.where(x.sum() > 0, lambda: x.sum().double(), lambda: 1.0)


def meets_is(x):
    return x + 1 if rt.lift(x.sum() > 0).item() is True else x - 1


def keeps_a_picked_row_over_a_break(x):
    table = torch.zeros(4, 2)
    row = table[rt.lift(x.abs().argmax()).item()]
    torch._dynamo.graph_break()
    row += 1
    return table


def writes_a_picked_row(x):
    table = torch.zeros(4, 2)
    table[rt.lift(x.argmax()).item()].add_(1)
    return table


def divides_under_except(x):
    try:
        return x * (1 / rt.lift(x[1]).item())
    except ZeroDivisionError:
        return x


@pytest.mark.parametrize(
    "program, reason",
    [
        (becomes_a_size, "goes into `repeat`"),
        (meets_a_plain_if, "another graph break"),
        (meets_a_plain_assert, "a number that was read"),
        (leaves_as_a_huge_int, "may be huge"),
        (leaves_as_int_or_float, "another type on some calls"),
        (asks_for_the_type, "asks for it"),
        (changes_the_dtype, "a tensor on some calls only"),
        (meets_is, "with `is`"),
        (keeps_a_picked_row_over_a_break, "would be a copy"),
        (writes_a_picked_row, "would be a copy"),
        (divides_under_except, "a `try` around it"),
    ],
)
def test_gets_its_break_back(program, reason):
    assert_kept(program, BOTH_SIGNS, reason, new=program)


SCALES = {"n0": 2.0, "n2": 3.0}


def becomes_a_key(x):
    return x * SCALES.get(f"n{x.argmax().item()}", 9.0)


def is_searched_as_a_key(x):
    key = "n{}".format(2 if x.sum() > 0 else 1)  # noqa: UP032
    return x + 1 if key in SCALES else x


def is_compared(x):
    key = "n{}".format(2 if x.sum() > 0 else 1)  # noqa: UP032
    return x + (key == "n2")


def is_searched_for(x):
    key = "n{}".format(2 if x.sum() > 0 else 1)  # noqa: UP032
    return x + ("n2" in [key, "n3"])


def becomes_equal_keys(x):
    return sum({f"n{count}": x * count for count in (x > 0).long().tolist()}.values())


def is_in_a_list_that_changes_after_it_is_shown(x):
    counts = x.long().tolist()
    text = f"{counts}"
    counts.append(3)
    return x * 2, text


@pytest.mark.parametrize(
    "program",
    [
        becomes_a_key,
        is_searched_as_a_key,
        is_compared,
        is_searched_for,
        becomes_equal_keys,
        is_in_a_list_that_changes_after_it_is_shown,
    ],
)
def test_text_that_is_made_from_a_number_is_that_of_eager_mode(program):
    compared(program, BOTH_SIGNS)


def sizes_from_a_table(x: torch.Tensor):
    shapes = torch.as_tensor([(1, x.shape[0] - 1), (1, 1)])
    start, parts = 0, []
    for height, width in shapes:
        part = x[start : start + height * width].view(height, width)
        parts.append(part * torch.linspace(0, width - 1, width))
        start += height * width
    return parts, x.sum(torch.arange(0, x.dim()).tolist())


def test_constants_routed_through_a_tensor():
    assert_one_graph(sizes_from_a_table, BOTH_SIGNS_TRACKED)


def hides_a_write_to_a_constant(x: torch.Tensor):
    flag = torch.zeros(())
    flag.data.add_(x.sum())
    return x + 1 if flag > 0 else x - 1


def test_a_constant_that_is_written_is_not_folded():
    assert_one_graph(hides_a_write_to_a_constant, BOTH_SIGNS)


def chooses_a_size(x: torch.Tensor):
    count = 1 if x.sum() > 0 else 2
    return repeat_rows(x, count)


def test_a_chosen_number_that_becomes_a_size():
    assert_kept(chooses_a_size, BOTH_SIGNS, "goes into `repeat`")


def test_fullgraph_takes_what_torch_alone_can():
    compiled = torch.compile(rewritten(keeps_double_precision), backend="eager", fullgraph=True)
    assert torch.equal(compiled(POSITIVE), keeps_double_precision(POSITIVE))
    compiled = torch.compile(becomes_a_size, backend="eager", fullgraph=True)
    assert torch.equal(compiled(POSITIVE), becomes_a_size(POSITIVE))


def scales_by_a_huge_int(x):
    return x * int(x[0].item() * 1e30)


def raises_half_to_a_huge_power(x):
    return x.half() ** (x[0].item() * 1e5)


def makes_a_float_of_a_huge_int(x):
    return x * (int(x[0].item() * 1e308) * 4 / 2.0 > 0)


@pytest.mark.parametrize(
    "program", [scales_by_a_huge_int, raises_half_to_a_huge_power, makes_a_float_of_a_huge_int]
)
def test_an_overflow_raises_as_in_eager_mode(program):
    compiled = assert_one_graph(program, [(torch.zeros(2),), (torch.ones(2),)])
    assert [bool(call["error"]) for call in compiled.calls] == [False, True]
