"""The cache of results for each file. Keys hold a file's bytes, never its date.

Pickle is safe here: an entry is its user's alone, and only the code that wrote it has its key.
"""

from __future__ import annotations

import hashlib
import os
import pickle
from dataclasses import replace
from pathlib import Path

from transpile.cache import Entry
from transpile.codemod.files.source_io import contents_of
from transpile.codemod.job import Job, Outcome


def load(job: Job) -> Outcome | None:
    """What `job` gave for the bytes that its file has now. Without a `line_length` it is asking
    only whether the file would change, and `new` is then no real text."""
    old = contents_of(job.path)
    if old is None or not (payload := _entry(job, old).load()):
        return None
    notes, new, line_length, lists_skipped = pickle.loads(payload)
    if new is not None and job.line_length not in (None, line_length):
        return None
    if job.lists_skipped and not lists_skipped:
        return None
    notes = (replace(n, path=job.path) for n in notes if job.lists_skipped or not n.is_skipped)
    return Outcome(job.path, old, old if new is None else new, tuple(notes))


def store(job: Job, outcome: Outcome) -> None:
    if outcome.failed:  # It may have a passing cause, such as a lack of memory.
        return
    new = None if not outcome.changed else outcome.new if job.line_length else b""
    payload = pickle.dumps((outcome.notes, new, job.line_length, job.lists_skipped))
    _entry(job, outcome.old).store(payload)


def _entry(job: Job, contents: bytes) -> Entry:
    """Leaves out what sets `check` apart, so that `fix` can skip the files that it passed."""
    path = Path(os.path.abspath(job.path))
    options = replace(job, path=path, line_length=None, lists_skipped=False)
    return Entry("codemod", path, (options, hashlib.sha256(contents).digest()))
