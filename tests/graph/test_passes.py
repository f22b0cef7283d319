import collections
import math

import pytest
import random_graphs
import torch
import torch.nn.functional as F
from passing import SPECIALS, assert_identical, bits, operators, optimised, trace
from torch.fx.experimental.proxy_tensor import make_fx

from transpile.graph import Pipeline
from transpile.graph.passes.algebra import CHEAPER_FORMS, IDENTITIES

aten = torch.ops.aten
X = torch.tensor([*SPECIALS, 2.5, -3.0, 0.3]).view(3, 4)
N = torch.arange(-6, 6).view(3, 4)


@pytest.mark.slow
def test_the_default_pipeline_is_bit_exact_on_random_graphs():
    rewrites = sum(map(random_graphs.check, range(60)), collections.Counter())
    assert all(rewrites[one.name] >= 10 for one in Pipeline().passes), rewrites


def patterns(dtype):
    """Every 16-bit value, and a sample of the wider ones."""
    width = torch.empty((), dtype=dtype).element_size()
    if width <= 2:
        integers = torch.arange(-(2**15), 2**15).to(torch.int16)
    else:
        generator = torch.Generator().manual_seed(0)
        integers = torch.randint(-(2**31), 2**31, (200_000,), generator=generator).int()
    extra = torch.tensor(SPECIALS if dtype.is_floating_point else [0, 1])
    return torch.cat([integers.view(dtype), extra.to(dtype)])


@pytest.mark.parametrize("law", [*IDENTITIES, *CHEAPER_FORMS], ids=lambda law: law.pattern)
def test_a_law_is_applied_and_is_exact_if_and_only_if_it_says_so(law):
    names = {name: getattr(torch, name) for name in ("abs", "exp", "log", "relu", "sqrt")}
    constants = [s * 2.0**e for e in range(-160, 160, 7) for s in (1, -1)] + [3.0, 2.0**14]
    outcomes = set()
    for dtype in law.dtypes:
        x = patterns(dtype)
        for c in filter(lambda c, t=dtype: law.when(c, t), constants) if law.when else [None]:
            scope = names | {"x": x, "c": c, "full": lambda n, x=x: torch.full_like(x, n)}
            left, right = eval(law.pattern, scope), eval(law.replacement, scope)
            outcomes.add(torch.equal(bits(left), bits(right)))
    assert (outcomes == {True}) == law.is_exact

    def function(x):
        return eval(law.pattern, names | {"x": x, "c": 4 if law.is_exact else 3}).cumsum(0)

    x = X if torch.float32 in law.dtypes else N
    before = operators(trace(function, x))
    assert optimised(function, x, fast_math=not law.is_exact) != before
    if not law.is_exact:
        assert optimised(function, x) == before


@pytest.mark.parametrize(
    ("x", "function"),
    [
        (X, lambda x: x * (1 + 1e-12)),
        (X, lambda x: x - -0.0),
        (X, lambda x: x + torch.zeros(()) * 1),
        (X, lambda x: torch.add(x, x, alpha=3)),
        (X, lambda x: x * torch.ones(2, 3, 4)),
        (X, lambda x: x * torch.ones(4, dtype=torch.float64)),
        (X, lambda x: x / 2.0**-130),
        (X, lambda x: x ** torch.tensor(2.0)),
        (X.half(), lambda x: x / 2.0**15),
        (N, lambda x: x * 1.0),
        (N, lambda x: x / 2),
        (N > 0, lambda x: x + x),
        (N > 0, lambda x: x * 1),
        (N * 1j, lambda x: x * 1),
    ],
)
def test_near_misses_stay(x, function):
    def used(x):
        return function(x).flip(0)

    arithmetic = {"add", "sub", "mul", "div", "pow"}
    last = [n for n in trace(used, x).graph.nodes if n.op == "call_function"][-2]
    assert last.target.overloadpacket.__name__ in arithmetic & set(optimised(used, x))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.view(3, 4),
        lambda x: x.view(12).view(2, 6).view(3, 4),
        lambda x: x.t().t(),
        lambda x: x[None][0],
        lambda x: x[:, 0:9].expand(3, 4),
        lambda x: x.clone(),
        lambda x: x.to(torch.float32, copy=True),
        lambda x: torch.where(x > 0, x, x),
        lambda x: torch.where(torch.ones(1) > 0, x, x.exp()),
    ],
)
def test_no_ops_go_unless_the_result_would_share_the_input_s_memory(function):
    assert optimised(lambda x: function(x).sin(), X) == {"sin": 1}
    optimised(function, X)


def test_a_transposed_square_and_a_shifted_slice_are_no_identities():
    square = torch.randn(4, 4)
    assert optimised(lambda x: x.t().sin(), square) == {"t": 1, "sin": 1}
    assert "constant_pad_nd" in optimised(lambda x: F.pad(x, (1, -1)).sin(), square)
    module = Pipeline().run(trace(lambda x: x.t().sin(), torch.ones(()).expand(4, 4)))
    assert torch.equal(module(square), square.t().sin())


def test_a_copy_stays_where_the_original_is_written_or_addressed():
    def swap(x, y):
        old_x, old_y = x.clone(), y.clone()
        x.copy_(old_y)
        y.copy_(old_x)
        return x.sin()

    assert optimised(swap, X, -X)["clone"] == 2
    assert "clone" in optimised(
        lambda x: x[4:].clone().as_strided((2,), (1,), 0).sin(), X.repeat(3, 1)
    )


def test_a_copy_that_a_view_needs_stays_for_inputs_with_other_strides():
    module = Pipeline().run(trace(lambda x: (x * 1).view(-1).sin(), X))
    gappy = torch.randn(3, 8)[:, :4]
    assert torch.equal(module(gappy), gappy.flatten().sin())


