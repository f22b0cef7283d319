"""The disk cache of the import hook and the codemod.

An entry is a digest of key and payload, followed by the payload. One comparison thus rejects both
a stale entry and a damaged one, before anything decodes it. Every fault is a miss.
"""

from __future__ import annotations

import hashlib
import importlib.util
import os
import re
import stat
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import cache

_DIGEST_SIZE = hashlib.sha256().digest_size
_DAY = 24 * 60 * 60
_DAYS_KEPT = 30
_OWN_NAME = r"[0-9a-f]{64}(\.\w+\.tmp)?"
# A link or a pipe is no entry, and opening a pipe would wait for ever.
_FLAGS = sum(getattr(os, name, 0) for name in ("O_NOFOLLOW", "O_NONBLOCK"))


class Entry:
    """One place in the cache. `slot` and `key` are values that `ascii` shows in full.

    A new key overwrites the old one in the same slot, so the cache does not grow with each edit.
    """

    def __init__(self, section: str, slot: object, key: object) -> None:
        slot = (slot, sys.prefix, sys.implementation.cache_tag)
        self._section = section
        self._name = hashlib.sha256(ascii(slot).encode()).hexdigest()
        self._key = hashlib.sha256(ascii((slot, key, rewriter_fingerprint())).encode()).digest()

    def load(self) -> bytes | None:
        """The payload that was stored under this key, if it is whole."""
        with suppress(OSError, RuntimeError):
            path = os.path.join(_directory(self._section), self._name)
            with open(path, "rb", opener=_open_privately) as file:
                if _is_private(os.fstat(file.fileno())):
                    digest, payload = file.read(_DIGEST_SIZE), file.read()
                    if digest == self._digest(payload):
                        return payload
        return None

    def store(self, payload: bytes) -> None:
        with suppress(OSError, RuntimeError):
            directory = _directory(self._section)
            for level in (os.path.dirname(directory), directory):  # The mode is only for the last.
                os.makedirs(level, mode=0o700, exist_ok=True)
            _prune(directory)
            path = os.path.join(directory, self._name)
            temporary = f"{path}.{os.urandom(6).hex()}.tmp"
            try:
                with open(temporary, "xb", opener=_open_privately) as file:
                    file.write(self._digest(payload) + payload)
                os.replace(temporary, path)
            except BaseException:
                with suppress(OSError):
                    os.unlink(temporary)
                raise

    def _digest(self, payload: bytes) -> bytes:
        return hashlib.sha256(self._key + payload).digest()


@cache
def rewriter_fingerprint() -> str:
    """A digest that changes with transpile, any rule plug-in, libcst, black and Python."""
    from importlib.metadata import entry_points, version  # A hook may never need the cache.

    versions = sys.version, importlib.util.MAGIC_NUMBER, version("black"), version("libcst")
    digest = hashlib.sha256(ascii(versions).encode())
    # In a checkout the rules lie outside the package's directory.
    packages = {"transpile", "transpile.rules"}
    for plugin in sorted(entry_points(group="transpile.rules"), key=lambda entry: entry.value):
        digest.update(ascii((plugin.value, plugin.dist and plugin.dist.version)).encode())
        # A rule may lean on any module of its package.
        packages.add(plugin.module.partition(".")[0])
    for package in sorted(packages):
        for path in filter(os.path.isfile, _sources(package)):
            with open(path, "rb") as file:
                digest.update(hashlib.sha256(file.read()).digest())
    return digest.hexdigest()


def _sources(package: str) -> Iterator[str]:
    spec = importlib.util.find_spec(package)
    if spec is None:
        return
    if spec.origin:
        yield spec.origin
    for top in spec.submodule_search_locations or ():
        for directory, inner, names in os.walk(top):
            inner[:] = sorted(set(inner) - {"__pycache__"})
            yield from (os.path.join(directory, n) for n in sorted(names) if n.endswith(".py"))


def _directory(section: str) -> str:
    """Raises RuntimeError for a user without a home."""
    root = os.path.expanduser(os.environ.get("TRANSPILE_CACHE_DIR") or _users_directory())
    if root.startswith("~"):
        raise RuntimeError("no home directory")
    return os.path.join(root, section)


def _users_directory() -> str:
    import platformdirs

    return platformdirs.user_cache_dir("transpile", False)


def _open_privately(path: str, flags: int) -> int:
    return os.open(path, flags | _FLAGS, 0o600)


def _is_private(status: os.stat_result) -> bool:
    """An entry is code that will run, so nobody else may have been able to write it."""
    if sys.platform == "win32":
        return True  # The access list of the user's profile does this job.
    is_own = status.st_uid == os.geteuid() and not status.st_mode & 0o022
    return is_own and stat.S_ISREG(status.st_mode)


@cache
def _prune(directory: str) -> None:
    """Drops entries that have long been unused. A marker file limits this to once a day."""
    now = time.time()
    marker = f"{directory}.pruned"
    with suppress(OSError):
        if now - os.lstat(marker).st_mtime < _DAY:
            return
        os.unlink(marker)
    with suppress(OSError):
        open(marker, "xb", opener=_open_privately).close()
        for entry in list(os.scandir(directory)):
            status = entry.stat(follow_symlinks=False)
            is_unused = now - max(status.st_atime, status.st_mtime) > _DAYS_KEPT * _DAY
            if is_unused and re.fullmatch(_OWN_NAME, entry.name):
                os.unlink(entry.path)
