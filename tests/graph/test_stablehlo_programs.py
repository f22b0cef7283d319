"""Whole programs: branches, loops, writes, checks, obstacles and calls."""

import copy
import math
import pickle
import sys

import pytest
import torch
from stablehlo_support import emitted, exported, line_of, needs_jax
from support.data_dependent import Calling
from support.torch_releases import fails_before
from torch import nn
from torch.nn import functional

import transpile
from transpile.graph import DecompositionTable, LoweringError, OperatorModule, to_stablehlo

pytestmark = needs_jax
POSITIVE, NEGATIVE = torch.tensor([1.0, 2.0, 3.0]), torch.tensor([-1.0, -2.0, 0.5])
ours = OperatorModule("stablehlo_programs")


@ours.operator(kernel=lambda x: x, pure=True, differentiable=False)
def opaque(x):
    return x.numpy() * 2


@ours.operator(
    kernel=lambda x: x, pure=True, differentiable=False, decomposition=lambda x, *, by: x * by
)
def scaled(x, *, by: float = 2.0):
    return x.numpy() * by


class Rewritten(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 3)
        self.register_buffer("mean", torch.zeros(3))

    def forward(self, x):
        if x.abs().max() > 50:
            raise ValueError("too large")  # assert
        if x.sum() > 0:
            y = self.linear(x.log())
            self.mean += x
        else:
            y = scaled(x, by=3.0)
        with torch.no_grad():
            x.mul_(2)
        while y.abs().sum() < 20:
            y = y * torch.tensor([2.0, 3.0, 2.0])
        return {"y": y - self.mean, "rest": (None, 7)}


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.slow
def test_a_rewritten_model_on_both_arms(strict):
    torch.manual_seed(0)
    model = Rewritten()
    eager = copy.deepcopy(model)
    module = to_stablehlo(transpile.export(model, (POSITIVE.clone(),), strict=strict))
    for start in (POSITIVE, NEGATIVE, POSITIVE * 9):
        ours, theirs = start.clone(), start.clone()
        torch.testing.assert_close(module(ours), eager(theirs), atol=1e-5, rtol=0)
        assert torch.equal(ours, theirs) and torch.equal(module.program.state["mean"], eager.mean)
    huge = POSITIVE * 99
    with pytest.raises(RuntimeError, match="too large") as raised:
        module(huge)
    assert module.checks == (str(raised.value),)
    assert line_of(Rewritten, "assert") in str(raised.value)
    assert torch.equal(huge, POSITIVE * 99)
    assert torch.equal(module.program.state["mean"], eager.mean)


