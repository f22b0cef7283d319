"""One definition of an operator: its author's functions, checked and made callable by torch."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import Any

import torch

from transpile.graph._private.versions import versions
from transpile.graph.operators.attributes import described
from transpile.graph.operators.results import Broken, Promise, checked_copy
from transpile.graph.operators.signature import RESULT, Attributes, Signature, Tensors
from transpile.graph.operators.types import dtype_name, type_of

_VERSION = 1
"""Raise this when the backward operator's name or schema changes. Disk caches hold its calls."""


class Inline:
    """A function that is traced like any other."""

    def __init__(self, name: str, function: Any) -> None:
        self.name, self.function = name, function
        self.signature = Signature(name, function, "function")


class Opaque:
    """A function that stays one node. `author` has the members of an `Operator`."""

    def __init__(self, name: str, generation: int, author: Any) -> None:
        self.name, self.generation, self.is_pure = name, generation, author.pure
        self._implementation = author.implementation
        self.signature = signature = Signature(name, author.implementation, "implementation")
        self._kernel = signature.companion(author.kernel, "kernel")
        self.backward = self.decomposition = None
        if author.backward is not None:
            self.backward = signature.companion(author.backward, "backward", is_backward=True)
        if author.decomposition is not None:
            self.decomposition = signature.companion(author.decomposition, "decomposition")
        if not isinstance(self.is_pure, bool):
            raise signature.error("set `pure` to True, or to False if it has state or effects")
        if not isinstance(author.differentiable, bool):
            raise signature.error("`differentiable` must be True or False")
        if author.differentiable and not self.backward:
            raise signature.error("give it a `backward`, or set `differentiable` to False")
        if self.backward and not author.differentiable:
            raise signature.error("it has a `backward`, but `differentiable` is False")
        if self.decomposition and not self.is_pure:
            raise signature.error("a `decomposition` would drop its effects, as `pure` is False")
        self.keeps_result = bool(self.backward and RESULT in self.backward.keywords)
        digest = hashlib.sha256(f"{signature.schema} {self.is_pure}".encode()).hexdigest()
        self.overload = f"v{digest[:6]}"
        """torch cannot safely forget an overload, so each signature has its own.

        The name is the same in every process, since saved programs hold it.
        """

    def promise(self, tensors: Tensors, attributes: Attributes) -> Promise:
        types = [None if tensor is None else type_of(tensor) for tensor in tensors]
        try:
            tree = self._kernel(types, attributes)
        except Exception as error:
            if hasattr(error, "add_note"):
                error.add_note(f"in the kernel of operator {self.name}, given {types}")
            raise
        return Promise(self.name, tree, tensors)

    def stamp(self, tensors: Tensors, promise: Promise) -> str:
        """What a traced graph assumes, for the node's last argument.

        torch's disk caches know an operator only by name and arguments. With this among them, an
        edited kernel cannot meet code that was compiled for the old one.
        """
        types = [(kind, kind.device or promise.device) for kind in promise.types]
        shared = [size for kind in promise.types for size in kind.shape]
        sharing = [next(i for i, one in enumerate(shared) if one is size) for size in shared]
        sharing = [i for i in sharing if not isinstance(shared[i], int | torch.SymInt)]
        assumed = _VERSION, types, sharing, self.generation, bool(self.backward), self.keeps_result
        digest = hashlib.sha256(repr(assumed).encode()).hexdigest()[:12]
        return f"{_dtypes(tensors)} -> {promise.outline()} #{digest}"

    def run(self, tensors: Tensors, attributes: Attributes, stamp: str) -> list[torch.Tensor]:
        promise = self.promise(tensors, attributes)
        if stamp:
            given, _, assumed = stamp.rpartition(" #")[0].partition(" -> ")
            if given == _dtypes(tensors) and assumed != promise.outline():
                raise RuntimeError(
                    f"operator {self.name}: this graph was traced when it gave {assumed}, "
                    f"but it now gives {promise.outline()}. Trace the model again"
                )
        inputs = _ReadOnlyInputs(self.signature.tensors, tensors)
        result = self._implementation(*inputs.tensors, **attributes)
        inputs.check(self.name, "implementation")
        return promise.kept_by(result, "implementation")

    def run_backward(
        self,
        incoming: Sequence[torch.Tensor],
        results: Sequence[torch.Tensor],
        needed: Sequence[bool],
        tensors: Tensors,
        attributes: Attributes,
    ) -> list[torch.Tensor]:
        """`incoming` has a gradient for each result that is not an integer or a bool."""
        assert self.backward
        promise, names = self.promise(tensors, attributes), self.signature.tensors
        given = (
            _ReadOnlyInputs(["gradient"] * len(incoming), incoming),
            _ReadOnlyInputs(names, tensors),
            _ReadOnlyInputs([RESULT] * len(results), results),
        )
        rest = iter(given[0].tensors)
        gradient = promise.rebuild([next(rest) if is_inexact(t) else None for t in promise.types])
        result = promise.rebuild(given[2].tensors) if self.keeps_result else None
        found = self.backward([gradient, *given[1].tensors], {**attributes, RESULT: result})
        for inputs in given:
            inputs.check(self.name, "backward")
        gradients = found if isinstance(found, tuple | list) else [found]
        if len(gradients) != len(names):
            raise self.signature.error(
                f"the backward must give one gradient for each of ({', '.join(names)}), "
                f"but gave {len(gradients)}"
            )
        return [
            self._gradient(name, tensor, value)
            for name, tensor, value, is_needed in zip(
                names, tensors, gradients, needed, strict=True
            )
            if is_needed and tensor is not None
        ]

    def decompose(self, tensors: Tensors, attributes: Attributes) -> list[torch.Tensor]:
        assert self.decomposition
        if not self.backward:
            tensors = [None if tensor is None else tensor.detach() for tensor in tensors]
        result = self.decomposition(tensors, attributes)
        return self.promise(tensors, attributes).kept_by(result, "decomposition")

    def _gradient(self, name: str, tensor: torch.Tensor, value: object) -> Any:
        if value is None:
            return tensor.new_zeros(tensor.shape)
        try:
            return checked_copy(value, type_of(tensor), tensor.device, {})
        except Broken as broken:
            raise self.signature.error(
                f"the backward gave {broken.found} for '{name}', which needs {broken.expected}"
            ) from None


Definition = Inline | Opaque


def is_inexact(value: Any) -> bool:
    return bool(value.dtype.is_floating_point or value.dtype.is_complex)


def check_inline_result(name: str, leaves: Sequence[object]) -> None:
    for leaf in leaves:
        if leaf is not None and not isinstance(leaf, torch.Tensor):
            raise TypeError(f"operator {name}: it must give tensors, but gave {described(leaf)}")


class _ReadOnlyInputs:
    """Tensors as an author's function gets them: contiguous, detached, and only to be read."""

    def __init__(self, names: Sequence[str], tensors: Tensors) -> None:
        self._names = names
        self.tensors = [None if one is None else one.detach().contiguous() for one in tensors]
        self._before = versions(self.tensors)

    def check(self, operator: str, role: str) -> None:
        if (after := versions(self.tensors)) != self._before:
            changes = zip(self._names, self._before, after, strict=True)
            name = next(name for name, old, new in changes if old != new)
            raise RuntimeError(f"operator {operator}: the {role} wrote to '{name}'; copy it first")


def _dtypes(tensors: Tensors) -> str:
    return ",".join("None" if one is None else dtype_name(one.dtype) for one in tensors)
