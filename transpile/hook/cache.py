"""Keeps rewritten modules between runs, apart from Python's own .pyc files.

An entry is a digest of key and payload, followed by the payload. One comparison thus rejects both
a stale entry and a damaged one, before `marshal` sees it. Every fault is a miss.
"""

from __future__ import annotations

import hashlib
import importlib.util
import marshal
import os
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from types import CodeType

import platformdirs

from transpile.hook.fingerprint import rewriter_fingerprint

_DIGEST_SIZE = hashlib.sha256().digest_size


class Entry:
    """The cache's place for one source file. It holds code, or None for "nothing to rewrite"."""

    def __init__(self, path: str, source: bytes, options: object) -> None:
        # An edit overwrites the file's old entry, so the cache does not grow with each save.
        slot = (path, sys.prefix, sys.implementation.cache_tag, sys.flags.optimize)
        self._name = hashlib.sha256(ascii(slot).encode()).hexdigest()
        interpreter = (sys.version, importlib.util.MAGIC_NUMBER)
        key = (slot, interpreter, options, rewriter_fingerprint(), hashlib.sha256(source).digest())
        self._key = ascii(key).encode()

    def load(self) -> CodeType | None:
        """The stored value. Raises KeyError if there is none."""
        with suppress(OSError, RuntimeError), open(_directory() / self._name, "rb") as file:
            if _is_private(os.fstat(file.fileno())):
                digest, payload = file.read(_DIGEST_SIZE), file.read()
                if digest == self._digest(payload):
                    code: CodeType | None = marshal.loads(payload)
                    return code
        raise KeyError(self._name)

    def store(self, code: CodeType | None) -> None:
        payload = marshal.dumps(code)
        with suppress(OSError, RuntimeError):
            directory = _directory()
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            descriptor, temporary = tempfile.mkstemp(dir=directory, suffix=".tmp")
            try:
                with open(descriptor, "wb") as file:
                    file.write(self._digest(payload) + payload)
                os.replace(temporary, directory / self._name)
            except BaseException:
                os.unlink(temporary)
                raise

    def _digest(self, payload: bytes) -> bytes:
        return hashlib.sha256(self._key + payload).digest()


def _directory() -> Path:
    """Raises RuntimeError for a user without a home."""
    root = os.environ.get("TRANSPILE_CACHE_DIR") or platformdirs.user_cache_dir("transpile", False)
    return Path(root).expanduser() / "modules"


def _is_private(status: os.stat_result) -> bool:
    """An entry is code that will run, so nobody else may have been able to write it."""
    if sys.platform == "win32":
        return True  # The access list of the user's profile does this job.
    return status.st_uid == os.geteuid() and not status.st_mode & 0o022
