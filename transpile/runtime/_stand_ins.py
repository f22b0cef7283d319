"""Values that a graph cannot hold, and the tensors that carry them through it.

Dynamo is shown a stand-in: a node whose fake value is a number, or a tensor with an unknown count
of rows. Each operation on a stand-in is rewritten as one on its carrier, so no stand-in ever runs.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from transpile.runtime._private import nodes, values
from transpile.runtime._private.breaks import Site
from transpile.runtime._private.terms import Operation, Term, is_term
from transpile.runtime._private.values import Value

Sites = frozenset[Site]
"""Where a value comes from. These get their breaks back if something cannot be done with it."""

DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}


@dataclass(frozen=True, eq=False)
class Number:
    """A Python number, in a 0-d tensor of the dtype that `DTYPES` gives, or of float32."""

    carrier: Term
    sites: Sites = frozenset()
    bits: int = 1
    """For an int: its magnitude is below two to this power."""
    estimate: Term | None = None
    """For an int that may not fit into 64 bits, where `carrier` wraps: its value in float64."""
    may_be_int: bool = False
    """For a float that, on some calls, Python would have as an int."""
    tensor_dtype: torch.dtype | None = None
    """For a value that, on some calls, is a 0-d tensor of this dtype, and may have gradients."""
    is_rounded: bool = False
    """For a float in float32: whether the carrier may only hold the nearest float32."""

    @property
    def is_narrow(self) -> bool:
        """Whether it is a float in a float32 carrier, for a device without float64."""
        return bool(self.carrier.example.dtype == torch.float32)

    @property
    def kind(self) -> type:
        dtype = self.carrier.example.dtype
        return float if dtype.is_floating_point else bool if dtype == torch.bool else int

    @property
    def has_one_type(self) -> bool:
        return not self.may_be_int and self.tensor_dtype is None

    def stand_in(self) -> Operation:
        return _stand_in(self, lambda _: nodes.new_symbol(self.kind))


@dataclass(frozen=True, eq=False)
class Mask:
    """A choice of rows."""

    source: Term
    """The mask as the program made it."""
    version: int
    flat: Term
    size: Any
    """The symbol for how many rows are chosen."""
    sites: Sites
    is_dense: bool
    """Whether the user accepts heavy work on the rows that are not chosen."""


@dataclass(frozen=True, eq=False)
class _Chosen:
    carrier: Term
    mask: Mask
    sites: Sites
    axis: int = 0
    """The dimension of `carrier` along which the mask chooses."""

    def sizes(self, tensor: torch.Tensor, count: Any) -> list[Any]:
        """The shape of `tensor`, were it to have `count` rows."""
        return [*tensor.shape[: self.axis], count, *tensor.shape[self.axis + 1 :]]


class Rows(_Chosen):
    """The chosen rows of a tensor, or of each in a tuple. The others hold nothing of meaning."""

    def stand_in(self) -> Operation:
        def example(carrier: Any) -> Any:
            if isinstance(carrier, tuple | list):
                return type(carrier)([example(item) for item in carrier])
            chosen = torch.empty(self.mask.size, dtype=torch.int64, device=carrier.device)
            return carrier.index_select(self.axis, chosen)

        return _stand_in(self, example)

    def filled(self, value: Any) -> Term:
        """The carrier, with `value` in the rows that are not chosen."""
        example = self.carrier.example
        chosen = self.mask.flat.to(example.device)[(..., *[None] * (example.dim() - self.axis - 1))]
        is_flag = example.dtype == torch.bool and not is_term(value)
        return torch.where(chosen, self.carrier, bool(value) if is_flag else value)


class Shape(_Chosen):
    """The shape of some rows."""

    def stand_in(self) -> Operation:
        return _stand_in(self, lambda carrier: torch.Size(self.sizes(carrier, self.mask.size)))


@dataclass(frozen=True, eq=False)
class OptionalTensor:
    """A tensor on the calls where `is_tensor`. On the others `default`, which `carrier` holds."""

    carrier: Term
    is_tensor: Term
    default: Any
    """A number, or None for which the carrier holds 0."""
    sites: Sites = frozenset()

    def stand_in(self) -> Operation:
        """One that torch can run, and that gives the carrier itself."""
        alias = _Alias("to")
        alias.optional = self
        return Operation.call(alias, self.carrier, self.carrier.example.dtype)


class _Alias(str):
    optional: OptionalTensor


def optional_at(source: Any) -> Any:
    """The optional tensor that a node or a term stands in for; else None."""
    target = getattr(source.node if is_term(source) else source, "target", None)
    return target.optional if isinstance(target, _Alias) else None


def optional_in(value: Value) -> Any:
    return optional_at(values.node_of(value)) if values.is_made_tensor(value) else None


Carried = Number | Rows | Shape


def _stand_in(carried: Carried, example: Callable[[Any], Any]) -> Operation:
    def stand_in(carrier: Any) -> Any:
        return example(carrier)

    vars(stand_in)["carried"] = carried
    return Operation.call(stand_in, carried.carrier)


def carried_by(source: Any) -> Any:
    """What a node or a term stands in for; else None."""
    node = source.node if is_term(source) else source
    target = node.target if isinstance(node, Node) else None
    return getattr(target, "__dict__", {}).get("carried")


def example_of(term: Term, number: int = 1) -> Any:
    """Its fake value for a replay, with `number` in place of a traced number."""
    carried = carried_by(term)
    return carried.kind(number) if isinstance(carried, Number) else term.example


def carried_in(value: Value) -> Any:
    """What a traced value stands in for; else None."""
    is_node = values.is_symbol(value) or values.is_tensor(value)
    return carried_by(values.node_of(value)) if is_node else None


def sites_of(operation: Operation) -> Sites:
    found = filter(None, map(carried_by, operation.terms))
    return frozenset().union(*(carried.sites for carried in found))
