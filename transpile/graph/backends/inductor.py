"""`backend="transpile"`: the passes, then Inductor."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import inspect
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch.fx import GraphModule

from transpile.graph._private import compilers
from transpile.graph.backends.options import split
from transpile.graph.passes.defaults import DEFAULTS
from transpile.graph.pipeline import Job
from transpile.runtime._operators.audit import is_listed_as_total


def backend(
    module: GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> compilers.Compiled:
    job, settings = split(options)
    # Inductor has its own folding and freezing, and it visits the subgraphs itself.
    goal = dataclasses.replace(job.goal, freeze=False, may_add_constants=False)

    def optimise(joint: GraphModule) -> None:
        real = compilers.sources_of(joint.graph, inputs) if job.verifies else {}
        job.run(joint, goal, real, recurses=False)

    rules = job.table.materialize()
    try:
        return compilers.with_inductor(module, inputs, mode, settings, rules, optimise, _key(job))
    finally:
        inputs = ()  # Inductor keeps its settings, and so `optimise`.


def _key(job: Job) -> str | None:
    """Stands for all that decides what the passes do. None if something cannot be described."""
    if job.verifies or job.table or job.goal.protect:
        return None
    parts: list[object] = [_own_source(), job.goal.fast_math]
    for one in job.passes:
        parts += [one.name, one.version]
        if one not in DEFAULTS:
            sources = [_source_of(step) for step in (one.run, one.applies) if step]
            if one.version is None or None in sources:
                return None
            parts += sources
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _source_of(function: Any) -> object:
    """The file, and the place in it."""
    try:
        module = inspect.getmodule(function) or function
        return inspect.getsource(module), *inspect.getsourcelines(function)
    except (OSError, TypeError):
        return None


@functools.cache
def _own_source() -> str:
    files = [
        *sorted(Path(__file__).parents[1].rglob("*.py")),
        Path(inspect.getfile(is_listed_as_total)),
    ]
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()
