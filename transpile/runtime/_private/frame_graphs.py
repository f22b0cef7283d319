"""The graphs that Dynamo keeps for the frame that is being traced."""

from __future__ import annotations

import types
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch._C._dynamo import eval_frame
from torch._dynamo import convert_frame
from torch._dynamo.guards import DeletedGuardManagerWrapper

from transpile.runtime._private import releases, surroundings
from transpile.runtime._private.frames import RUNTIME_PACKAGE
from transpile.runtime._private.trace import Trace

UNCOUNTED: dict[str, Any] = {"<uncounted>": weakref.ref(Trace)}
"""The limit counts the graphs for the frame's own objects, by identity. This is none of them."""


def state(trace: Trace) -> dict[str, Any]:
    """Lasts as long as the graphs of the frame do."""
    kept = trace.output.frame_state
    return {} if kept is None else kept.setdefault(RUNTIME_PACKAGE, {})


def code_of(trace: Trace) -> types.CodeType:
    return trace.output.root_tx.f_code  # type: ignore[no-any-return]


def is_known(code: types.CodeType) -> bool:
    """Whether Dynamo has met a frame since it was last reset."""
    return code in convert_frame.input_codes


def is_last_compilation(trace: Trace) -> bool:
    """Whether Dynamo would leave the frame uncompiled, rather than compile it once more."""
    compile_id = trace.output.dynamo_compile_id
    earlier = compile_id.frame_compile_id if compile_id else None
    return bool(earlier == torch.compiler.config.recompile_limit - 1 + len(uncounted(trace)))


def uncounted(trace: Trace) -> set[object]:
    """The ids of the frame's compilations that do not count towards the recompile limit."""
    return state(trace).setdefault("uncounted", set())  # type: ignore[no-any-return]


def discarder(trace: Trace, gives_back: bool = False) -> Callable[[], None]:
    """Gives a function after which Dynamo no longer uses the graph that is being traced.

    With `gives_back`, it then no longer counts towards the recompile limit either.
    """
    code, compile_id = weakref.ref(code_of(trace)), trace.output.dynamo_compile_id
    exempt = uncounted(trace)

    def discard() -> None:
        alive = code()
        for entry in eval_frame._debug_get_cache_entry_list(alive) if alive else ():
            if entry.compile_id == compile_id:
                deleted = DeletedGuardManagerWrapper("transpile withdrew its repairs")
                if gives_back:
                    deleted.id_matched_objs = dict(UNCOUNTED)
                if releases.invalidate(entry, deleted) and gives_back:
                    exempt.add(compile_id)

    return discard


def withdrawer(trace: Trace, in_grad_mode_only: bool = False) -> Callable[[str], None]:
    """Gives a function that discards the graph, and leaves the reason for the next `failure`."""
    kept, discard = state(trace), discarder(trace)

    def withdraw(reason: str) -> None:
        kept["backward failure" if in_grad_mode_only else "failure"] = reason
        discard()

    return (lambda _: None) if surroundings.break_is_fatal(trace) else withdraw


def failure(trace: Trace) -> str | None:
    """Why an earlier graph of this frame was withdrawn, if that holds for this one too."""
    kept, has_backward = state(trace), surroundings.grad_enabled_at_entry(trace)
    return kept.get("failure") or (kept.get("backward failure") if has_backward else None)
