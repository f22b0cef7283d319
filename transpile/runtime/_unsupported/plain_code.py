"""Turns all the substitutions on for a trace."""

from __future__ import annotations

from transpile.runtime._private.trace import Trace
from transpile.runtime._unsupported import gradient_flags, legacy_tensors


def begin(trace: Trace) -> None:
    if trace.is_first("plain code"):
        gradient_flags.begin(trace)
        legacy_tensors.begin(trace)
