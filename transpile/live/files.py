"""Whose code a source file holds: the user's, an installed package's, or torch's internals."""

from __future__ import annotations

import functools
import os
import re
import sysconfig
from pathlib import Path

import torch

TORCH = os.path.join(os.path.dirname(torch.__file__), "")
TRANSPILE = os.path.join(os.path.dirname(os.path.dirname(__file__)), "")

_TORCH_INTERNALS = re.compile(r"_|(autograd|export|fx|utils|overrides)\b|nn.modules.module\.py")
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))


@functools.lru_cache(maxsize=4096)
def is_internal(file: str) -> bool:
    """Whether it is machinery around a model. torch's layers and functions count as the model."""
    if file.startswith(TORCH):
        return bool(_TORCH_INTERNALS.match(file, len(TORCH)))
    return file.startswith(TRANSPILE) or is_standard(file)


def is_standard(file: str) -> bool:
    """Whether it is of Python's standard library."""
    return file.startswith("<frozen ") or installed_in(file) == _STANDARD_LIBRARY


def is_users_code(file: str) -> bool:
    """Whether it is the program's or a library's: not torch's, Python's or ours."""
    return not (is_internal(file) or file.startswith(TORCH))


def is_installed(file: str) -> bool:
    """Whether it belongs to Python or to an installed package."""
    return file.startswith("<frozen ") or installed_in(file) is not None


@functools.lru_cache(maxsize=4096)
def package_of(file: str) -> str:
    """The installed package that holds it. Empty for the program's own code, and for Python's."""
    home = installed_in(file) if file else None
    if home is None or home == _STANDARD_LIBRARY:
        return ""
    return Path(os.path.abspath(file)).relative_to(home).parts[0].removesuffix(".py")


@functools.lru_cache(maxsize=4096)
def installed_in(file: str) -> Path | None:
    for folder in Path(os.path.abspath(file)).parents:
        if folder.name in ("site-packages", "dist-packages") or folder == _STANDARD_LIBRARY:
            return folder
    return None
