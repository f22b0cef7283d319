"""What passes and the lowering view may know about registered operators."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from transpile.graph._private.schemas import Overload


@dataclass(frozen=True)
class Extension:
    name: str
    """As `module.operator`."""
    is_pure: bool
    attributes: tuple[str, ...]
    decomposition: Callable[..., Any] | None
    """Takes the torch operator's own arguments, and gives its flat list of results."""


extensions: dict[object, Extension] = {}


def extension_of(target: Any) -> Extension | None:
    """`target` is any graph node's target."""
    return extensions.get(target) if isinstance(target, Overload) else None


def extension_decompositions() -> dict[Any, Callable[..., Any]]:
    found = list(extensions.items())
    return {target: entry.decomposition for target, entry in found if entry.decomposition}
