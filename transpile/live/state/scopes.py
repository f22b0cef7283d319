"""Where a walk over a model's state stops."""

from __future__ import annotations

import sys
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from transpile.live.files import is_installed
from transpile.live.state.holders import ATOMS

# Other threads change such objects, so a rollback would do harm.
_SHARED = tuple(
    f"{package}."
    for package in (
        *("_io", "_thread", "asyncio", "concurrent", "logging", "multiprocessing", "queue"),
        *("socket", "subprocess", "threading", "typing", "weakref", "transpile"),
        *("torch._dynamo", "torch._ops", "torch.fx.graph", "torch.fx.node", "torch.utils.data"),
    )
)
_PLAIN_OBJECTS = ("Namespace", "SimpleNamespace", "UserDict", "UserList", "_local")


class Scope(NamedTuple):
    opens: Callable[[Any], bool]
    """Whether an object's attributes count."""
    owns: Callable[[str, str | None], bool]
    """Whether the globals, classes and default arguments of a module count, by name and file."""
    follows_globals: bool
    """Whether those that a function names count before it runs."""
    follows_sets: bool


def is_shared(module: str) -> bool:
    return f"{module}.".startswith(_SHARED)


def is_library(module: str) -> bool:
    package = module.partition(".")[0]
    return package in ("torch", "transpile") or package in sys.stdlib_module_names


def _can_roll_back(value: object) -> bool:
    kind = type(value)  # `isinstance` would ask a proxy for its `__class__`
    if issubclass(kind, torch.nn.Module):  # also one that is compiled
        return True
    return not (issubclass(kind, (types.ModuleType, *ATOMS)) or is_shared(str(kind.__module__)))


def _is_in_project(module: str, file: str | None) -> bool:
    return module == "__main__" or not (file is None or is_installed(file) or is_shared(module))


def _is_models_own(value: Any) -> bool:
    kind = type(value)
    if kind is types.FunctionType:
        return not is_library(str(value.__globals__.get("__name__")))
    if issubclass(kind, torch.nn.Module) or kind.__name__ in _PLAIN_OBJECTS:
        return True
    return not (issubclass(kind, torch.Tensor) or is_library(str(kind.__module__)))


PROGRAM = Scope(_can_roll_back, _is_in_project, follows_globals=True, follows_sets=False)
"""All that decides a call, an optimiser included. Two runs are compared name by name, and the
members of a set have no stable names."""

MODEL = Scope(
    _is_models_own,
    lambda module, _: not is_library(module),
    follows_globals=False,
    follows_sets=True,
)
"""What an exported program must keep. A logger's state, or a cache of torch's, is not that."""
