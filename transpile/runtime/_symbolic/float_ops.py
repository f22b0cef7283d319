"""Operations on floats, spelled out where a compiler's short cut would differ from Python."""

from __future__ import annotations

import operator
from collections.abc import Callable

import torch

from transpile.runtime._devices.gpu_floats import mark
from transpile.runtime._private.terms import Term


def signed_sum(result: Term, a: Term, b: Term, function: Callable[..., Term]) -> Term:
    """Inductor drops `+ 0` and `- 0`, although they can turn -0.0 into 0.0."""
    is_negative = _has_minus(a) & (_has_minus(b) == (function is operator.add))
    return torch.where((result == 0) & ~is_negative, 0.0, result)


def _has_minus(a: Term) -> Term:
    """In Triton, `signbit` of a float64 misses -0.0."""
    return torch.copysign(torch.ones_like(a), a) < 0


def _divide(a: Term, b: Term) -> Term:
    return mark(a / b)


def _remainder(a: Term, b: Term) -> Term:
    rest = torch.fmod(a, b)
    return torch.copysign(torch.where(_overshoots(rest, b), rest + b, rest), b)


def _floor_divide(a: Term, b: Term) -> Term:
    """`floor(a / b)` is one too many if the quotient is rounded up to a whole number."""
    rest = torch.fmod(a, b)
    near = _divide(mark(a - rest), b)
    near = torch.where(_overshoots(rest, b), near - 1, near)
    below = torch.floor(near)
    return torch.copysign(torch.where(near - below > 0.5, below + 1, below), _divide(a, b))


def _overshoots(rest: Term, b: Term) -> Term:
    """Whether a division that rounds towards zero has rounded up."""
    return (rest != 0) & ((rest < 0) != (b < 0))


DIVISIONS = {"floordiv": _floor_divide, "mod": _remainder, "truediv": _divide}
