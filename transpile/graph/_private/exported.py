"""What lowering needs of an exported program's pytrees, symbols and higher-order operators."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree


def flat_arguments(in_spec: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """Raises ValueError unless the arguments are laid out as those that were exported."""
    return list(in_spec.flatten_up_to((args, kwargs)))


def rebuilt(spec: Any, leaves: Sequence[Any]) -> Any:
    return pytree.tree_unflatten(leaves, spec)


def call_specs(program: ExportedProgram) -> tuple[Any, Any]:
    return program.call_spec.in_spec, program.call_spec.out_spec


def expression_of(size: torch.SymInt) -> Any:
    """A sympy expression, or None for the ragged size of a nested tensor."""
    return getattr(size.node, "expr", None)


def bounds_of(size: torch.SymInt) -> tuple[int | None, int | None]:
    bounds = size.node.shape_env.bound_sympy(size.node.expr)
    lower, upper = (int(end) if end.is_Integer else None for end in (bounds.lower, bounds.upper))
    return lower, upper


def higher_order_name(target: object) -> str | None:
    return target.name() if isinstance(target, torch._ops.HigherOrderOperator) else None
