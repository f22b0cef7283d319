"""The private parts of autograd's engine and of AOTAutograd that a repaired graph needs."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge
from torch.utils import checkpoint

from transpile.runtime._private.operators import NAMESPACE

_SMALL = 1 << 12

current_backward: Callable[[], int] = torch._C._current_graph_task_id
"""Tells one call of `backward` from the next."""
retains_graph: Callable[[], bool] = torch._C._autograd._get_current_graph_task_keep_graph
will_run: Callable[[Any], bool] = torch._C._will_engine_execute_node
"""Whether the current `backward` runs a node, or was asked for the gradient that enters it."""


STOP_RECOMPUTATION = checkpoint._StopRecomputationError
"""How `checkpoint` ends a repeated call, once it has all the saved tensors."""


def may_be_recomputed() -> bool:
    """Whether the tensors that this call saves go to hooks, as under `checkpoint`."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def is_in_forward_mode() -> bool:
    return bool(torch.autograd.forward_ad._current_level >= 0)


def has_chosen_inputs() -> bool:
    """Whether the current `backward` was told for which tensors, as `autograd.grad` always is."""
    return not torch.autograd._is_checkpoint_valid()


def run_backward(
    outputs: Sequence[Any], gradients: Sequence[Any], inputs: Sequence[torch.Tensor], retain: bool
) -> tuple[torch.Tensor | None, ...]:
    """`torch.autograd.grad`, without its checks in Python, which take long for many inputs."""
    return torch.autograd.Variable._execution_engine.run_backward(
        tuple(outputs), tuple(gradients), retain, False, tuple(inputs), True, False
    )


def applier(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Its `apply`, without the steps for `torch.func`, which take longer than the rest."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc,no-any-return]


def root_for(tensor: torch.Tensor) -> object:
    """What `run_backward` can start from. It keeps no large tensor alive."""
    return tensor if tensor.numel() <= _SMALL else get_gradient_edge(tensor)


def after_backward(function: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(function)


def hooks_of(tensor: torch.Tensor) -> dict[int, Any]:
    """The table that `register_hook` fills, which outlives `tensor`."""
    with tensor.register_hook(lambda _: None) as handle:
        return handle.hooks_dict_ref()  # type: ignore[no-any-return]


def saves_tensors(step: object) -> bool:
    """For a built-in node of autograd. Only then does a second `backward` through it raise."""
    is_built_in = not isinstance(step, torch.autograd.function.BackwardCFunction)
    return is_built_in and any(name.startswith("_raw_saved_") for name in dir(step))


def is_from_aot_autograd(tensor: torch.Tensor) -> bool:
    step = tensor.grad_fn
    while step is not None and not _is_compiled(step) and len(step.next_functions) == 1:
        step = step.next_functions[0][0]  # it regenerates views
    return _is_compiled(step)


def edges_of(results: Sequence[torch.Tensor], leaves: Sequence[Any]) -> list[int | None] | None:
    """If one compiled node made all `results` from `leaves`: which of them each edge leads to."""
    step = results[0].grad_fn
    if step is None or not _is_compiled(step) or any(t.grad_fn is not step for t in results):
        return None
    indices = {id(leaf): index for index, leaf in enumerate(leaves)}
    ends = [end for end, _ in step.next_functions]
    found = [indices.get(id(getattr(end, "variable", step))) for end in ends]
    return found if found.count(None) == ends.count(None) else None


def _is_compiled(step: object) -> bool:
    return hasattr(getattr(step, "_forward_cls", None), "_aot_id")


def is_watched(tensor: torch.Tensor) -> bool:
    """Whether any code would run if `backward` came to `tensor` without a gradient."""
    return bool(tensor.grad_fn or tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def active_ddp() -> Any:
    """The DistributedDataParallel that this runs under, or None."""
    return torch.nn.parallel.DistributedDataParallel._active_ddp_module


def expects_all_gradients() -> bool:
    """Whether this runs under a DistributedDataParallel that allows no unused parameter."""
    ddp = active_ddp()
    return ddp is not None and not (ddp.find_unused_parameters or ddp.static_graph)


def gradients_on() -> contextlib.AbstractContextManager[object]:
    return contextlib.nullcontext() if torch.is_grad_enabled() else torch.enable_grad()


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        ctx.set_materialize_grads(False)
        return tensor.view_as(tensor), torch.zeros((), dtype=torch.float32, device=tensor.device)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        gradient, is_closed = gradients
        if gradient is None or is_closed is None:
            return gradient
        return gradient.masked_fill(is_closed != 0, 0)


_library = torch.library.Library(NAMESPACE, "FRAGMENT")
_library.define("gate(Tensor(a) tensor) -> (Tensor(a), Tensor)", tags=torch.Tag.pt2_compliant_tag)
_library.impl("gate", _Gate.apply, "CompositeImplicitAutograd")

GATE = getattr(torch.ops, NAMESPACE).gate.default
"""Gives its operand and a switch. The operand's gradient is zero if the switch's is not.

That is how a compiled backward, whose only inputs are gradients, can be told what to leave out.
"""
