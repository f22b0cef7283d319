"""The names that new code relies on, other than the runtime's."""

from __future__ import annotations

import ast
from typing import Any

from transpile.rule import Code, Reason, Site
from transpile.rule.definition import NO_TORCH


def hidden_torch(site: Site[Any]) -> str | None:
    return None if site.torch else NO_TORCH


def hidden_builtin(site: Site[Any], *names: str) -> str | None:
    for name in names:
        if site.resolve(ast.Name(name)) != name:
            return Reason(f"the builtin `{name}` is hidden here", "rename what hides it")
    return None


def is_compiling(site: Site[Any]) -> Code:
    # `is_compiling()` would also be true in other threads while one of them compiles.
    return Code("{torch}.compiler.is_dynamo_compiling()", torch=site.torch)
