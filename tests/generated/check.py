"""Checks one program against the promise."""

import contextlib
import functools
import itertools
import re
import sys
import types
from dataclasses import dataclass

import programs
import torch
import torch._inductor.config
from torch._dynamo.utils import counters

import transpile
from generated.comparison import Facts, agree_at, describe, differences, facts, rounding

# Dynamo and the runtime remember modules and sites by name.
_serials = itertools.count()


@dataclass(frozen=True)
class Verdict:
    rewritten: bool = False
    one_graph: bool = False
    reasons: tuple[str, ...] = ()
    """Why the program is not one graph."""
    torchs_own: bool = False
    """It differs from eager mode, but only where torch.compile alone gives the same answer."""
    failure: str = ""
    """The kind of failure, which stays the same while the program is shrunk."""
    detail: str = ""


class _Failure(Exception):
    """The arguments are the kind and the detail."""


def check(source: str, backend: str = "aot_eager") -> Verdict:
    name = f"generated_{next(_serials)}"
    try:
        with torch._inductor.config.patch(fallback_random=True, compile_threads=1):
            return _verdict(source, name, backend)
    except _Failure as failure:
        kind, detail = failure.args
    except Exception as error:  # Most likely the rewriter's.
        kind, detail = f"crash, {type(error).__name__}", str(error)[:500]
    finally:
        for module in (name, f"{name}_rewritten"):
            sys.modules.pop(module, None)
    return Verdict(rewritten=True, failure=kind, detail=detail)


def _verdict(source: str, name: str, backend: str) -> Verdict:
    result = transpile.rewrite(source)
    left = [f"rule {found.rule}: {found.message}" for found in result.findings if not found.fixed]
    if result.code == source:
        return Verdict(reasons=_kinds(left))
    if transpile.rewrite(result.code).code != result.code:
        raise _Failure("idempotence", "a second rewrite changes the code")

    original = programs.load(name, compile(source, f"{name}.py", "exec"))
    new = programs.load(f"{name}_rewritten", compile(result._tree(), f"{name}.py", "exec"))
    expected = facts(programs.run(original.program, original.CALLS))
    eager = facts(programs.run(new.program, original.CALLS))
    for place in differences(expected, eager, tolerance=0):
        raise _Failure(f"eager {place[1]}", describe(place, expected, eager))

    alone = _TorchAlone(original, backend)
    try:
        compiled = programs.run(new.program, original.CALLS, backend)
    except RuntimeError as error:  # The calls' own errors are recorded, so this is from backward.
        if not alone.backward_fails:
            raise _Failure("compiled backward", str(error)[:500]) from error
        return Verdict(rewritten=True, torchs_own=True)
    breaks = [*counters["graph_break"], *counters["unimplemented"]]
    torchs_own = _compare_compiled(expected, facts(compiled), alone)
    graphs = compiled.most_graphs_in_a_call
    if graphs > 1 and graphs > alone.most_graphs:
        raise _Failure("more graphs", f"a call runs {graphs} graphs, up from {alone.most_graphs}")

    if graphs <= 1 and not compiled.breaks:
        return Verdict(rewritten=True, one_graph=True, torchs_own=torchs_own)
    refused = [f"runtime: {text.split('graph break: ')[-1]}" for text in compiled.refusals]
    reasons = refused or left or [f"torch: {text.strip()}" for text in breaks[:1]]
    return Verdict(rewritten=True, reasons=_kinds(reasons), torchs_own=torchs_own)


def _kinds(reasons: list[str]) -> tuple[str, ...]:
    """Drops the names that a reason quotes, so that the tally can group them."""
    return tuple(sorted({re.sub("`.*?`", "`_`", text.splitlines()[0])[:120] for text in reasons}))


@dataclass
class _TorchAlone:
    """The original under torch.compile. It is slow, so it runs only when asked about."""

    module: types.ModuleType
    backend: str

    @functools.cached_property
    def _run(self) -> tuple[programs.Run, bool]:
        """The run, which is empty if backward raised, and whether Dynamo skipped a frame."""
        run = programs.Run()
        with contextlib.suppress(RuntimeError):
            run = programs.run(self.module.program, self.module.CALLS, self.backend)
        # Where it cannot resume, Dynamo compiles up to there and skips the rest of the frame.
        ends = [graph.compile_subgraph_reason.reason for graph in run.graphs]
        is_skipped = counters["frames"]["ok"] < counters["frames"]["total"]
        return run, is_skipped or "step_unsupported" in ends

    @property
    def backward_fails(self) -> bool:
        return not self._run[0].calls

    @functools.cached_property
    def facts(self) -> Facts:
        return facts(self._run[0])

    @property
    def most_graphs(self) -> float:
        """Unbounded if Dynamo skipped a frame, since compiling that frame must add graphs."""
        run, skipped = self._run
        return float("inf") if skipped or self.backward_fails else run.most_graphs_in_a_call


def _compare_compiled(expected: Facts, actual: Facts, alone: _TorchAlone) -> bool:
    """Raises for a difference that torch alone lacks, and says whether there are others."""
    tolerance = rounding(alone.module.CALLS)
    places = differences(expected, actual, tolerance)
    for place in places:
        if not agree_at(place, alone.facts, actual, tolerance):
            detail = describe(place, expected, actual)
            if not agree_at(place, expected, alone.facts, tolerance):
                detail += f" (torch alone is also wrong: {alone.facts.get(place)!r})"
            raise _Failure(f"compiled {place[1]}", detail)
    return bool(places)
