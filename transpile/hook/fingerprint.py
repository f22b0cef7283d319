"""Identifies the rewriter by its code, without importing it."""

from __future__ import annotations

import hashlib
import importlib.metadata
import importlib.util
from collections.abc import Iterator
from functools import cache
from pathlib import Path


@cache
def rewriter_fingerprint() -> str:
    """A digest that changes with the engine, the analyses, the rules, any plug-in, and libcst."""
    digest = hashlib.sha256(importlib.metadata.version("libcst").encode())
    # In a checkout the rules lie outside the package's directory.
    packages = {"transpile", "transpile.rules"}
    plugins = importlib.metadata.entry_points(group="transpile.rules")
    for plugin in sorted(plugins, key=lambda plugin: plugin.value):
        digest.update(repr((plugin.value, plugin.dist and plugin.dist.version)).encode())
        # A rule may lean on any module of its package.
        packages.add(plugin.module.partition(".")[0])
    for package in sorted(packages):
        for file in _sources(package):
            digest.update(hashlib.sha256(file.read_bytes()).digest())
    return digest.hexdigest()


def _sources(package: str) -> Iterator[Path]:
    spec = importlib.util.find_spec(package)
    if spec is None:
        return
    files = [Path(spec.origin)] if spec.origin else []
    for directory in spec.submodule_search_locations or ():
        files += sorted(Path(directory).rglob("*.py"))
    yield from filter(Path.is_file, files)
