"""What of NumPy, SciPy and Python's `random` has no effect but on a random generator."""

from __future__ import annotations

import functools
import inspect
import re
import sys
import types
from typing import Any

from transpile.runtime._prologue.draws import is_generator

_PACKAGE = re.compile(
    r"numpy(\.(_?core|fft|lib|linalg|polynomial)\b.*)?"
    r"|scipy\.(cluster|fft|integrate|interpolate|linalg|ndimage|optimize|signal|sparse|spatial"
    r"|special|stats)\b.*"
)
_HAS_EFFECTS = re.compile(
    r"(load|save|set|show|get|print|err)(?!diff|xor).*|.*(file|txt|regex|memmap|[Ss]ource).*"
    r"|datetime64|info|test|as_strided|add_.*"
)
_NO_DRAWS = "get_state", "getstate", "set_state", "setstate", "spawn"
_GLOBAL_NAMES = "ranf", "sample", "seed"
_SEEDS = {"random_state", "rng", "seed"}


def is_array(value: object) -> bool:
    """An array or a scalar of NumPy."""
    numpy = sys.modules.get("numpy")
    return bool(numpy and (type(value) is numpy.ndarray or isinstance(value, numpy.generic)))


def is_harmless(value: Any) -> bool:
    """Whether it is such a library's function or class, which only computes or draws."""
    if drawn_from(value):
        return True
    if not _PACKAGE.fullmatch(home := _home_of(value)) or "qmc" in home:
        return False
    if inspect.ismethod(value) or not callable(value):  # Any other object may have state.
        return hasattr(getattr(value, "__self__", value), "rvs") or "index_tricks" in home
    return not _HAS_EFFECTS.fullmatch(getattr(value, "__name__", ""))


def is_scipys(value: Any) -> bool:
    if type(value).__name__ == "ufunc":  # It may not say where it is from.
        return getattr(sys.modules.get("scipy.special"), value.__name__, None) is value
    return _home_of(value).startswith("scipy.") and is_harmless(value)


def drawn_from(function: Any) -> Any:
    """The generator of which it is a method, as `random.choice` and `numpy.random.rand` are."""
    owner, name = getattr(function, "__self__", None), getattr(function, "__name__", "")
    if is_generator(owner):
        return None if name in _NO_DRAWS else owner
    is_global = name in _GLOBAL_NAMES and _home_of(function).startswith("numpy.random")
    return _numpys_own() if is_global else None


def generator_of(value: Any) -> Any:
    """What a harmless value may draw from, unless it is given another generator."""
    if is_generator(value):
        return value
    if not _home_of(value).startswith("scipy."):
        return drawn_from(value)
    if is_generator(own := getattr(getattr(value, "__self__", value), "random_state", None)):
        return own
    return _numpys_own() if inspect.isfunction(value) and _takes_seed(value) else None


@functools.lru_cache
def _takes_seed(function: types.FunctionType) -> bool:
    return bool(_SEEDS.intersection(inspect.signature(function).parameters))


def _numpys_own() -> Any:
    return sys.modules["numpy.random"].rand.__self__


def _home_of(value: object) -> str:
    if is_array(value) or isinstance(value, types.ModuleType):
        return ""
    return str(getattr(value, "__module__", None) or type(value).__module__)
