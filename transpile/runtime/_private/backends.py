"""The settings of the backend that a trace is for."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch._inductor import config, list_mode_options

from transpile.runtime._private.trace import Trace


def inductor_option(trace: Trace, name: str) -> object:
    """None for a backend that does not end in Inductor."""
    backend = _backend(trace)
    if isinstance(backend, torch._TorchCompileInductorWrapper):
        options = backend.config
    elif getattr(backend, "compiler_name", None) == "transpile":
        of_mode = list_mode_options(backend.kwargs.get("mode", "default"))
        options = of_mode | backend.kwargs.get("options", {})
    else:
        return None
    return options.get(name, operator.attrgetter(name)(config))


def uses_cuda_graphs(trace: Trace) -> bool:
    if (option := inductor_option(trace, "triton.cudagraphs")) is not None:
        return bool(option)
    name = getattr(_backend(trace), "compiler_name", None)
    return name == "cudagraphs" or config.triton.cudagraphs


def _backend(trace: Trace) -> Any:
    backend = trace.output.compiler_fn
    while inner := getattr(backend, "_torchdynamo_orig_backend", None) or getattr(
        getattr(backend, "__self__", None), "backend_compile_fn", None  # under DDP
    ):
        backend = inner
    return backend
