"""The names that new code relies on, other than the runtime's."""

from __future__ import annotations

import ast
from typing import Any

from transpile.rule import Code, Reason, Site


def torch_name(site: Site[Any]) -> str:
    scope = site._facts.scope
    return next((name for name in scope.module.torch_names if not scope.binds(name)), "")


def hidden_torch(site: Site[Any]) -> str | None:
    if torch_name(site):
        return None
    return Reason("the name `torch` is not available here", "add `import torch` to the module")


def hidden_builtin(site: Site[Any], *names: str) -> str | None:
    for name in names:
        if site.resolve(ast.Name(name)) != name:
            return Reason(f"the builtin `{name}` is hidden here", "rename what hides it")
    return None


def is_compiling(site: Site[Any]) -> Code:
    # `is_compiling()` would also be true in other threads while one of them compiles.
    return Code("{torch}.compiler.is_dynamo_compiling()", torch=torch_name(site))
