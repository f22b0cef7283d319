"""Marks the tests that meet a limit of another release of torch."""

import os

import pytest

from transpile.runtime._private import releases
from transpile.runtime._private.supported import RELEASE


def fails_before(release, reason, always=True):
    return pytest.mark.xfail(release > RELEASE, reason=reason, strict=always)


def fails_from(release, reason):
    return pytest.mark.xfail(release <= RELEASE, reason=reason, strict=True)


misses_float16_overflow = pytest.mark.skipif(
    not releases.ROUNDS_ON_THE_CPU and os.environ.get("TRANSPILE_TEST_DEVICE") != "cuda",
    reason="on the CPU, Inductor misses the overflow, so the graph keeps its breaks",
)
keeps_breaks_at_lookups = fails_before(
    (2, 13), "under Inductor, a frame in eager mode keeps its breaks if it has a CPU lookup", False
)
