"""Recognises Inductor's lite mode, where newer releases cannot differentiate ordered effects."""

from __future__ import annotations

import torch
from torch._inductor import config

from transpile.runtime._private import releases, surroundings
from transpile.runtime._private.trace import Trace


def would_fail_on_effects(trace: Trace) -> bool:
    if releases.LITE_MODE_TAKES_EFFECTS:
        return False
    backend: object = trace.output.compiler_fn
    while inner := getattr(backend, "_torchdynamo_orig_backend", None):
        backend = inner
    if not isinstance(backend, torch._TorchCompileInductorWrapper):
        return False
    is_lite = backend.config.get("selective_decompose", config.selective_decompose)
    return bool(is_lite) and (torch.is_grad_enabled() or surroundings.grad_enabled_at_entry(trace))
