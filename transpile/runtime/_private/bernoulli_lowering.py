"""Has Inductor call `bernoulli` as a functional operator.

Its own lowering copies a tensor and then draws into the copy. On the CPU, outer loop fusion can
put the copy and its readers into one kernel with a softmax, so they run ahead of the draw.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

from transpile.runtime._private import backend_chain, backends, patches
from transpile.runtime._private.trace import Trace


def make_functional(trace: Trace) -> None:
    backends.cache_apart(trace, "functional bernoulli")
    backend_chain.compile_under(trace, _lowered_as_fallback)


@contextlib.contextmanager
def _lowered_as_fallback() -> Iterator[None]:
    operator, table = torch.ops.aten.bernoulli.p, patches.LOWERINGS.current
    own, table[operator] = table[operator], patches.LOWERINGS.target.fallback_handler(
        operator, False
    )
    try:
        yield
    finally:  # Inductor adds entries of its own meanwhile, which must stay.
        table[operator] = own
