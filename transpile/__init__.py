"""Repairs torch.compile graph breaks by rewriting Python source.

PYTEST_DONT_REWRITE: pytest otherwise warns when this package, a plug-in, is imported before it.
"""

from __future__ import annotations

import importlib

# Not from `typing`, which under `python -m transpile` could be a file in the working directory.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from transpile import graph as graph
    from transpile.engine import rewrite
    from transpile.findings import Finding, Result, RewriteError
    from transpile.hook.finder import install, patch_torch
    from transpile.live.compiled import compile as compile
    from transpile.live.compiled import undo as undo
    from transpile.live.explain.api import explain as explain
    from transpile.live.export.api import export as export

# `import *` must neither need torch nor hide the builtin `compile`.
__all__ = ["Finding", "Result", "RewriteError", "install", "patch_torch", "rewrite"]

# Rewritten code imports this package, and must not pay for the rewriter.
_HOMES = {
    "Finding": "transpile.findings",
    "Result": "transpile.findings",
    "RewriteError": "transpile.findings",
    "compile": "transpile.live.compiled",
    "explain": "transpile.live.explain.api",
    "export": "transpile.live.export.api",
    "install": "transpile.hook.finder",
    "patch_torch": "transpile.hook.finder",
    "rewrite": "transpile.engine",
    "undo": "transpile.live.compiled",
}

if not TYPE_CHECKING:  # A visible __getattr__ would hide misspelt names from type checkers.

    def __getattr__(name: str) -> object:
        if name == "graph":
            return importlib.import_module("transpile.graph")
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_HOMES[name]), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *_HOMES})
