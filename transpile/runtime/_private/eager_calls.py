"""Has one call of a frame run in eager mode, and leaves the frame's graphs as they are."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from torch._C._dynamo import eval_frame
from torch._dynamo import exc

from transpile.runtime._private import patches
from transpile.runtime._private.trace import Trace

_ACTION = eval_frame._FrameAction


class Wanted(exc.RestartAnalysis):
    """Ends the trace. Nothing on its way takes this kind of exception for a graph break."""


def allow(trace: Trace, observe: Callable[[Callable[[], None]], None]) -> None:
    """Lets `Wanted` be raised from now on.

    Dynamo then goes on skipping what the frame calls. `observe` is given what ends that.
    """
    output, code = trace.output, trace.output.root_tx.f_code
    as_before = eval_frame._FrameExecStrategy(_ACTION.DEFAULT, _ACTION.DEFAULT)

    def leave_frame(pop: Callable[[], Any]) -> Any:
        is_root = output._current_tx[-1] is output.root_tx
        try:
            frame = pop()
            if not (is_root and isinstance(error := sys.exc_info()[1], Wanted)):
                return frame
            output.mark_bytecode_tracing_stop()
            reason = error.restart_reason
        except Wanted as raised:
            reason = raised.restart_reason
        observe(functools.partial(eval_frame.set_code_exec_strategy, code, as_before))
        try:
            exc.unimplemented(
                gb_type="transpile runs this call eagerly",
                context="",
                explanation=str(reason),
                hints=[],
            )
        except exc.Unsupported as skip:
            skip.frame_exec_strategy = eval_frame._FrameExecStrategy(_ACTION.DEFAULT, _ACTION.SKIP)
            raise skip from None

    patches.LEAVE_FRAME.wrap(output, leave_frame)
