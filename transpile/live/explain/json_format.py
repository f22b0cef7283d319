"""The report as JSON. `transpile.saved_report` reads it, so no field may be removed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from transpile.live.explain.results import (
    Branch,
    Compilations,
    Explanation,
    FailedGuard,
    GraphBreak,
    RecompiledFrame,
    Timing,
)
from transpile.saved_report import FORMAT, VERSION


def document(models: Sequence[Explanation], root: str) -> dict[str, Any]:
    return {"format": FORMAT, "version": VERSION, "root": root, "models": list(map(_model, models))}


def _model(model: Explanation) -> dict[str, Any]:
    latency = model.latency
    return {
        "name": model.name,
        "backend": model.backend,
        "calls": model.calls,
        "graphs": {"before": len(model.before), "after": len(model.after)},
        "compilations": {
            "calls": model.compilations.calls,
            **{name: _compilations(side) for name, side in model.compilations.sides.items()},
        },
        "breaks": list(map(_with_place_inline, model.breaks)),
        "checks": {part: asdict(check) for part, check in model.checks.items()},
        "branches": list(map(_with_place_inline, model.branches)),
        "differences": [],  # version 1 has this field
        "latency": latency
        and {
            "before": _timing(latency.before),
            "after": _timing(latency.after),
            "rounds": latency.rounds,
            "backward": latency.backward,
        },
    }


def _compilations(side: Compilations) -> dict[str, Any]:
    frames = [
        {**_with_place_inline(frame), "guards": list(map(_with_place_inline, frame.guards))}
        for frame in side.recompiled
    ]
    return {"count": side.count, "recompiled": frames}


def _with_place_inline(
    record: GraphBreak | Branch | RecompiledFrame | FailedGuard,
) -> dict[str, Any]:
    fields = asdict(record)
    return {**fields.pop("place"), **fields}


def _timing(timing: Timing) -> dict[str, float]:
    return {f"{name}_ms": round(value, 5) for name, value in asdict(timing).items()}
