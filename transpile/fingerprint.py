"""Identifies the rewriter by its code, without importing it."""

from __future__ import annotations

import hashlib
import importlib.util
import os
import sys
from collections.abc import Iterator
from functools import cache

from transpile import distributions

# The versions of these show in the rewritten text.
_LIBRARIES = ("black-", "libcst-")


@cache
def rewriter_fingerprint() -> str:
    """A digest that changes with transpile, any rule plug-in, libcst, black and Python."""
    names = (os.path.basename(path).lower() for path in distributions.metadata_directories())
    libraries = [name for name in names if name.startswith(_LIBRARIES)]
    digest = hashlib.sha256(ascii((sys.version, importlib.util.MAGIC_NUMBER, libraries)).encode())
    # In a checkout the rules lie outside the package's directory.
    packages = {"transpile", "transpile.rules"}
    for plugin in sorted(distributions.entry_points("transpile.rules"), key=lambda p: p.value):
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
