"""Tests a rule against the operator that it stands in for."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import torch

from transpile.closeness import Tolerance, finite_magnitudes, is_inexact, mismatch
from transpile.graph._private.trees import leaves, map_tensors
from transpile.graph.decompositions.names import Key, expand
from transpile.graph.decompositions.table import Rule
from transpile.runtime._private import device_asserts

_Arguments: TypeAlias = tuple[tuple[Any, ...], dict[str, Any]]

# Room for a rule of several steps, each of which rounds.
_RTOL = {torch.float16: 1e-2, torch.bfloat16: 6e-2, torch.float32: 1e-5, torch.float64: 1e-12}
_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int64)
_SIZES = (0.0, 1e-8, 100.0, 1e4, 1e30, math.inf)
_EXTREMES = (*(sign * size for size in _SIZES for sign in (1, -1)), math.nan)


def check_decomposition(
    operator: Key,
    rule: Rule,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    extremes: bool = True,
) -> None:
    """Raises AssertionError, which lists every way in which `rule` differs from `operator`.

    It compares results and gradients on the example, then results in other dtypes, and then with
    each floating-point tensor in turn filled with each extreme value.
    """
    overloads = expand(operator)
    if not callable(rule):
        raise TypeError(f"rule must be callable, not {type(rule).__name__}")
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple of arguments, not {type(args).__name__}")
    if any(torch.Tag.nondeterministic_seeded in each.tags for each in overloads):
        raise ValueError(f"{operator} draws random numbers, so results cannot be compared")
    function = overloads[0] if len(overloads) == 1 else overloads[0].overloadpacket
    example = tuple(args), dict(kwargs or {})
    with torch.inference_mode(False), torch.enable_grad(), device_asserts.raised_on_cpu(example):
        try:
            _run(function, example)
        except Exception as error:
            raise ValueError(f"{operator} itself rejects the example: {error}") from error
        trial = _Trial(function, rule, functools.partial(_tolerance, rtol, atol))
        faults = [f"  {case}: {fault}" for case, fault in _cases(trial, example, extremes) if fault]
    if faults:
        raise AssertionError("\n".join([f"the rule differs from {operator}:", *faults]))


def _tolerance(rtol: float | None, atol: float | None, wanted: torch.Tensor) -> tuple[float, float]:
    dtype = wanted.dtype.to_real()
    rtol = _RTOL.get(dtype, 0.0) if rtol is None else rtol
    if atol is None:
        # A fixed one would pass any result near zero, and none would fail a sum that cancels.
        sizes = finite_magnitudes(wanted)
        atol = torch.finfo(dtype).tiny + (rtol * sizes.median().item() if len(sizes) else 0)
    return rtol, atol


def _cases(trial: _Trial, example: _Arguments, extremes: bool) -> Iterator[tuple[str, str | None]]:
    if fault := trial.results(example, may_decline=False):
        yield "on the example", fault
        return
    yield "gradient", trial.gradients(example)
    floats = [x for x in leaves(example) if isinstance(x, torch.Tensor) and x.is_floating_point()]
    for dtype in _DTYPES:
        if any(tensor.dtype != dtype for tensor in floats):
            yield f"in {dtype}", trial.results(_with_floats(example, [x.to(dtype) for x in floats]))
    for at, value in itertools.product(range(len(floats)), _EXTREMES if extremes else ()):
        if torch.finfo(floats[at].dtype).max < abs(value) < math.inf:
            continue
        filled = torch.full_like(floats[at], value)
        arguments = _with_floats(example, [*floats[:at], filled, *floats[at + 1 :]])
        case = f"at {value:g}" + (f" in float tensor {at}" if len(floats) > 1 else "")
        if fault := trial.results(arguments):
            yield case, fault
        elif math.isfinite(value):
            yield f"gradient {case}", trial.gradients(arguments, finiteness_only=True)


class _Trial:
    def __init__(self, operator: Rule, rule: Rule, tolerance: Tolerance) -> None:
        self._operator, self._rule, self._tolerance = operator, rule, tolerance

    def results(self, arguments: _Arguments, may_decline: bool = True) -> str | None:
        try:
            wanted, wanted_after = _run(self._operator, arguments)
        except (RuntimeError, TypeError, ValueError):  # It does not take this dtype or value.
            return None
        try:
            got, after = _run(self._rule, arguments)
        except Exception as error:
            return f"the rule raises {error!r}"
        if got is NotImplemented:
            return None if may_decline else "the rule declines it, so nothing can be compared"
        if written := self._difference(after, wanted_after):
            return f"the arguments differ after the call: {written}"
        return self._difference(got, wanted)

    def gradients(self, arguments: _Arguments, finiteness_only: bool = False) -> str | None:
        """At an extreme, a slope may be that of either side. So only NaN and infinity count."""
        try:
            wanted, chosen = _gradients(self._operator, arguments)
        except (RuntimeError, TypeError, ValueError):  # It has no derivative here.
            return None
        try:
            got = _gradients(self._rule, arguments, chosen)[0]
        except Exception as error:
            return f"the rule raises {error!r}"
        if not got or not wanted:
            return None
        if finiteness_only:
            pairs = zip(got, wanted, strict=True)
            got = [torch.where(w.isfinite() & ~g.isfinite(), g, w) for g, w in pairs]
        return self._difference(got, wanted)

    def _difference(self, got: object, wanted: object) -> str | None:
        how = mismatch(got, wanted, self._tolerance)
        return how and f"{how.item}the rule gives {how.actual}, the operator {how.expected}"


def _run(function: Rule, arguments: _Arguments) -> tuple[Any, list[object]]:
    """The result, and the tensors among the arguments as the call left them."""
    args, kwargs = map_tensors(lambda tensor: tensor.detach().clone(), arguments)
    result = function(*args, **kwargs)
    return result, [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]


def _gradients(
    function: Rule, arguments: _Arguments, chosen: Sequence[int] | None = None
) -> tuple[list[torch.Tensor], Sequence[int]]:
    """Of a fixed random sum of the `chosen` results: by default, all that have a gradient."""
    inputs: list[torch.Tensor] = []

    def tracked(tensor: torch.Tensor) -> torch.Tensor:
        if not is_inexact(tensor):
            return tensor.clone()
        inputs.append(tensor.detach().clone().requires_grad_())
        return inputs[-1].clone()

    args, kwargs = map_tensors(tracked, arguments)
    results: list[Any] = leaves(function(*args, **kwargs))
    if chosen is None:
        chosen = [at for at, item in enumerate(results) if getattr(item, "requires_grad", False)]
    if not chosen or results[0] is NotImplemented:
        return [], chosen
    generator = torch.Generator().manual_seed(0)
    loss = torch.zeros((), device="cpu", requires_grad=True)
    for result in (results[at] for at in chosen):
        weights = torch.rand(result.shape, generator=generator, device="cpu") + 0.5
        loss = loss + (result * weights.to(result)).sum().real
    return list(torch.autograd.grad(loss, inputs, materialize_grads=True)), chosen


def _with_floats(arguments: _Arguments, floats: Sequence[torch.Tensor]) -> Any:
    remaining = iter(floats)
    return map_tensors(lambda x: next(remaining) if x.is_floating_point() else x, arguments)
