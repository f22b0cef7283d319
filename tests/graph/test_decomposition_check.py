"""The checker passes torch's formulas, and says where textbook ones fail."""

import pytest
import torch

from transpile.graph import DecompositionTable, check_decomposition

X = torch.linspace(-0.9, 2.0, 12).view(3, 4)


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("aten.leaky_relu.default", (X, 0.1)),
        ("aten.silu.default", (X,)),
        ("aten._softmax.default", (X, 1, False)),
        ("aten.stack.default", ([X, X * 2],)),
        ("aten.mv.default", (X, X[0])),
        ("aten.aminmax.default", (X.long(),)),
    ],
)
def test_torchs_formulas_pass(name, args):
    rule, calls = DecompositionTable("lowering")[name], []
    check_decomposition(name, lambda *given: calls.append(given) or rule(*given), args)
    assert calls


def test_torchs_softplus_has_the_right_values_and_a_nan_gradient():
    rule = DecompositionTable("core")["aten.softplus.default"]
    with pytest.raises(AssertionError) as raised:
        check_decomposition("aten.softplus", rule, (X,))
    cases = [line.split(":")[0].strip() for line in str(raised.value).splitlines()[1:]]
    assert cases == ["gradient at 100", "gradient at 10000", "gradient at 1e+30"]


def overwrites(x):
    return x.mul_(-1)


@pytest.mark.parametrize(
    ("name", "rule", "message"),
    [
        ("softplus", lambda x: (1 + x.exp()).log(), "at 100: the rule gives inf, the operator 100"),
        ("log1p", lambda x: (1 + x).log(), "at 1e-08: the rule gives 0.0"),
        ("asinh", lambda x: (x + (x * x + 1).sqrt()).log(), "at -10000: the rule gives -inf"),
        ("relu", lambda x: x * (x > 0), "at -inf: the rule gives nan"),
        ("relu", lambda x: torch.where(x > 0, x, 0), "at nan: the rule gives 0.0"),
        ("neg", lambda x: x, "on the example: the rule gives -0.89"),
        ("neg", lambda x: -x.float(), "in torch.float16: the rule gives float32"),
        ("neg", lambda x: x * -1.0, "in torch.int64: the rule gives float32"),
        ("neg", lambda x: -x.flatten(), r"gives float32\[12\]"),
        ("neg", lambda x: [-x], r"gives \(float32"),
        ("neg", lambda x: -x.detach(), "gradient: the rule gives 0.0"),
        ("neg", lambda x: torch.where(x < 50, -x + 0 * x.exp(), -x), "gradient at 100: .* nan"),
        ("neg", lambda x: x.absent, "raises AttributeError"),
        ("neg", lambda x: NotImplemented, "declines"),
        ("neg", overwrites, "the arguments differ after the call"),
    ],
)
def test_a_wrong_rule(name, rule, message):
    example = X.clone()
    with torch.no_grad(), pytest.raises(AssertionError, match=message):
        check_decomposition(f"aten.{name}", rule, (example,))
    assert torch.equal(example, X)


def test_each_tensor_takes_the_extremes_in_turn():
    with pytest.raises(AssertionError, match="(?s)1e.30 in float tensor 0.*in float tensor 1"):
        check_decomposition("aten.hypot", lambda x, y: (x * x + y * y).sqrt(), (X, X + 3))


def test_what_a_rule_declines_or_the_caller_waives_is_not_compared():
    def nearly(x, *, alpha=1):
        return -x * 1.001 if x.dtype == torch.float32 else NotImplemented

    pytest.raises(AssertionError, check_decomposition, "aten.neg", nearly, (X,))
    check_decomposition("aten.neg", nearly, (X,), rtol=0.01)
    check_decomposition("aten.neg", nearly, (X,), atol=0.01, extremes=False)
    check_decomposition("aten.sub", lambda x, y, alpha: x + y * -alpha, (X, X), {"alpha": 2})


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (("aten.neg", None, (X,)), TypeError, "rule must be callable"),
        (("aten.neg", abs, X), TypeError, "args must be a tuple"),
        (("aten.mm", abs, (X, X)), ValueError, "itself rejects the example"),
        (("aten.rand_like", abs, (X,)), ValueError, "random numbers"),
    ],
)
def test_bad_input(arguments, error, message):
    with pytest.raises(error, match=message):
        check_decomposition(*arguments)
