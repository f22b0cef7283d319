"""The plain values that an operator may take beside its tensors."""

from __future__ import annotations

import collections.abc
import numbers
import types
import typing
from dataclasses import dataclass, replace
from typing import Any

import torch

KINDS = "bool, int, float, str, torch.dtype or torch.device, or a sequence of the first four"

_SCHEMA_NAMES: dict[Any, str] = {
    bool: "bool",
    int: "SymInt",
    float: "float",
    str: "str",
    torch.dtype: "ScalarType",
    torch.device: "Device",
}
_IN_SEQUENCES = (bool, int, float, str)
_INT64 = range(-(2**63), 2**63)


class Mismatch(Exception):
    """Says what was given instead."""


@dataclass(frozen=True)
class AttributeType:
    item: type
    is_sequence: bool = False
    is_optional: bool = False

    @property
    def schema(self) -> str:
        return _SCHEMA_NAMES[self.item] + "[]" * self.is_sequence + "?" * self.is_optional

    def __str__(self) -> str:
        text = f"a sequence of {self.item.__name__}" if self.is_sequence else self.item.__name__
        return f"{text} or None" if self.is_optional else text

    def convert(self, value: object) -> Any:
        if value is None and self.is_optional:
            return None
        if not self.is_sequence:
            return _convert(self.item, value)
        if not isinstance(value, list | tuple):
            raise Mismatch(described(value))
        try:
            return tuple(_convert(self.item, one) for one in value)
        except Mismatch as mismatch:
            raise Mismatch(f"one that holds {mismatch}") from None


def from_annotation(annotation: Any) -> AttributeType | None:
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType):
        others = [part for part in parts if part is not type(None)]
        inner = from_annotation(others[0]) if len(others) == 1 else None
        return inner and replace(inner, is_optional=True)
    if origin in (list, tuple, collections.abc.Sequence):
        return _sequence_of({part for part in parts if part is not ...})
    is_plain = isinstance(annotation, type) and annotation in _SCHEMA_NAMES
    return AttributeType(annotation) if is_plain else None


def from_default(default: object) -> AttributeType | None:
    if isinstance(default, list | tuple):
        return _sequence_of(set(map(type, default)))
    return from_annotation(type(default))


def described(value: object) -> str:
    if isinstance(value, torch.Tensor):
        return "a tensor"
    return "None" if value is None else type(value).__name__


def _sequence_of(items: set[Any]) -> AttributeType | None:
    is_plain = len(items) == 1 and items <= set(_IN_SEQUENCES)
    return AttributeType(items.pop(), is_sequence=True) if is_plain else None


def _convert(kind: type, value: Any) -> Any:
    if type(value).__module__ == "numpy" and getattr(value, "shape", None) == ():
        value = value.item()  # Dynamo turns a NumPy scalar into such an array.
    if kind is int and isinstance(value, torch.SymInt):
        return value
    if kind is int and isinstance(value, numbers.Integral) and not isinstance(value, bool):
        if int(value) not in _INT64:
            raise Mismatch("a number beyond 64 bits")
        return int(value)
    if type(value) is kind:
        return value
    # These conversions fix a symbolic value, with a guard.
    if kind is bool and isinstance(value, torch.SymBool):
        return bool(value)
    is_number = isinstance(value, numbers.Real | torch.SymInt | torch.SymFloat)
    if kind is float and is_number and not isinstance(value, bool):
        return float(value)
    if kind is torch.device and isinstance(value, str):
        try:
            return torch.device(value)
        except RuntimeError:
            raise Mismatch(repr(value)) from None
    raise Mismatch(described(value))
