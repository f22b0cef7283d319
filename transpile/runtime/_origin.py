"""Keeps a message's place of origin, although the call now comes from an arm or from a graph.

Logging and warnings read that place off the stack, so the call is made through stand-in frames
that carry the file, line, function name and globals of the real ones.
"""

from __future__ import annotations

import itertools
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from transpile.runtime._private import frames
from transpile.runtime._private.frames import Place

# A wrapper such as `warning_once` may look further up than its `stacklevel` argument shows.
_SPARE_FRAMES = 2
_RELAY = (lambda function, args, kwargs: function(*args, **kwargs)).__code__


@frames.never_compiled_alone
def is_near_arm(frame: types.FrameType | None) -> bool:
    """Whether the runtime called `frame`, or one of the next few frames above it."""
    for _ in range(2 + _SPARE_FRAMES):
        frame = frame and frame.f_back
        if frame and frame.f_code.co_filename.startswith(frames.RUNTIME_FOLDER):
            return True
    return False


@frames.never_compiled_alone
def call_from(
    stack: Iterable[Place],
    function: Callable[..., object],
    args: Sequence[object],
    kwargs: Mapping[str, object],
) -> None:
    """Calls `function` as if the stack, innermost first, were that of the original program."""
    level = kwargs.get("stacklevel", args[2] if _is_warn(function) and len(args) > 2 else 1)
    depth = (level if isinstance(level, int) else 1) + _SPARE_FRAMES
    for place in itertools.islice(_as_written(stack), max(depth, 1)):
        code = _RELAY.replace(
            co_filename=place.filename, co_name=place.function, co_firstlineno=place.line
        )
        relay = frames.never_compiled_alone(types.FunctionType(code, place.globals))
        function, args, kwargs = relay, (function, args, kwargs), {}
    function(*args, **kwargs)


@frames.never_compiled_alone
def _is_warn(function: object) -> bool:
    return isinstance(function, types.BuiltinFunctionType) and function.__name__ == "warn"


@frames.never_compiled_alone
def _as_written(stack: Iterable[Place]) -> Iterator[Place]:
    """Drops our frames and Dynamo's. An arm keeps its line and takes the name of its function."""
    current, is_fragment = None, False
    for place in stack:
        if place.filename.startswith(frames.RUNTIME_FOLDER):
            is_fragment = current is not None
        elif not frames.is_compiler_file(place.filename):
            if current and is_fragment:
                place = current._replace(function=place.function)
            elif current:
                yield current
            current, is_fragment = place, frames.is_resumed(place.function)
    if current:
        yield current
