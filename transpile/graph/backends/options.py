"""What `torch.compile(options=...)` tells a backend."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from transpile.graph.pipeline import Job, Pipeline


def split(options: Mapping[str, Any] | None) -> tuple[Job, dict[str, Any]]:
    """The pipeline's job, and the other options."""
    rest = dict(options or {})
    pipeline = rest.pop("pipeline", None)
    if not isinstance(pipeline, Pipeline | None):
        raise TypeError(f"the option `pipeline` must be a Pipeline, not {pipeline!r}")
    for name in rest.keys() & {"decompositions", "fast_math", "freeze", "protect", "verify"}:
        raise ValueError(
            f"`{name}` is a setting of the pipeline: {{'pipeline': Pipeline({name}=...)}}"
        )
    return Job(pipeline or Pipeline()), rest
