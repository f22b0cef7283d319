"""Lets Dynamo into Python code of torch's own that it would skip."""

from __future__ import annotations

import contextlib
import os
from typing import Any

from torch._dynamo.source import AttrSource
from torch._dynamo.trace_rules import SkipResult
from torch._dynamo.variables.misc import DelayGraphBreakVariable

from transpile.runtime._private import patches
from transpile.runtime._private.trace import Trace
from transpile.runtime._private.values import Value


def traced(files: tuple[str, ...]) -> contextlib.AbstractContextManager[object]:
    """Inside, calls into the files whose paths end so are inlined. Their frames stay skipped."""
    check = patches.SKIPPED_FILE.current

    def check_file(filename: str | None, is_inlined_call: bool = False) -> Any:
        is_wanted = is_inlined_call and (filename or "").replace(os.sep, "/").endswith(files)
        return SkipResult(False, "transpile") if is_wanted else check(filename, is_inlined_call)

    return patches.SKIPPED_FILE.replaced(check_file)


def resized_by(trace: Trace, function: Value) -> Value | None:
    """The input of the graph whose `resize_` this is. Dynamo would break the graph at its call."""
    source = function.source if isinstance(function, DelayGraphBreakVariable) else None
    if not (isinstance(source, AttrSource) and source.member == "resize_"):
        return None
    return trace.output.input_source_to_var.get(source.base)
