"""Turns hooks on at the start of a frame's next traces, ahead of any call of the runtime."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch._dynamo.symbolic_convert import InstructionTranslator

from transpile.runtime._private import patches
from transpile.runtime._private.trace import Trace


def arrange(trace: Trace, begin: Callable[[Trace], None]) -> bool:
    """`begin` is called before each call that Dynamo then traces. False if that is so already."""
    log = trace.tx.speculation_log  # Dynamo keeps it when it traces a frame again.
    if patches.SPECULATE.attribute in vars(log):
        return False

    def speculate(go_on: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        begin(Trace(InstructionTranslator.current_tx(), is_site=False))
        return go_on(*args, **kwargs)

    patches.SPECULATE.wrap(log, speculate)
    return True
