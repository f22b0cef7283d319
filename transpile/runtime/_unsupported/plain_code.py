"""Turns all the substitutions on for a trace."""

from __future__ import annotations

from transpile.runtime._private.trace import Trace
from transpile.runtime._unsupported import (
    array_copies,
    ctc_losses,
    cudnn_flags,
    empty_tensors,
    gradient_flags,
    inner_gradients,
    legacy_tensors,
    masked_stores,
    new_modules,
    observers,
    packed_sequences,
    recurrent_layers,
    repeated_arguments,
    scipy_calls,
)


def begin(trace: Trace) -> None:
    if trace.is_first("plain code"):
        gradient_flags.begin(trace)
        legacy_tensors.begin(trace)
        empty_tensors.begin(trace)
        masked_stores.begin(trace)
        array_copies.begin(trace)
        new_modules.begin(trace)
        ctc_losses.begin(trace)
        scipy_calls.begin(trace)
        cudnn_flags.begin(trace)
        observers.begin(trace)
        packed_sequences.begin(trace)
        recurrent_layers.begin(trace)
        repeated_arguments.begin(trace)
        inner_gradients.begin(trace)
