"""Finds the model's line on a stack that also holds torch's frames and ours."""

from __future__ import annotations

import re
import sys
import traceback
import types
from collections.abc import Iterable

from torch.fx import Node

from transpile.live.breaks import Place
from transpile.live.files import is_internal, is_users_code
from transpile.runtime._private import nodes
from transpile.runtime._refusal import ExportRefusal

_Stack = Iterable[tuple[types.FrameType, int]]
_FRAME = re.compile(r'File "(.+)", line (\d+)')


def is_of_model(frame: types.FrameType) -> bool:
    file = frame.f_code.co_filename
    is_generated = file.startswith("<eval_with_key") or "__name__" not in frame.f_globals
    is_algebra = str(frame.f_globals.get("__name__")).startswith("sympy.")
    return is_users_code(file) and not (is_generated or is_algebra)


def running() -> Place | None:
    """The line that non-strict export is running. None while Dynamo traces."""
    return next(iter(all_running()), None)


def all_running() -> list[Place]:
    """With its callers."""
    return _inside_export(traceback.walk_stack(sys._getframe(1)))


def refusal(reason: str, advice: str) -> ExportRefusal:
    return ExportRefusal(*(running() or ("the model", 0)), reason, advice)


def of_error(error: BaseException) -> Place | None:
    """The line that non-strict export was running when it raised `error`."""
    return next(iter(all_of(error)), None)


def all_of(error: BaseException) -> list[Place]:
    return _inside_export(reversed(list(traceback.walk_tb(error.__traceback__))))


def of_node(node: Node) -> Place | None:
    """The write that ends a site has no line of its own, but the arm before it has."""
    for source in sorted(nodes.ancestors([node]), reverse=True):
        for file, line in reversed(_FRAME.findall(source.stack_trace or "")):
            if not is_internal(file) and not file.startswith("<eval_with_key"):
                return file, int(line)
    return None


def _inside_export(stack: _Stack) -> list[Place]:
    places: list[Place] = []
    for frame, line in stack:
        module = frame.f_globals.get("__name__")
        if module == "torch._dynamo.convert_frame":
            break
        if module == "torch.export._trace":
            return places
        if is_of_model(frame):
            places.append((frame.f_code.co_filename, line))
    return []
