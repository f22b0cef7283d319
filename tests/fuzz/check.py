"""Checks one program against the promise."""

import contextlib
import itertools
import re
import sys
import tempfile
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
import torch._inductor.config
from support import programs
from torch._dynamo.utils import counters

import transpile
from fuzz.blame import blame
from fuzz.callers import DEFAULT_USE, Caller
from fuzz.comparison import aspect_at, describe, differences, facts, rounding

# Dynamo and the runtime remember modules and sites by name.
_serials = itertools.count()


@dataclass(frozen=True)
class Verdict:
    rewritten: bool = False
    one_graph: bool = False
    reasons: tuple[str, ...] = ()
    """Why the program is not one graph."""
    torchs_own: bool = False
    """It differs from eager mode, but only where torch.compile alone does too."""
    unlike: str = ""
    """The first such place at which the two give different answers."""
    failure: str = ""
    """The kind of failure, which stays the same while the program is shrunk."""
    detail: str = ""


class _Failure(Exception):
    """The arguments are the kind and the detail."""


def check(source: str, backend: str = "aot_eager", via: str = "fix") -> Verdict:
    name = f"generated_{next(_serials)}"
    try:
        with torch._inductor.config.patch(fallback_random=True, compile_threads=1):
            return {"fix": _via_fix, "compile": _via_compile}[via](source, name, backend)
    except _Failure as failure:
        kind, detail = failure.args
    except Exception as error:  # Most likely the rewriter's.
        kind, detail = f"crash, {type(error).__name__}", str(error)[:500]
    finally:
        for module in (name, f"{name}_rewritten"):
            sys.modules.pop(module, None)
    return Verdict(rewritten=True, failure=kind, detail=detail)


def _via_fix(source: str, name: str, backend: str) -> Verdict:
    result = transpile.rewrite(source)
    left = [f"rule {found.rule}: {found.message}" for found in result.findings if not found.fixed]
    if result.code == source:
        return Verdict(reasons=_kinds(left))
    if transpile.rewrite(result.code).code != result.code:
        raise _Failure("idempotence", "a second rewrite changes the code")

    original = _Original(programs.load(name, compile(source, f"{name}.py", "exec")), backend)
    new = programs.load(f"{name}_rewritten", compile(result._tree(), f"{name}.py", "exec"))
    eager = facts(original.follow(new.program))
    for place in differences(original.eager, eager, tolerance=0):
        raise _Failure(f"eager {aspect_at(place)}", describe(place, original.eager, eager))
    return _verdict(original, original.follow(new.program, backend), left)


def _via_compile(source: str, name: str, backend: str) -> Verdict:
    with _on_disk(source, name) as module:
        original = _Original(module, backend)
        compiled = original.follow(module.program, backend, transpile.compile)
        transpile.undo(compiled.compiled)
        return _verdict(original, compiled, [])


@contextlib.contextmanager
def _on_disk(source: str, name: str) -> Iterator[types.ModuleType]:
    """`transpile.compile` repairs only a function whose file it can read."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"{name}.py")
        path.write_text(source)
        module = programs.load(name, compile(source, path, "exec"))
        module.__file__ = str(path)
        yield module


def _verdict(original: "_Original", compiled: programs.Run, left: list[str]) -> Verdict:
    breaks = [*counters["graph_break"], *counters["unimplemented"]]
    is_at_limit = _is_at_limit()
    actual, tolerance = facts(compiled), rounding(original.module.CALLS)
    found = blame(original.eager, actual, lambda: facts(original.alone().run), tolerance)
    if found.ours:
        detail = describe(found.ours, original.eager, actual)
        raise _Failure(f"compiled {aspect_at(found.ours)}", detail)
    graphs = compiled.most_graphs_in_a_call
    if graphs > 1 and (before := original.most_graphs(enough=graphs)) < graphs:
        raise _Failure("more graphs", f"a call runs {graphs} graphs, up from {before}")
    if is_at_limit and not original.alone().is_at_limit:
        raise _Failure("recompile limit", f"Dynamo gives up after {len(compiled.graphs)} graphs")

    one_graph = graphs <= 1 and not compiled.breaks
    refused = [f"runtime: {text.split('graph break: ')[-1]}" for text in compiled.refusals]
    reasons = refused or left or [f"torch: {text.strip()}" for text in breaks[:1]]
    return Verdict(
        rewritten=True,
        one_graph=one_graph,
        reasons=() if one_graph else _kinds(reasons),
        torchs_own=found.torchs,
        unlike=describe(found.unlike, original.eager, actual) if found.unlike else "",
    )


def _is_at_limit() -> bool:
    """Whether the last compiled run reached Dynamo's limit on the graphs of one frame."""
    return any("recompile limit" in text for text in counters["unimplemented"])


def _kinds(reasons: list[str]) -> tuple[str, ...]:
    """Drops the names that a reason quotes, so that the tally can group them."""
    return tuple(sorted({re.sub("`.*?`", "`_`", text.splitlines()[0])[:120] for text in reasons}))


class _Alone(NamedTuple):
    run: programs.Run
    is_skipped: bool
    """Dynamo left a frame, or the rest of one, to Python."""
    is_at_limit: bool


class _Original:
    """The program as written, whose eager run the other runs follow."""

    def __init__(self, module: types.ModuleType, backend: str) -> None:
        self.module, self._backend = module, backend
        self._use = getattr(module, "USE", DEFAULT_USE)
        self._leader = Caller(self._use)
        self._alone: dict[str, _Alone] = {}
        self.eager = facts(programs.run(module.program, module.CALLS, caller=self._leader))

    def follow(
        self, program: Callable, backend: str | None = None, compiler: Callable = torch.compile
    ) -> programs.Run:
        caller = Caller(self._use, self._leader)
        return programs.run(program, self.module.CALLS, backend, compiler=compiler, caller=caller)

    def alone(self, backend: str | None = None) -> _Alone:
        """Its run under torch.compile, which is slow."""
        backend = backend or self._backend
        if backend not in self._alone:
            run = self.follow(self.module.program, backend)
            # Where it cannot resume, Dynamo compiles up to there and skips the rest of the frame.
            ends = [graph.compile_subgraph_reason.reason for graph in run.graphs]
            is_skipped = counters["frames"]["ok"] < counters["frames"]["total"]
            is_skipped = is_skipped or "step_unsupported" in ends
            self._alone[backend] = _Alone(run, is_skipped, _is_at_limit())
        return self._alone[backend]

    def most_graphs(self, enough: int) -> float:
        """Unbounded if Dynamo skipped a frame, since compiling that frame must add graphs."""
        # Dynamo alone is quicker, and finds the same breaks unless the backend fails.
        for backend in [*(self._alone or ["eager"]), self._backend]:
            run, is_skipped, _ = self.alone(backend)
            most = float("inf") if is_skipped else run.most_graphs_in_a_call
            if most >= enough:
                return most
        # Dynamo skips for good a frame that had no operator when first met. If a variant served
        # that call, the repaired program first meets the frame on another.
        firsts = (programs.run(self.module.program, [call], "eager") for call in self.module.CALLS)
        return max(most, *(run.most_graphs_in_a_call for run in firsts))
