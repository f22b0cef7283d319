"""Keeps on disk what the search found for a whole model, so that the next process traces once.

That process starts as this one would after `torch.compiler.reset()`. The runtime checks every site
again, and the search goes on from there, so a stale entry costs only time.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import pickle
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from transpile import cache
from transpile.live import swaps
from transpile.live._dynamo.conversion_watch import Read
from transpile.live.breaks import Place
from transpile.live.search import Record
from transpile.live.sources import Request, Unrepairable
from transpile.live.swaps import Unit
from transpile.live.verdicts import Verdict

_THIS_PROCESS = os.urandom(8)


class _Found(NamedTuple):
    process: bytes
    requests: dict[tuple[Place, bytes], Request]
    """By a line of the function, and the digest of its file."""
    verdicts: dict[Place, Verdict]
    reads: dict[Place, Read]
    decides_ahead: bool
    captures: bool


class SearchCache:
    def __init__(self, model: object, options: dict[str, Any]) -> None:
        """`model` describes it alike in every process. A backend that is an object has no name."""
        is_named = isinstance(options.get("backend", ""), str)
        is_wanted = is_named and not torch.compiler.config.force_disable_caches
        self._slot = (model, sorted(options.items())) if is_wanted else None

    def recall(self, record: Record) -> bool:
        """Adds what it has to `record`. Returns whether the model needs torch's capture flags."""
        found = self._load()
        # Within a process, only `undo` forgets a search.
        if found is None or found.process == _THIS_PROCESS:
            return False
        with contextlib.suppress(Unrepairable):
            units = {key: swaps.unit_at(*key[0]) for key in found.requests}
            if all(_digest(unit) == digest for (_, digest), unit in units.items()):
                requests = {units[key]: request for key, request in found.requests.items()}
                record.patches.restore(requests | record.patches.snapshot())
                record.ledger.verdicts = found.verdicts | record.ledger.verdicts
                record.reads = found.reads | record.reads
                record.decides_ahead |= found.decides_ahead
                return found.captures
        return False

    def store(self, record: Record, captures: bool) -> None:
        if self._slot is None or not record.ledger.verdicts or record.ledger.places("kept"):
            return
        requests = {
            ((unit.source.file, unit.span[1]), _digest(unit)): request
            for unit, request in record.patches.snapshot().items()
        }
        no_code: Any = None  # Only the search that met a break needs its code.
        verdicts = {
            place: replace(verdict, found=replace(verdict.found, code=no_code))
            for place, verdict in record.ledger.verdicts.items()
        }
        facts = record.reads, record.decides_ahead, captures
        self._entry().store(pickle.dumps(_Found(_THIS_PROCESS, requests, verdicts, *facts)))

    def _load(self) -> _Found | None:
        payload = self._slot and self._entry().load()
        return pickle.loads(payload) if payload else None

    def _entry(self) -> cache.Entry:
        return cache.Entry("searches", self._slot, torch.__version__)


def _digest(unit: Unit) -> bytes:
    return hashlib.sha256(ascii(unit.source.text).encode()).digest()
