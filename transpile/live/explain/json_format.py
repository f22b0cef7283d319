"""The report as JSON. `transpile.saved_report` reads it, so no field may be removed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from transpile.live.explain.results import Branch, Explanation, GraphBreak, Timing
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


def _with_place_inline(record: GraphBreak | Branch) -> dict[str, Any]:
    fields = asdict(record)
    return {**fields.pop("place"), **fields}


def _timing(timing: Timing) -> dict[str, float]:
    return {f"{name}_ms": round(value, 5) for name, value in asdict(timing).items()}
