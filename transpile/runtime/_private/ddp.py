"""Keeps effects working where Dynamo splits a graph at DistributedDataParallel's buckets."""

from __future__ import annotations

import torch
from torch._functorch import config

from transpile.runtime._private import hooks
from transpile.runtime._private.trace import Trace


def allow_split_with_effects(trace: Trace) -> None:
    """Each part of a split graph is first called for fake results, to compile the next part with.

    AOTAutograd leaves the effect token among those, so every result moves by one place. With the
    setting that Inductor uses, the token stays inside the graph.
    """
    is_under_ddp = torch.nn.parallel.DistributedDataParallel._get_active_ddp_module() is not None
    if is_under_ddp:
        hooks.around_backend(trace, lambda: config.patch(unlift_effect_tokens=True))
