"""Rebuilds a message's call stack, although the call now comes from an arm or from a graph.

Logging and warnings read that place off the stack, so the call is made through stand-in frames
that carry the file, line, function name and globals of the real ones.
"""

from __future__ import annotations

import functools
import itertools
import logging
import sys
import types
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from transpile.runtime._private import frames
from transpile.runtime._private.frames import RUNTIME_FOLDER, Place

# A wrapper such as `warning_once` may look further up than its `stacklevel` argument shows.
_SPARE_FRAMES = 2
_LEVELS: dict[object, int] = {
    logging.Logger.debug: logging.DEBUG,
    logging.Logger.info: logging.INFO,
    logging.Logger.warning: logging.WARNING,
    logging.Logger.error: logging.ERROR,
}
_WARN = warnings.warn
_RELAY = (lambda function, args, kwargs: function(*args, **kwargs)).__code__


@frames.never_compiled_alone
def is_near_arm(frame: types.FrameType | None) -> bool:
    """Whether the runtime called `frame`, or one of the next few frames above it."""
    remaining = 2 + _SPARE_FRAMES
    while remaining and frame and (frame := frame.f_back):
        if frame.f_code.co_filename.startswith(RUNTIME_FOLDER):
            return True
        remaining -= 1
    return False


@frames.never_compiled_alone
def call_from(
    stack: Iterable[Place],
    function: Callable[..., object],
    args: Sequence[object],
    kwargs: Mapping[str, object],
) -> None:
    """Calls `function` as if the stack, innermost first, were that of the original program."""
    if function is not print and not is_muted(function):
        for place in itertools.islice(_as_written(stack), _depth_seen(function, args, kwargs)):
            relay = types.FunctionType(_relay_at(*place[:3]), place.globals)
            function, args, kwargs = relay, (function, args, kwargs), {}
    function(*args, **kwargs)


@frames.never_compiled_alone
def call_from_arm(function: Callable[..., object], /, *args: Any, **kwargs: Any) -> None:
    """`call_from` the caller, for eager mode. It reads the frames directly, which is quicker."""
    frame: types.FrameType | None = sys._getframe(1)
    depth = _depth_seen(function, args, kwargs)
    while depth and frame:
        owner, above = frame, frame.f_back
        while above and above.f_code.co_filename.startswith(RUNTIME_FOLDER):
            above = above.f_back
            if above and not above.f_code.co_filename.startswith(RUNTIME_FOLDER):
                owner, above = above, above.f_back
        code = _relay_at(frame.f_code.co_filename, frame.f_lineno, owner.f_code.co_name)
        args, kwargs = (function, args, kwargs), {}
        function, frame, depth = types.FunctionType(code, frame.f_globals), above, depth - 1
    function(*args, **kwargs)


@frames.never_compiled_alone
def _depth_seen(function: Any, args: Sequence[object], kwargs: Mapping[str, object]) -> int:
    """How many frames `function` may look at."""
    level = kwargs.get("stacklevel", args[2] if function is _WARN and len(args) > 2 else 1)
    depth = level if isinstance(level, int) and level > 1 else 1
    is_standard = function is _WARN or (
        getattr(function, "__func__", None) in _LEVELS and type(function.__self__) is logging.Logger
    )
    looks_further = "stack_info" in kwargs or "skip_file_prefixes" in kwargs
    return depth if is_standard and not looks_further else depth + _SPARE_FRAMES


@functools.lru_cache(maxsize=4096)
@frames.never_compiled_alone
def _relay_at(filename: str, line: int, name: str) -> types.CodeType:
    code = _RELAY.replace(co_filename=filename, co_name=name, co_firstlineno=line)
    return frames.never_compiled_alone(types.FunctionType(code, {})).__code__


@frames.never_compiled_alone
def is_muted(function: object) -> bool:
    """A disabled `logger.debug` never looks at the stack, and should stay cheap."""
    level = _LEVELS.get(getattr(function, "__func__", None))
    return level is not None and not function.__self__.isEnabledFor(level)  # type: ignore[attr-defined]


@frames.never_compiled_alone
def _as_written(stack: Iterable[Place]) -> Iterator[Place]:
    """Drops our frames and Dynamo's. An arm keeps its line and takes the name of its function."""
    current, is_fragment = None, False
    for place in stack:
        if place.filename.startswith(RUNTIME_FOLDER):
            is_fragment = current is not None
        elif not frames.is_compiler_file(place.filename):
            if current and is_fragment:
                place = current._replace(function=place.function)
            elif current:
                yield current
            current, is_fragment = place, frames.is_resumed(place.function)
    if current:
        yield current
