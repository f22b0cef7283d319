"""How an opt-in rule asks whether its code is being compiled."""

from __future__ import annotations

from typing import Any

from transpile.rule import Code, Reason, Site

from ._plain import torch_name


def is_compiling(site: Site[Any]) -> Code:
    # `is_compiling()` would also be true in other threads while one of them compiles.
    return Code("{torch}.compiler.is_dynamo_compiling()", torch=torch_name(site))


def can_ask(site: Site[Any]) -> str | None:
    if torch_name(site):
        return None
    return Reason("the name `torch` is not available here", "add `import torch` to the module")
