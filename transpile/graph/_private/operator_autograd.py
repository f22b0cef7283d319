"""The autograd kernels of registered operators.

A backward is one more opaque operator. So it may call anything, and no compiled or cached graph
holds a copy of its code.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from transpile.graph.operators.definition import Opaque, is_inexact
from transpile.runtime._private.frames import never_compiled


def of_forward(forward: Any, backward: Any, served: Callable[[], Opaque]) -> Callable[..., Any]:
    @never_compiled
    def kernel(keys: Any, *args: Any) -> Sequence[torch.Tensor]:
        definition = served()
        if definition.backward:
            name, tensors = definition.name, args[: len(definition.signature.tensors)]
            if forward_ad._current_level >= 0 and any(map(_has_tangent, tensors)):
                raise NotImplementedError(f"operator {name} has no forward derivative")
            if torch.is_grad_enabled() and torch._C._any_requires_grad(*tensors):
                if torch._C._are_functorch_transforms_active():
                    raise NotImplementedError(f"operator {name} has no derivative under torch.func")
                call = definition, forward, backward, keys, args[len(tensors) :]
                return list(RegisteredOperator.apply(call, *tensors))  # type: ignore[no-untyped-call]
        return _below_autograd(forward, keys, args)

    return kernel


def refuse_second_derivative(backward: Any, name: str, library: torch.library.Library) -> None:
    """A gradient that counted as a constant would give a wrong one."""

    def refuse(*_: object) -> None:
        raise NotImplementedError(f"operator {name} has no second derivative")

    torch.library.register_autograd(backward, refuse, lib=library)


class RegisteredOperator(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Any, *tensors: Any) -> tuple[torch.Tensor, ...]:
        definition, forward, ctx.operator, keys, rest = call
        results = _below_autograd(forward, keys, (*tensors, *rest))
        ctx.generation = definition.generation
        ctx.attributes = rest[: len(definition.signature.attributes)]
        ctx.are_inexact = list(map(is_inexact, results))
        ctx.save_for_backward(*tensors, *(results if definition.keeps_result else ()))
        return tuple(results)

    @staticmethod
    @never_compiled
    def backward(ctx: Any, *gradients: Any) -> tuple[torch.Tensor | None, ...]:
        needed, saved = list(ctx.needs_input_grad[1:]), ctx.saved_tensors
        tensors, results = saved[: len(needed)], list(saved[len(needed) :])
        incoming = [one for one, is_real in zip(gradients, ctx.are_inexact, strict=True) if is_real]
        found = iter(
            ctx.operator(*tensors, *ctx.attributes, incoming, results, needed, ctx.generation)
        )
        return None, *(next(found) if is_needed else None for is_needed in needed)


def _below_autograd(target: Any, keys: Any, args: Sequence[Any]) -> Sequence[torch.Tensor]:
    with torch._C._AutoDispatchBelowAutograd():
        return target.redispatch(keys & torch._C._after_autograd_keyset, *args)  # type: ignore[no-any-return]


def _has_tangent(tensor: torch.Tensor | None) -> bool:
    return tensor is not None and forward_ad.unpack_dual(tensor).tangent is not None
