"""What passes and the lowering view may know about registered operators."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch._ops import OpOverload
    from torch.fx import Node


@dataclass(frozen=True)
class Extension:
    name: str
    """As `module.operator`."""
    is_pure: bool
    attributes: Callable[[Node], dict[str, object]]
    """A node's attributes by name, defaults included. One that is a traced size is a `Node`."""
    decomposition: Callable[..., Any] | None
    """Takes the torch operator's own arguments, and gives its flat list of results."""


_extensions: dict[OpOverload, Extension] = {}


def record(target: OpOverload, extension: Extension) -> None:
    _extensions[target] = extension


def extension_of(target: Any) -> Extension | None:
    """`target` is any graph node's target."""
    try:
        return _extensions.get(target)
    except TypeError:  # A callable object need not be hashable.
        return None


def extension_decompositions() -> dict[OpOverload, Callable[..., Any]]:
    found = list(_extensions.items())
    return {target: entry.decomposition for target, entry in found if entry.decomposition}
