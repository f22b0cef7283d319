"""Atomic writes of a user's files, which keep a file's owner, permissions and links to it."""

from __future__ import annotations

import os
import stat
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path


def write_atomically(path: Path, data: bytes, last_check: Callable[[], None] | None = None) -> None:
    """`last_check` runs just before the rename, and may raise to leave the file as it is."""
    target = Path(os.path.realpath(path))
    temporary, exists = target.with_name(f".transpile-{os.urandom(8).hex()}"), target.exists()
    mode = 0o600 if exists else 0o666  # The old file may be private.
    try:
        with open(temporary, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if exists:
            _copy_permissions(target, temporary)
        if last_check:
            last_check()
        os.replace(temporary, target)
    finally:
        with suppress(OSError):
            os.unlink(temporary)


def _copy_permissions(old: Path, new: Path) -> None:
    status = old.stat()
    if hasattr(os, "chown"):
        for owner in (status.st_uid, -1):  # Only root can keep the owner; others, the group.
            with suppress(OSError):
                os.chown(new, owner, status.st_gid)
                break
    # The access list is an extended attribute. Without it, the group would get the list's mask.
    if sys.platform == "linux":
        with suppress(OSError):  # The list that new files inherit from the directory.
            os.removexattr(new, "system.posix_acl_access")
        with suppress(OSError):
            for name in os.listxattr(old):
                with suppress(OSError):
                    os.setxattr(new, name, os.getxattr(old, name))
    os.chmod(new, stat.S_IMODE(status.st_mode))