@pytest.mark.parametrize("dense", [lambda x: torch.cat([x]), lambda x: x.repeat(1, 1)])
def test_a_copy_that_makes_its_operand_dense_stays_for_inputs_with_other_strides(dense):
    def function(x):
        return dense(x).sin().view(-1)

    assert_identical(function, Pipeline().run(trace(function, X)), [torch.randn(4, 3).t()])


def test_nothing_is_concluded_from_an_example_that_is_expanded():
    def function(x):
        return x[:1].expand(3, 4).sin()

    assert_identical(function, Pipeline().run(trace(function, X[:1].expand(3, 4))), [X])


def test_a_copy_stays_if_another_input_is_written():
    def function(x, y):
        old = x.clone()
        y.add_(1)
        return old.sin()

    x = torch.zeros(2)
    assert not Pipeline().run(trace(function, x, x.clone()))(x, x[:]).any()


def test_a_lazy_conjugate_is_still_resolved():
    z = torch.tensor([1 + 2j])
    traced = make_fx(lambda z: torch.view_as_real(z.conj().resolve_conj()) + 1)(z)
    assert Pipeline().run(traced)(z).tolist() == [[2, -1]]


def test_a_size_from_data_that_the_trace_has_fixed_is_refused():
    with pytest.raises(ValueError, match="`index` depends on data"):
        Pipeline().run(make_fx(lambda x: x[x > 0][:2].sum())(X))


def test_a_constant_of_one_element_may_have_any_stride():
    assert optimised(lambda x: (x * torch.tensor([[1.0, 3]])[:, 0]).sin(), X) == {"sin": 1}


def test_duplicates_merge():
    assert optimised(lambda x: x.exp().sum(0) * x.exp().sum(dim=[0]), X) == dict(
        exp=1, sum=1, mul=1
    )


@pytest.mark.parametrize(("first", "second"), [(0.0, -0.0), (1, 1.0), (1, True)])
def test_numbers_that_python_takes_for_equal_do_not_merge(first, second):
    def function(x):
        return torch.stack([torch.full_like(x, first) / x, torch.full_like(x, second) / x])

    assert optimised(function, N * 1.0)["full_like"] == 2


def test_separate_results_stay_separate():
    assert optimised(lambda x: (x.exp(), x.exp(), x.exp()[0]), X)["exp"] == 3
    assert optimised(lambda x: (x @ x.t(), x @ x.t()), X) == dict(t=1, mm=1, clone=1)
    assert optimised(lambda x: (x.sort()[0], x.sort()[0]), X)["sort"] == 2


def test_draws_writes_and_fresh_memory_are_neither_merged_nor_folded_nor_dropped():
    def function(x):
        torch.rand(3)
        first = x.sum()
        x.add_(1)
        buffers = torch.empty(4).fill_(1), torch.zeros(4).add_(x[0]), torch.zeros(4)
        return torch.rand(4) - torch.rand(4) + first + x.sum() + sum(buffers)

    left = optimised(function, N * 1.0)
    assert (left["rand"], left["sum"], left["empty"], left["add_"]) == (3, 2, 1, 2)


def test_batch_norm_updates_its_statistics_each_time():
    def function(x, mean, variance):
        for _ in range(2):
            aten.native_batch_norm(x, None, None, mean, variance, True, 0.1, 1e-5)
        return mean * 3

    assert optimised(function, N * 1.0, torch.zeros(4), torch.ones(4))["native_batch_norm"] == 2


def test_attention_merges_unless_it_drops_out():
    x = torch.randn(1, 2, 8, 8)
    attend = aten._scaled_dot_product_flash_attention_for_cpu
    left = optimised(lambda x: attend(x, x, x)[0] * attend(x, x, x)[0], x)
    assert left[attend.__name__] == 1
    assert optimised(lambda x: F.dropout(x) * F.dropout(x), x)["bernoulli_"] == 2


def test_assertions_keep_their_order_and_the_first_of_a_kind():
    def function(x):
        for limit in (9, 5, 9, 5):
            aten._assert_async.msg(x.max() < limit, f"not below {limit}")
        aten._assert_async.msg(torch.ones(()) > 0, "always")
        return x + 1

    module = Pipeline().run(trace(function, N))
    assert operators(module)["_assert_async"] == 2
    for x, message in ((N, "not below 5"), (N * 2, "not below 9")):
        with pytest.raises(RuntimeError, match=message):
            module(x)


def test_constants_fold_up_to_a_size():
    assert optimised(lambda x: x + torch.arange(4).cos().exp(), X) == {"add": 1}
    assert "ones" in optimised(lambda x: x.sum() + torch.ones(1000, 1000).tril(), X)


def test_a_folded_result_is_new_memory_on_each_call():
    module = Pipeline().run(trace(lambda x: torch.arange(4.0).exp(), X))
    module(X).zero_()
    assert operators(module) == {"clone": 1}
    assert module(X)[1] == math.e


def test_a_constant_that_fails_fails_when_the_graph_runs():
    module = Pipeline().run(trace(lambda x: x + torch.arange(4)[torch.arange(4) + 1], X))
    with pytest.raises(IndexError):
        module(X)


def test_weights_fold_only_when_frozen():
    weight = torch.randn(4, 4)
    traced = trace(lambda x: x @ (weight * 3).t(), X)
    loose, frozen = Pipeline().run(traced), Pipeline(freeze=True).run(traced)
    assert operators(frozen) == {"mm": 1}
    assert_identical(traced, frozen, [X])
    weight.add_(1)
    assert_identical(traced, loose, [X])
