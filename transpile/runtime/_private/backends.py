"""Reads and changes the settings of the backend that a trace is for."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch._inductor import config, list_mode_options

from transpile.runtime._private import patches, releases, surroundings
from transpile.runtime._private.backend_chain import compile_both_under, compile_under
from transpile.runtime._private.trace import Trace


def is_inductor(trace: Trace) -> bool:
    """Itself, and not a backend that ends in it."""
    return isinstance(_backend(trace), torch._TorchCompileInductorWrapper)


def runs_graph_passes(trace: Trace) -> bool:
    return getattr(_backend(trace), "compiler_name", None) in ("transpile", "transpile_fx")


def inductor_option(trace: Trace, name: str) -> object:
    """None for a backend that does not end in Inductor."""
    backend = _backend(trace)
    if is_inductor(trace):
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


def fails_on_effects(trace: Trace) -> bool:
    """In newer releases, Inductor's lite mode cannot differentiate ordered effects."""
    if releases.LITE_MODE_TAKES_EFFECTS or not inductor_option(trace, "selective_decompose"):
        return False
    return torch.is_grad_enabled() or surroundings.grad_enabled_at_entry(trace)


def set_inductor_options(trace: Trace, **options: object) -> None:
    compile_under(trace, lambda: config.patch(options))


def keep_effect_token_inside(trace: Trace) -> None:
    """For a graph that Dynamo splits at DistributedDataParallel's buckets.

    Each part is first called for fake results, to compile the next part with. AOTAutograd leaves
    the effect token among those, so every result would move by one place.
    """
    compile_under(trace, lambda: torch._functorch.config.patch(unlift_effect_tokens=True))


def cache_apart(trace: Trace, tag: str) -> None:
    """For a change to a compilation that the keys of torch's disk caches do not cover."""
    public: Any = torch.compiler.config
    compile_both_under(trace, lambda: public.patch(cache_key_tag=f"{public.cache_key_tag} {tag}"))


def forbid_donated_buffers(trace: Trace) -> None:
    """A compiled backward that overwrites what was saved for it raises on `retain_graph=True`.

    torch's own setting would have to stay off while `backward` runs.
    """
    cache_apart(trace, "without donated buffers")
    compile_under(trace, lambda: patches.DONATED_BUFFERS.replaced(lambda *_, **__: []))


def identity(trace: Trace) -> Callable[[], object]:
    """A weak reference to what each call of `torch.compile` makes for all of its frames."""
    own = trace.output.compiler_fn
    return weakref.ref(getattr(getattr(own, "__self__", None), "backend_compile_fn", own))


def _backend(trace: Trace) -> Any:
    backend = trace.output.compiler_fn
    while inner := getattr(backend, "_torchdynamo_orig_backend", None) or getattr(
        getattr(backend, "__self__", None), "backend_compile_fn", None  # under DDP
    ):
        backend = inner
    return backend
