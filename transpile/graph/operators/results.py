"""Checks an operator's results against the types that its `kernel` declares."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

from transpile.graph._private import trees
from transpile.graph.operators.attributes import described
from transpile.graph.operators.signature import Tensors
from transpile.graph.operators.types import DataDependentSize, TensorType, dtype_name, type_of

_CPU = torch.device("cpu")
Sizes = dict[DataDependentSize, Any]


class Promise:
    """A pytree of types. torch sees only its tensors, as a flat list."""

    def __init__(self, operator: str, tree: Any, tensors: Tensors) -> None:
        self._operator, self._tree = operator, tree
        is_leaf = isinstance(tree, TensorType)
        self.leaves, self.spec = ([tree], trees.LEAF) if is_leaf else trees.flatten(tree)
        self.types: list[TensorType] = [leaf for leaf in self.leaves if leaf is not None]
        for index, leaf in enumerate(self.leaves):
            if leaf is not None and not isinstance(leaf, TensorType):
                raise TypeError(
                    f"operator {operator}: the kernel gave {described(leaf)} for "
                    f"{self._label(index)}, but must give a TensorType or None"
                )
        first = next((tensor for tensor in tensors if tensor is not None), None)
        self.device = _CPU if first is None else first.device

    def rebuild(self, flat: Sequence[object]) -> Any:
        if self.spec is trees.LEAF:
            return flat[0] if self.types else None
        rest = iter(flat)
        return trees.rebuilt(self.spec, (leaf and next(rest) for leaf in self.leaves))

    def outline(self) -> str:
        """The structure, dtypes and ranks."""
        leaves = (leaf and f"{dtype_name(leaf.dtype)}:{len(leaf.shape)}d" for leaf in self.leaves)
        text = ",".join(map(str, leaves))
        return text if self.spec is trees.LEAF else f"{text} in {_structure(self.spec)}"

    def empty(self, new_size: Callable[[DataDependentSize], Any]) -> list[torch.Tensor]:
        if not self.types:
            return self._filler()
        sizes: Sizes = {}
        for size in (size for kind in self.types for size in kind.shape):
            if isinstance(size, DataDependentSize) and size not in sizes:
                sizes[size] = new_size(size)
        return [
            torch.empty(
                [sizes[n] if isinstance(n, DataDependentSize) else n for n in kind.shape],
                dtype=kind.dtype,
                device=kind.device or self.device,
            )
            for kind in self.types
        ]

    def kept_by(self, result: Any, role: str) -> list[torch.Tensor]:
        """Checked copies of the tensors in `result`."""
        try:
            values = [result] if self.spec is trees.LEAF else self.spec.flatten_up_to(result)
        except ValueError as error:
            raise TypeError(
                f"operator {self._operator}: the {role}'s result is not laid out as the "
                f"kernel's, {self._tree!r}. {error}"
            ) from None
        flat, sizes = [], Sizes()
        for index, (value, kind) in enumerate(zip(values, self.leaves, strict=True)):
            if kind is None and value is None:
                continue
            try:
                flat.append(checked_copy(value, kind, self.device, sizes))
            except Broken as broken:
                raise TypeError(
                    f"operator {self._operator}: the {role} gave {broken.found} for "
                    f"{self._label(index)}, but the kernel says {broken.expected}"
                ) from None
        return flat or self._filler()

    def _filler(self) -> list[torch.Tensor]:
        """torch cannot load a saved program in which an operator gives an empty list."""
        return [torch.empty(0, dtype=torch.bool, device=self.device)]

    def _label(self, index: int) -> str:
        path = trees.paths(self._tree)[index]
        return f"result{path}" if path else "the result"


class Broken(Exception):
    def __init__(self, found: object, expected: object) -> None:
        self.found, self.expected = found, expected


def checked_copy(value: Any, kind: TensorType | None, device: torch.device, sizes: Sizes) -> Any:
    """A compiler may overwrite a result, and assumes that it is contiguous and aligned.

    Nothing shows whether memory from outside torch is also an input, another result or a buffer
    that the callee keeps. So every result is copied.
    """
    if kind is None:
        raise Broken(described(value), None)
    device = kind.device or device
    if not isinstance(value, torch.Tensor):
        copy = _from_numpy(value, kind).to(device)
    elif value.layout is not torch.strided or value.is_nested:
        raise Broken("a sparse or nested tensor", kind)
    elif not _is_on(value.device, device):
        raise Broken(f"a tensor on {value.device}", device)
    else:
        copy = value.clone(memory_format=torch.contiguous_format)
    if copy.dtype is not kind.dtype or copy.dim() != len(kind.shape):
        raise Broken(type_of(copy), kind)
    for size, expected in zip(copy.shape, kind.shape, strict=True):
        if not isinstance(expected, DataDependentSize):
            is_right = _may_hold(size == expected)
        elif not _may_hold(sizes.setdefault(expected, size) == size):
            raise Broken(type_of(copy), f"{kind}, sharing a size that is {sizes[expected]}")
        else:
            is_right = expected.at_most is None or _may_hold(size <= expected.at_most)
        if not is_right:
            raise Broken(type_of(copy), kind)
    return copy


def _from_numpy(value: Any, kind: TensorType) -> torch.Tensor:
    numpy = sys.modules.get("numpy")
    if numpy is None or not isinstance(value, numpy.ndarray | numpy.generic):
        raise Broken(described(value), kind)
    if (masks := sys.modules.get("numpy.ma")) and masks.is_masked(value):
        raise Broken("an array with masked elements", kind)
    # torch takes no scalar, read-only array, negative stride or foreign byte order as it is.
    is_plain = isinstance(value, numpy.ndarray) and value.flags.carray and value.dtype.isnative
    if not is_plain or min(value.strides, default=0) < 0:
        value = numpy.array(value, dtype=value.dtype.newbyteorder("="), order="C")
    try:
        view = torch.from_numpy(value)
    except (TypeError, ValueError):
        raise Broken(f"an array of {value.dtype}", kind) from None
    return view.clone(memory_format=torch.contiguous_format)


def _may_hold(condition: Any) -> bool:
    """A decomposition is checked on symbolic sizes, and must add no guard."""
    if isinstance(condition, bool):
        return condition
    from torch.fx.experimental.symbolic_shapes import statically_known_false

    return not statically_known_false(condition)


def _is_on(found: torch.device, expected: torch.device) -> bool:
    is_any = expected.index is None or found.index is None
    return found.type == expected.type and (is_any or found.index == expected.index)


def _structure(spec: trees.TreeSpec) -> str:
    if spec.is_leaf():
        return "*"
    keys = list(spec.context) if spec.type is dict else getattr(spec.context, "_fields", "")
    return f"{spec.type.__name__}{keys}({','.join(map(_structure, spec.children()))})"
