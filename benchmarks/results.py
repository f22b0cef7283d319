"""Measurements, saved one by one so that a run can resume."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any


class Results:
    def __init__(self, folder: Path, resume: bool) -> None:
        self._folder = folder
        folder.mkdir(parents=True, exist_ok=True)
        if not resume:
            for path in folder.glob("*.json"):
                path.unlink()

    def get(self, name: str, measure: Callable[..., Any], *args: object) -> Any:
        path = self._folder / f"{name}.json"
        if not path.exists():
            print(f"Measuring {name}", file=sys.stderr, flush=True)
            partial = path.with_suffix(".partial")
            partial.write_text(json.dumps(measure(*args)))
            partial.replace(path)
        return json.loads(path.read_text())
