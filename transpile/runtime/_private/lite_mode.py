"""Recognises Inductor's lite mode, where newer releases cannot differentiate ordered effects."""

from __future__ import annotations

import torch

from transpile.runtime._private import backends, releases, surroundings
from transpile.runtime._private.trace import Trace


def would_fail_on_effects(trace: Trace) -> bool:
    if releases.LITE_MODE_TAKES_EFFECTS:
        return False
    is_lite = backends.inductor_option(trace, "selective_decompose")
    return bool(is_lite) and (torch.is_grad_enabled() or surroundings.grad_enabled_at_entry(trace))
