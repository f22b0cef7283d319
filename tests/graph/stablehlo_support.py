"""Runs many expressions as one StableHLO program, and compares each with eager mode."""

import inspect
import math
import sys

import pytest
import torch
from support.data_dependent import Calling
from torch.nn import functional

from transpile.graph import to_stablehlo
from transpile.graph.stablehlo import runner

needs_jax = pytest.mark.skipif(sys.version_info < (3, 11), reason="jax needs Python 3.11")

NAMES = {"torch": torch, "F": functional, "aten": torch.ops.aten, "math": math}
NAMES |= {"inf": math.inf, "nan": math.nan}
TOLERANCES = {torch.float16: 2e-3, torch.bfloat16: 2e-2, torch.float32: 3e-6, torch.float64: 1e-12}


def exported(function, *args, **options):
    return torch.export.export(Calling(function), args, **options)


def emitted(function, *args):
    return to_stablehlo(exported(function, *args))


def compile_quickly(monkeypatch):
    """The same program with little work from LLVM, which otherwise takes most of a test's time."""
    monkeypatch.setitem(runner._OPTIONS, "xla_backend_optimization_level", 0)


def line_of(program, mark):
    """The `file:line` of the comment `# mark` in `program`."""
    lines, first = inspect.getsourcelines(program)
    (offset,) = (at for at, line in enumerate(lines) if line.rstrip().endswith(f"# {mark}"))
    return f"{inspect.getsourcefile(program)}:{first + offset}"


def expressions(text):
    return [each.strip() for line in text.splitlines() for each in line.split(";") if each.strip()]


def accepted(sources, pool):
    """What eager mode gives for each expression that it takes with these dtypes."""
    found = {}
    for source in sources:
        try:
            found[source] = eval(source, NAMES | pool)
        except (RuntimeError, TypeError):
            continue
    return found


def differences(sources, pool, exact=False, needs_all=True):
    """The expressions whose results differ from those of eager mode."""
    expected = accepted(sources, pool)
    assert expected
    assert not needs_all or list(expected) == sources, set(sources) - set(expected)

    def everything(pool):
        return [eval(source, NAMES | pool) for source in expected]

    module, wrong = emitted(everything, pool), []
    for (source, wanted), got in zip(expected.items(), module(pool), strict=True):
        first = wanted[0] if isinstance(wanted, tuple) else wanted
        tolerance = 0 if exact else TOLERANCES.get(first.real.dtype, 0)
        try:
            torch.testing.assert_close(got, wanted, equal_nan=True, atol=tolerance, rtol=tolerance)
        except AssertionError as error:
            wrong.append(f"{source}: {' '.join(str(error).split())}")
    return wrong
