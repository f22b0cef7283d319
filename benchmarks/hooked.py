"""What the import hook costs in eager mode.

Two processes differ by more than that. So one model is timed, and between calls its functions
change between their rewritten and their original code.
"""

from __future__ import annotations

import functools
import gc
import sys
import tokenize
import types
from collections.abc import Callable

import transpile
from benchmarks import by_hand, timing

PACKAGE = "transformers"


def import_again() -> None:
    for name in [name for name in sys.modules if name.partition(".")[0] == PACKAGE]:
        del sys.modules[name]
    transpile.install(PACKAGE)


class Switch:
    """Holds both forms of each rewritten function that `step` runs."""

    def __init__(self, step: Callable[[], object]) -> None:
        ran = _code_run_by(step)
        self.forms = {
            function: (original, function.__code__)
            for function in gc.get_objects()
            if type(function) is types.FunctionType and id(function.__code__) in ran
            if function.__globals__.get("__name__", "").partition(".")[0] == PACKAGE
            if (original := _as_written(function.__code__)) != function.__code__
        }

    def ratios(
        self, step: Callable[[], object], rounds: int, clock: Callable[[], float]
    ) -> list[float]:
        """For each round, the time of the rewritten code over that of the original."""
        times: tuple[list[float], list[float]] = [], []
        for form in timing.interleaved((0, 1), rounds):
            for function, codes in self.forms.items():
                function.__code__ = codes[form]
            times[form].append(timing.per_call(step, clock))
        for function, (_, rewritten) in self.forms.items():
            function.__code__ = rewritten
        return [rewritten / original for original, rewritten in zip(*times, strict=True)]


def _code_run_by(step: Callable[[], object]) -> dict[int, types.CodeType]:
    ran: dict[int, types.CodeType] = {}
    sys.setprofile(lambda frame, *_: ran.setdefault(id(frame.f_code), frame.f_code))
    try:
        step()
    finally:
        sys.setprofile(None)
    return ran


def _as_written(code: types.CodeType) -> types.CodeType:
    """The hook keeps line numbers. Code without a source, such as a dataclass's, is its own."""
    return _functions_in(code.co_filename).get((code.co_name, code.co_firstlineno), code)


@functools.cache
def _functions_in(filename: str) -> dict[tuple[str, int], types.CodeType]:
    if not filename.endswith(".py"):
        return {}
    with tokenize.open(filename) as file:
        module = compile(file.read(), filename, "exec", dont_inherit=True)
    return {(code.co_name, code.co_firstlineno): code for code in by_hand.named_code(module)}
