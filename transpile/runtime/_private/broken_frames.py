"""The frames that are running at a site, and what Dynamo would have made of each at a break."""

from __future__ import annotations

import inspect
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch.utils import _device

from transpile.runtime._private.frames import RUNTIME_FOLDER
from transpile.runtime._private.surroundings import handlers
from transpile.runtime._private.trace import Trace

DEFAULT_DEVICE_FILE = _device.__file__
"""Under `set_default_device`, each call of torch goes through a frame in this file."""


class BrokenFrame(NamedTuple):
    """A function that was running at a site."""

    file: str
    lines: range
    is_eager: bool
    """Whether Dynamo would have given up on it, as it does for a break in a loop."""
    lines_under_except: frozenset[int]

    def holds(self, file: str, line: int) -> bool:
        return file == self.file and line in self.lines


def around(
    trace: Trace, known: Mapping[types.CodeType, BrokenFrame]
) -> Iterator[tuple[types.CodeType, BrokenFrame]]:
    """The frames around a site, where they tell more than is `known`."""
    is_lost = trace.loses_frame
    for tx in trace.frames():
        code, earlier = tx.f_code, known.get(tx.f_code)
        if code.co_filename.startswith(RUNTIME_FOLDER):
            continue
        is_eager, is_lost = is_lost or _cannot_resume(tx), False
        if earlier is None or (is_eager and not earlier.is_eager):
            lines = [line for _, _, line in code.co_lines() if line]
            span = range(min(lines), max(lines) + 1)
            yield code, BrokenFrame(code.co_filename, span, is_eager, _lines_under_except(tx))


def _cannot_resume(tx: Any) -> bool:
    if tx.active_generic_context_managers or any(handlers(tx)):
        return True
    if not all(block.can_restore() for block in tx.block_stack):
        return True
    for instruction in tx.instructions[tx.instruction_pointer :]:
        if instruction.opname in ("RETURN_CONST", "RETURN_VALUE"):
            break
        if instruction.target and tx.indexof[instruction.target] < tx.instruction_pointer:
            return True
    return bool(tx.f_code.co_flags & inspect.CO_GENERATOR)


def _lines_under_except(tx: Any) -> frozenset[int]:
    if sys.version_info < (3, 11):
        has_try = any(instruction.opname == "SETUP_FINALLY" for instruction in tx.instructions)
        return frozenset(line for _, _, line in tx.f_code.co_lines() if line and has_try)
    caught = (one for one in tx.instructions if one.positions and "except" in handlers(tx, one))
    return frozenset(instruction.positions.lineno for instruction in caught)
