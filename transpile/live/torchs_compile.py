"""Calls torch's own `torch.compile`, also where that name has been given to ours."""

from __future__ import annotations

import inspect
from typing import Any

import torch

from transpile.hook import torch_patch

_AT_IMPORT = torch.compile


def torchs_compile(model: Any = None, **options: Any) -> Any:
    with torch_patch.bypassed() as depth:
        if depth > 1:
            raise RuntimeError(
                "torch.compile has been replaced by a function that calls transpile.compile, "
                "which needs the original. Call transpile.patch_torch() instead"
            )
        return (_AT_IMPORT if depth else torch.compile)(model, **options)


def unwrapped_compile(model: Any, **options: Any) -> Any:
    """Also without what a framework has wrapped around it."""
    original = inspect.unwrap(_AT_IMPORT)
    return (original if original.__module__ == "torch" else torchs_compile)(model, **options)
