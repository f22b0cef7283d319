"""The comparison that most tests rest on fails for an extra key, and for zeros in place of None."""

from dataclasses import replace

import pytest
import torch
from support.programs import assert_same_calls, compare, run, tracked
from torch.compiler import is_compiling

CALLS = [(tracked(1.0, 2.0), tracked(3.0, 4.0))]


def original(x, unused):
    return {"out": x * 2}


def extra_key(x, unused):
    return {"out": x * 2, "extra": None}


def extra_key_when_compiled(x, unused):
    return (extra_key if is_compiling() else original)(x, unused)


def zeros(x, unused):
    return {"out": x * 2 + unused * 0}


def zeros_when_compiled(x, unused):
    return (zeros if is_compiling() else original)(x, unused)


def ones_when_compiled(x, unused):
    return {"out": x * 2 + (unused - unused.detach())} if is_compiling() else original(x, unused)


def fails(first, second, message, **options):
    with pytest.raises(AssertionError, match=message):
        compare(first, second, CALLS, backend="eager", **options)


@pytest.mark.parametrize("options", [{}, {"zeros_for_none": True}, {"zeros_from_torch": True}])
@pytest.mark.parametrize(("other", "aspect"), [(extra_key, "result"), (zeros, "gradients")])
def test_eager_mode_is_exact_whatever_the_options(other, aspect, options):
    fails(original, other, f"eager call 0, {aspect}", **options)
    fails(other, original, f"eager call 0, {aspect}", **options)


def test_an_extra_key_in_a_compiled_result():
    fails(original, extra_key_when_compiled, "compiled call 0, result: {'extra'}")


def test_an_extra_key_in_what_was_observed():
    expected = run(original, CALLS)
    actual = replace(expected, calls=[expected.calls[0] | {"extra": None}])
    with pytest.raises(AssertionError, match="compiled call 0: {'extra'}"):
        assert_same_calls(expected, actual)


@pytest.mark.parametrize("options", [{}, {"zeros_from_torch": True}])
def test_compiled_zeros_that_torch_does_not_have(options):
    fails(original, zeros_when_compiled, "only compiled.*gets a gradient", **options)


def test_compiled_zeros_that_torch_has_too_must_be_asked_for():
    def same(x, unused):
        return zeros_when_compiled(x, unused)

    fails(zeros_when_compiled, same, "compiled call 0, gradients 1: tensor.* is not None")
    compiled = compare(zeros_when_compiled, same, CALLS, backend="eager", zeros_from_torch=True)
    assert torch.equal(compiled.calls[0]["gradients"][1], torch.zeros(2))


def test_only_zeros_may_stand_for_none():
    compare(original, zeros_when_compiled, CALLS, backend="eager", zeros_for_none=True)
    fails(original, ones_when_compiled, "compiled call 0, gradients 1", zeros_for_none=True)
