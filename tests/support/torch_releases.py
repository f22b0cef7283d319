"""Marks the tests that an older torch fails without transpile too."""

import os

import pytest

from transpile.runtime._private import releases
from transpile.runtime._private.supported import RELEASE


def fails_before(release, reason):
    return pytest.mark.xfail(release > RELEASE, reason=reason, strict=True)


misses_float16_overflow = pytest.mark.skipif(
    not releases.ROUNDS_ON_THE_CPU and os.environ.get("TRANSPILE_TEST_DEVICE") != "cuda",
    reason="on the CPU, Inductor misses the overflow, so the graph keeps its breaks",
)
