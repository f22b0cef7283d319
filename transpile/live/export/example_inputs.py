"""De-aliases example inputs: export reads only one of two arguments that are one tensor."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch.export import ShapesCollection

from transpile.graph._private import trees
from transpile.live.state.scopes import MODEL
from transpile.live.state.walk import Walk


def dealiased(
    model: torch.nn.Module,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any] | None,
    options: dict[str, Any],
) -> tuple[tuple[Any, ...], Mapping[str, Any] | None, dict[str, Any]]:
    """Each tensor becomes a new object, as the model may also know it as a global.

    One that an earlier argument or the model holds too gets its own memory, so it can be written.
    """
    seen = set(map(id, Walk([("self", model)], MODEL).tensors.values()))

    def twin(tensor: torch.Tensor) -> torch.Tensor:
        is_shared = id(tensor) in seen
        seen.add(id(tensor))
        with torch.set_grad_enabled(not tensor.is_leaf):
            new = tensor.clone() if is_shared or not tensor.is_leaf else tensor.detach()
        if tensor.requires_grad:
            new.requires_grad_()
        vars(new).update(vars(tensor) | vars(new))  # such as the marks of dynamic axes
        return new

    shapes: Any = options.get("dynamic_shapes")
    if isinstance(shapes, ShapesCollection):  # it too goes by identity
        resolve: Any = shapes.dynamic_shapes
        options = options | {"dynamic_shapes": resolve(model, args, kwargs)}
    args, kwargs = trees.map_tensors(twin, (args, kwargs))
    return args, kwargs, options
