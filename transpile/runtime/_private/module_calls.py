"""The frames of `nn.Module.__call__`, which Dynamo leaves out for a module without hooks."""

from __future__ import annotations

import functools
import itertools
import sys
import types

import torch
from torch._dynamo.variables import UnspecializedNNModuleVariable

from transpile.runtime._private import surroundings
from transpile.runtime._private.frames import Place, stack_from
from transpile.runtime._private.trace import Trace

_TRACES_A_CALL = UnspecializedNNModuleVariable.call_function.__code__


def stack(trace: Trace) -> list[Place]:
    """The frames that are being traced, innermost first, as eager mode would have them."""
    callers, places = _callers_of_forward(), []
    for tx, place in zip(trace.frames(), surroundings.stack(trace), strict=True):
        places += [*_skipped(), place] if id(tx) in callers else [place]
    return places


def _callers_of_forward() -> set[int]:
    """Only Dynamo's own stack tells `layer(x)` from `layer.forward(x)`."""
    found = set()
    frame: types.FrameType | None = sys._getframe()
    while frame:
        if frame.f_code is _TRACES_A_CALL and frame.f_locals.get("name") == "forward":
            found.add(id(frame.f_locals["tx"]))
        frame = frame.f_back
    return found


class _Witness(torch.nn.Module):
    def forward(self) -> list[Place]:
        above = stack_from(sys._getframe(1))
        return list(itertools.takewhile(lambda place: place.globals is not globals(), above))


@functools.cache
def _skipped() -> list[Place]:
    return _Witness()()  # type: ignore[no-any-return]
