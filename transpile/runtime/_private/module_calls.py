"""The frames of `nn.Module.__call__`, which Dynamo leaves out for a module without hooks."""

from __future__ import annotations

import functools
import itertools
import sys
import traceback

import torch
from torch._dynamo.variables import UnspecializedNNModuleVariable

from transpile.runtime._private import surroundings
from transpile.runtime._private.frames import Place, stack_from
from transpile.runtime._private.trace import TRACES_A_FRAME, Trace

_TRACES_A_CALL = UnspecializedNNModuleVariable.call_function.__code__
_FULL_CALLS = ("__call__", "_call_impl", "_wrapped_call_impl")


def stack(trace: Trace) -> list[Place]:
    """The frames that are being traced, innermost first, as eager mode would have them."""
    places, callee = [], ""
    for place, calls_module in zip(surroundings.stack(trace), _calling_modules(), strict=False):
        is_skipped = calls_module and callee not in _FULL_CALLS
        places += [*_skipped(), place] if is_skipped else [place]
        callee = place.function
    return places


def _calling_modules() -> list[bool]:
    """For each traced frame. Only the real stack tells `layer(x)` from `layer.forward(x)`."""
    running = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe()))
    steps = [None, *(code for code in running if code is TRACES_A_FRAME or code is _TRACES_A_CALL)]
    pairs = itertools.pairwise(steps)
    return [inner is _TRACES_A_CALL for inner, outer in pairs if outer is TRACES_A_FRAME]


class _Witness(torch.nn.Module):
    def forward(self) -> list[Place]:
        above = stack_from(sys._getframe(1))
        return list(itertools.takewhile(lambda place: place.globals is not globals(), above))


@functools.cache
def _skipped() -> list[Place]:
    return _Witness()()  # type: ignore[no-any-return]
