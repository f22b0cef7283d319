"""The private parts of autograd's engine and of AOTAutograd that a joined graph needs."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar
from unittest import mock

import torch
from torch._C._dynamo import eval_frame
from torch._functorch._aot_autograd import graph_compile
from torch.autograd.graph import _engine_run_backward

from transpile.runtime._private.operators import NAMESPACE

_F = TypeVar("_F", bound=Callable[..., Any])
_SKIP = eval_frame._FrameAction.SKIP

current_backward: Callable[[], int] = torch._C._current_graph_task_id
"""Tells one call of `backward` from the next."""
retains_graph: Callable[[], bool] = torch._C._autograd._get_current_graph_task_keep_graph
will_run: Callable[[Any], bool] = torch._C._will_engine_execute_node
"""Whether the current `backward` runs a node, or was asked for the gradient that enters it."""


def uncompiled(function: _F) -> _F:
    """A compiled training step calls `backward`, and Dynamo would compile the frames under it."""
    strategy = eval_frame._FrameExecStrategy(_SKIP, _SKIP)
    eval_frame.set_code_exec_strategy(function.__code__, strategy)
    return function


def run_backward(
    outputs: Sequence[Any], gradients: Sequence[Any], inputs: Sequence[torch.Tensor], retain: bool
) -> tuple[torch.Tensor | None, ...]:
    """`torch.autograd.grad`, without its checks in Python, which take long for many inputs."""
    return _engine_run_backward(
        tuple(outputs), tuple(gradients), retain, False, tuple(inputs), True, accumulate_grad=False
    )


def after_backward(function: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(function)


def hooks_of(tensor: torch.Tensor) -> dict[int, Any]:
    """The table that `register_hook` fills, which outlives `tensor`."""
    tensor._backward_hooks = collections.OrderedDict()
    tensor.grad_fn._register_hook_dict(tensor)  # type: ignore[union-attr]
    return tensor._backward_hooks


def saves_tensors(step: object) -> bool:
    """For a built-in node of autograd. Only then does a second `backward` through it raise."""
    is_built_in = not isinstance(step, torch.autograd.function.BackwardCFunction)
    return is_built_in and any(name.startswith("_raw_saved_") for name in dir(step))


def is_from_aot_autograd(tensor: torch.Tensor) -> bool:
    steps = [tensor.grad_fn]
    while steps[-1] is not None and len(steps[-1].next_functions) == 1:  # it regenerates views
        steps.append(steps[-1].next_functions[0][0])
    return any(hasattr(getattr(step, "_forward_cls", None), "_aot_id") for step in steps)


@contextlib.contextmanager
def without_donated_buffers() -> Iterator[None]:
    """A compiled backward that overwrites what was saved for it raises on `retain_graph=True`.

    torch's own setting would have to stay off while `backward` runs.
    """
    tag = f"{torch.compiler.config.cache_key_tag} without donated buffers"
    with (
        torch.compiler.config.patch(cache_key_tag=tag),  # type: ignore[attr-defined]
        mock.patch.object(graph_compile, "collect_bw_donated_buffer_idxs", lambda *_: []),
    ):
        yield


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
