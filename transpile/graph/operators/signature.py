"""An operator's parameters: tensors by position, then attributes by keyword."""

from __future__ import annotations

import contextlib
import inspect
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from inspect import Parameter
from typing import Any

import torch

from transpile.graph.operators import attributes
from transpile.graph.operators.attributes import AttributeType, Mismatch, described
from transpile.runtime._private.frames import never_compiled

Tensors = Sequence[torch.Tensor | None]
Attributes = Mapping[str, Any]

RESULT = "result"
"""The keyword by which a backward asks for the operator's result."""


@dataclass(frozen=True)
class Companion:
    """A kernel, backward or decomposition. It gets only the keywords that it names."""

    function: Callable[..., Any]
    keywords: tuple[str, ...]

    def __call__(self, positional: Sequence[object], known: Attributes) -> Any:
        return self.function(*positional, **{name: known[name] for name in self.keywords})


class Signature:
    def __init__(self, operator: str, function: Callable[..., Any], role: str) -> None:
        self.operator = operator
        self.tensors: list[str] = []
        self.attributes: dict[str, AttributeType] = {}
        self._defaults: dict[str, Any] = {}
        for parameter in self._parameters(function, role):
            name = parameter.name
            if name.startswith("_") or not name.isascii() or name == RESULT:
                rule = f"names are ASCII, do not start with '_', and are not '{RESULT}'"
                raise self.error(f"rename parameter '{name}': {rule}")
            annotation = _evaluated(parameter.annotation, function)
            if parameter.kind is Parameter.KEYWORD_ONLY:
                self._add_attribute(name, annotation, parameter.default)
            else:
                self._add_tensor(name, annotation, parameter.default)
        self.names = [*self.tensors, *self.attributes]

    @property
    def schema(self) -> list[str]:
        """For torch. It has no defaults, so that a graph records every value."""
        tensors = (f"Tensor{'?' * (name in self._defaults)} {name}" for name in self.tensors)
        return [*tensors, *(f"{kind.schema} {name}" for name, kind in self.attributes.items())]

    def error(self, text: str) -> TypeError:
        return TypeError(f"operator {self.operator}: {text}")

    @never_compiled
    def bind(self, args: Sequence[Any], kwargs: Attributes) -> tuple[Tensors, Attributes]:
        if len(args) > len(self.names):
            expected = f"at most {len(self.names)} ({', '.join(self.names)})"
            raise self.error(f"got {len(args)} arguments, but takes {expected}")
        given = dict(zip(self.names, args, strict=False))
        for name in kwargs:
            if name in given:
                raise self.error(f"got two values for '{name}'")
            if name not in self.names:
                known = ", ".join(self.attributes) or "none"
                raise self.error(f"has no attribute '{name}'; it has {known}")
        values = {**self._defaults, **given, **kwargs}
        if len(values) < len(self.names):
            missing = next(name for name in self.names if name not in values)
            raise self.error(f"'{missing}' is missing")
        tensors = [self._tensor(name, values[name]) for name in self.tensors]
        return tensors, {name: self._attribute(name, values[name]) for name in self.attributes}

    def split(self, values: Sequence[Any]) -> tuple[Tensors, Attributes]:
        """For arguments that come from torch, which has checked them."""
        count = len(self.tensors)
        plain = (tuple(one) if isinstance(one, list) else one for one in values[count:])
        return values[:count], dict(zip(self.attributes, plain, strict=False))

    def companion(self, function: Any, role: str, *, is_backward: bool = False) -> Companion:
        parameters = self._parameters(function, role)
        expected = ["gradient"] * is_backward + self.tensors
        first, rest = parameters[: len(expected)], parameters[len(expected) :]
        if sum(one.kind is not Parameter.KEYWORD_ONLY for one in first) < len(expected):
            raise self.error(f"the {role} must take ({', '.join(expected)}) by position")
        known = {*self.attributes, *[RESULT] * is_backward}
        for one in rest:
            is_known = one.name in known and one.kind is not Parameter.POSITIONAL_ONLY
            if not is_known and one.default is Parameter.empty:
                raise self.error(
                    f"the {role} takes '{one.name}' after ({', '.join(expected)}), "
                    "but the operator has no such attribute"
                )
        return Companion(function, tuple(one.name for one in rest if one.name in known))

    def _parameters(self, function: Any, role: str) -> list[Parameter]:
        if not callable(function):
            raise self.error(f"the {role} must be a function, not {described(function)}")
        try:
            parameters = list(inspect.signature(function).parameters.values())
        except ValueError:
            raise self.error(f"the {role} has no signature; call it from a `def`") from None
        for one in parameters:
            if one.kind in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD):
                raise self.error(f"the {role} takes '{one}', but must name each parameter")
        return parameters

    def _add_tensor(self, name: str, annotation: Any, default: object) -> None:
        if attributes.from_annotation(annotation) or not (
            default is None or default is Parameter.empty
        ):
            raise self.error(f"'{name}' is not a tensor, so it must be keyword-only: put `*` first")
        if typing.get_origin(annotation) and not _is_optional_tensor(annotation):
            raise self.error(f"'{name}' must be one tensor, not {annotation}")
        self.tensors.append(name)
        if default is None or _is_optional_tensor(annotation):
            self._defaults[name] = None

    def _add_attribute(self, name: str, annotation: Any, default: object) -> None:
        if annotation is not Parameter.empty:
            kind = attributes.from_annotation(annotation)
            problem = f"is annotated as {getattr(annotation, '__name__', annotation)}"
        else:
            kind, problem = attributes.from_default(default), "needs an annotation"
            if isinstance(default, torch.Tensor):
                problem = "defaults to a tensor"
        if kind is None:
            raise self.error(
                f"attribute '{name}' {problem}. Tensors are positional, "
                f"and an attribute is a {attributes.KINDS}"
            )
        is_optional = kind.is_optional or default is None
        self.attributes[name] = AttributeType(kind.item, kind.is_sequence, is_optional)
        if default is not Parameter.empty:
            self._defaults[name] = self._attribute(name, default)

    def _tensor(self, name: str, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            if value is None and name in self._defaults:
                return None
            raise self.error(f"'{name}' must be a tensor, not {described(value)}")
        if value.layout is not torch.strided or value.is_nested:
            raise self.error(f"'{name}' must be a dense tensor, not a sparse or nested one")
        return value

    def _attribute(self, name: str, value: object) -> Any:
        kind = self.attributes[name]
        try:
            return kind.convert(value)
        except Mismatch as found:
            raise self.error(f"attribute '{name}' must be {kind}, not {found}") from None


def _evaluated(annotation: Any, function: Callable[..., Any]) -> Any:
    """One at a time, since a tensor's annotation may exist only for type checkers."""
    if isinstance(annotation, str):
        with contextlib.suppress(Exception):
            return eval(annotation, getattr(inspect.unwrap(function), "__globals__", {}))
    return annotation


def _is_optional_tensor(annotation: Any) -> bool:
    return set(typing.get_args(annotation)) == {torch.Tensor, type(None)}