def test_a_check_in_an_arm_counts_only_when_it_is_taken():
    def guarded(x, i):
        torch._assert_async(x[0] < 2, "first too large")
        return x[i] * torch.tensor([2.0])

    def model(x, i):
        return torch.cond(x.sum() > 0, guarded, lambda x, i: x[i % 3] / (i // i), (x, i))

    good, far = torch.tensor([-1]), torch.tensor([7])
    module = to_stablehlo(transpile.export(Calling(model), (POSITIVE, good)))
    assert module(POSITIVE, good).tolist() == [6] and module(NEGATIVE, far).tolist() == [-2]
    assert module(POSITIVE, good * 0).tolist() == [2]
    for x, i, error, message in [
        (POSITIVE, far, IndexError, "out of bounds"),
        (POSITIVE * 2, far, RuntimeError, "first too large"),
        (NEGATIVE, far * 0, RuntimeError, "ZeroDivisionError"),
    ]:
        with pytest.raises(error, match=message):
            module(x, i)


def test_a_failed_check_ends_a_loop_that_would_not_end():
    def model(steps, limit):
        torch._assert_async(steps[0] != 0, "no progress")
        return torch.while_loop(
            lambda at, total: total < limit,
            lambda at, total: (at + steps[:1].sign().long(), total + steps[at].sum()),
            (torch.zeros(1, dtype=torch.int64), torch.zeros(())),
        )

    module = emitted(model, POSITIVE, torch.tensor(2.5))
    assert [each.item() for each in module(POSITIVE, torch.tensor(2.5))] == [2, 3]
    assert [each.item() for each in module(POSITIVE, torch.tensor(-1.0))] == [0, 0]
    with pytest.raises(IndexError):
        module(POSITIVE, torch.tensor(math.inf))
    with pytest.raises(RuntimeError, match="no progress"):
        module(POSITIVE * 0, torch.tensor(1.0))


@pytest.mark.parametrize(
    ("model", "wraps"),
    [
        (lambda x, i: x[i], True),
        (lambda x, i: x[i.item()], True),
        (lambda x, i: x.index_put((i,), x[:1] * 9), True),
        (lambda x, i: functional.embedding(i, x[:, None]), False),
        (lambda x, i: x.index_select(0, i), False),
        (lambda x, i: x.gather(0, i), False),
        (lambda x, i: x.scatter(0, i, 9.0), False),
    ],
)
def test_an_index_out_of_range_raises_as_in_eager_mode(model, wraps):
    module = emitted(model, POSITIVE, torch.tensor([0]))
    for at in (-4, -3, -1, 2, 3, 2**32):
        index = torch.tensor([at])
        if (-3 if wraps else 0) <= at < 3:
            assert torch.equal(module(POSITIVE, index), model(POSITIVE, index))
        else:
            expected = pytest.raises((IndexError, RuntimeError), model, POSITIVE, index)
            with pytest.raises(expected.type, match="out of bounds"):
                module(POSITIVE, index)


@pytest.mark.parametrize("write", [torch.index_add, torch.index_copy])
def test_a_negative_index_is_no_place_to_add_or_copy(write):
    module = emitted(lambda x, i: write(x, 0, i, x[:1] * 9), POSITIVE, torch.tensor([0]))
    last = torch.tensor([2])
    assert torch.equal(module(POSITIVE, last), write(POSITIVE, 0, last, POSITIVE[:1] * 9))
    with pytest.raises(IndexError, match="out of bounds"):
        module(POSITIVE, torch.tensor([-1]))


def reads_numbers(x, counts):
    n, f = counts.item(), x.sum().item()
    whole = [n + 1, 2 - n, n * n, -n, abs(n), 7 // n, n % 3, n**2, torch.sym_max(n, 1), n << 2]
    real = [f / 3, n / 2, f * n, f**2, torch.sym_min(f, 1.0), torch.sym_sqrt(f + 5)]
    rounded = [math.floor(f), math.ceil(f), math.trunc(f), round(f), torch.sym_float(n)]
    tests = [n == 2, f > n, (n > 0) & (f < 1), (n > 0) | (f < 1), torch.sym_not(n > 0)]
    tensors = [x * f, counts + f, x.half() + n, torch.full((2,), n), x.clamp(max=f), x > f]
    return whole, real, rounded, tests, tensors


needs_new_algebra = fails_before((2, 13), "export cannot trace this use of a number")


@needs_new_algebra
def test_numbers_read_from_tensors():
    module = emitted(reads_numbers, POSITIVE, torch.tensor(2))
    for x, count in [(POSITIVE, torch.tensor(2)), (NEGATIVE, torch.tensor(-5))]:
        got, wanted = module(x, count), reads_numbers(x, count)
        torch.testing.assert_close(got, wanted)
        assert list(map(type, sum(got, []))) == list(map(type, sum(wanted, [])))
    for x, count in [(POSITIVE, 0), (-POSITIVE, 1), (POSITIVE * math.nan, 1), (POSITIVE / 0, 1)]:
        expected = pytest.raises(
            (ArithmeticError, ValueError), reads_numbers, x, torch.tensor(count)
        )
        pytest.raises(expected.type, module, x, torch.tensor(count))


@pytest.mark.parametrize(
    ("function", "largest", "beyond", "error"),
    [
        (lambda n: n + 2, 2**63 - 3, 2**63 - 2, OverflowError),
        (lambda n: 1 - n, 2 - 2**63, 1 - 2**63, OverflowError),
        (lambda n: n * n, 3037000499, 3037000500, OverflowError),
        (lambda n: n**5, -6208, -6209, OverflowError),
        (lambda n: abs(n), 1 - 2**63, -(2**63), OverflowError),
        pytest.param(lambda n: 1 << n, 62, 70, OverflowError, marks=needs_new_algebra),
        pytest.param(lambda n: 5 >> n, 70, -1, ValueError, marks=needs_new_algebra),
        (lambda n: torch.full((), n, dtype=torch.int8), -128, -129, RuntimeError),
        (lambda n: torch.ones((), dtype=torch.uint8).clamp(min=n), 255, 256, RuntimeError),
        pytest.param(
            lambda n: torch.full((), 2) ** n, 0, -1, RuntimeError, marks=needs_new_algebra
        ),
    ],
)
def test_an_integer_never_wraps(function, largest, beyond, error):
    module = emitted(lambda count: function(count.item()), torch.tensor(1))
    assert module(torch.tensor(largest)) == function(largest)
    pytest.raises(error, module, torch.tensor(beyond))


def test_a_literal_beyond_64_bits_is_an_obstacle():
    with pytest.raises(LoweringError, match="64 bits"):
        emitted(lambda count: count.item() % 2**64, torch.tensor(1))


class Obstructed(nn.Module):
    def forward(self, x):
        found = x.nonzero()  # nonzero
        for _ in range(2):
            x = opaque(x)  # opaque
        x = x + torch.rand(3) + (found * 2).sum()  # random
        x = torch.cond(x[0] > 0, torch.i0, torch.sin, (x,))  # arm
        return (x * 1j).sin(), x[::2].as_strided((2,), (1,))  # last


def test_every_obstacle_is_listed_with_its_line():
    with pytest.raises(LoweringError) as raised:
        to_stablehlo(torch.export.export(Obstructed(), (POSITIVE,)))
    expected = [
        ("aten.nonzero.default", "nonzero", "depends on data"),
        *[("stablehlo_programs.opaque", "opaque", "decomposition")] * 2,
        ("aten.rand.default", "random", "random numbers"),
        ("aten.i0.default", "arm", "register a decomposition"),
        ("aten.sin.default", "last", "for complex numbers"),
        ("aten.as_strided.default", "last", "outside its tensor"),
    ]
    obstacles = pickle.loads(pickle.dumps(raised.value)).obstacles
    assert [each.operator for each in obstacles] == [name for name, _, _ in expected]
    for obstacle, (name, mark, reason) in zip(obstacles, expected, strict=True):
        assert reason in obstacle.reason
        assert f"{line_of(Obstructed, mark)}: {name}: {obstacle.reason}" in str(raised.value)
    assert "(2 times)" in str(raised.value)


def test_a_dynamic_shape_is_one_obstacle():
    shapes = (({0: torch.export.Dim("n")},),)
    program = exported(
        lambda x: x.sin() + torch.arange(x.shape[0]), POSITIVE, dynamic_shapes=shapes
    )
    with pytest.raises(LoweringError, match="argument args_0: .* without dynamic_shapes") as raised:
        to_stablehlo(program)
    assert len(raised.value.obstacles) == 1


def test_a_table_removes_an_obstacle_or_makes_one():
    program = exported(lambda x: functional.silu(x), POSITIVE)
    with pytest.raises(LoweringError, match="aten.silu.default: the table has no decomposition"):
        to_stablehlo(program, {})
    module = to_stablehlo(program, {"aten.silu": lambda x: x / (1 + (-x).exp())})
    assert "stablehlo.exponential" in module.text
    torch.testing.assert_close(module(NEGATIVE), functional.silu(NEGATIVE))


def test_a_view_of_what_a_rule_lays_out_differently():
    def model(x):
        y = x.tanh()
        y.view(-1)[1:3].zero_()
        return y

    x = torch.stack([POSITIVE, NEGATIVE])
    transposing = {"aten.tanh": lambda x: (x.t().contiguous().mul(2).sigmoid() * 2 - 1).t()}
    table = DecompositionTable("lowering")
    table.update(transposing)
    torch.testing.assert_close(to_stablehlo(exported(model, x), table)(x), model(x))


class Scaling(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(3))
        self.offset = torch.zeros(2, 3).t()[:, 0]

    def forward(self, x, *, scale, into):
        into.copy_(x)
        return x * self.weight * scale + self.offset


@pytest.fixture(scope="module")
def scaling():
    example = {"scale": 2, "into": torch.zeros(3)}
    return to_stablehlo(torch.export.export(Scaling(), (POSITIVE,), example))


def test_each_call_sees_the_weights_as_they_are(scaling):
    weight, strided = scaling.program.state["weight"], torch.arange(6.0, requires_grad=True)[::2]

    def result():
        return scaling(strided, into=torch.zeros(3), scale=2)

    first = result()
    weight.data.mul_(2)
    assert result().tolist() == [0, 8, 16]
    weight.data = torch.full((3,), 3.0)
    scaling.program.state["offset"].add_(1)
    assert result().tolist() == [1, 13, 25]
    assert first.tolist() == [0, 4, 8]


@pytest.mark.parametrize(
    ("x", "keywords", "error", "message"),
    [
        (torch.ones(4), {}, ValueError, r"x was exported as float32\[3\], but is float32\[4\]"),
        (torch.ones(3).double(), {}, ValueError, r"but is float64\[3\]"),
        (1.0, {}, TypeError, "x must be a dense tensor, not float"),
        (torch.ones(3, device="meta"), {}, ValueError, "meta device"),
        (POSITIVE, {"scale": 3}, ValueError, "scale was fixed at 2"),
        (POSITIVE, {"other": 3}, TypeError, r"\(x, scale, into\) by position and by keyword"),
        (POSITIVE, {"into": POSITIVE[:]}, ValueError, "into, which shares memory with x"),
    ],
)
def test_a_wrong_call(scaling, x, keywords, error, message):
    with pytest.raises(error, match=message):
        scaling(x, **{"scale": 2, "into": torch.zeros(3), **keywords})


def test_emitting_needs_no_jax(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax", None)
    module = to_stablehlo(torch.export.export(Calling(torch.tanh), (POSITIVE,)))
    assert '"stablehlo.tanh"(%arg0) : (tensor<3xf32>)' in str(module)
    with pytest.raises(ImportError, match=r"pip install 'transpile\[jax\]'"):
        module(POSITIVE)


def test_running_leaves_jax_in_32_bits():
    import jax

    precise = torch.tensor([2**40 + 1])
    assert emitted(lambda x: x + 1, precise)(precise).item() == 2**40 + 2
    assert not jax.config.jax_enable_x64


def test_as_strided_needs_the_layout_of_the_export():
    x = torch.arange(6.0).view(2, 3)
    turned, moved = x.t().contiguous().t(), torch.arange(8.0)[2:].view(2, 3)
    relative = emitted(lambda x: x.as_strided((3,), (1,)) + 0, x)
    absolute = emitted(lambda x: x.as_strided((3,), (1,), 1) + 0, x)
    assert (relative(moved).tolist(), absolute(x).tolist()) == ([2, 3, 4], [1, 2, 3])
    for module, given in [(relative, turned), (absolute, moved)]:
        with pytest.raises(ValueError, match="as_strided"):
            module(given)


class Sharing(nn.Module):
    def __init__(self, write):
        super().__init__()
        self.write = write
        self.register_buffer("whole", torch.zeros(4))
        self.register_buffer("own", torch.zeros(3))
        self.register_buffer("part", self.whole[:3])

    def forward(self, x):
        self.write(self)
        return x + self.part + self.own


@pytest.mark.parametrize(
    ("write", "cause"),
    [(lambda m: m.whole.add_(1), "shares memory"), (lambda m: m.own.unsqueeze_(0), "the shape")],
)
def test_what_torch_cannot_decompose_is_explained(write, cause):
    with pytest.raises(LoweringError, match=cause):
        to_stablehlo(torch.export.export(Sharing(write), (POSITIVE,)))
