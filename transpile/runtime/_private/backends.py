"""The settings of the backend that a trace is for."""

from __future__ import annotations

import operator

import torch
from torch._inductor import config

from transpile.runtime._private.trace import Trace


def inductor_option(trace: Trace, name: str) -> object:
    """None for another backend."""
    backend: object = trace.output.compiler_fn
    while inner := getattr(backend, "_torchdynamo_orig_backend", None):
        backend = inner
    if not isinstance(backend, torch._TorchCompileInductorWrapper):
        return None
    return backend.config.get(name, operator.attrgetter(name)(config))
