"""Watches Dynamo trace: which functions it enters, where it breaks, and what the runtime does.

The hooks are on Dynamo's classes, so they last only for a trace, and hold its compile lock.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import sys
import threading
import types
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import torch
from torch._dynamo import exc, variables
from torch._dynamo.convert_frame import compile_lock
from torch._dynamo.utils import counters

from transpile.live._dynamo import patches
from transpile.runtime._private import breaks, exports, selftest
from transpile.runtime._private.backend_chain import Stage, compile_under
from transpile.runtime._private.frames import RUNTIME_FOLDER
from transpile.runtime._private.patches import CALL_GRAPH, ENTER_FRAME, LEAVE_FRAME
from transpile.runtime._private.surroundings import as_written as as_written
from transpile.runtime._private.trace import Trace

LOCK = compile_lock
BREAKS = (exc.Unsupported, exc.UserError, exc.StepUnsupported, exc.UncapturedHigherOrderOpError)
_FRAMES = "_transpile_frames"

selftest.require({variables.LazyVariableTracker: "is_realized peek_type unwrap"})


class Frame(NamedTuple):
    """A function that was being traced."""

    code: types.CodeType
    line: int
    opname: str
    tensors: frozenset[str]
    is_memoized: bool
    """Whether it is under `functools.cache`, which Dynamo traces through."""
    calls: str = ""
    """The function of the runtime that it is calling, if any."""


class Refused(NamedTuple):
    reason: str
    stack: list[Frame]
    """Where the trace was when the runtime found out, outermost first. It may be empty."""
    entry: str
    """The runtime's entry point, if it refused at the site itself."""


class Read(NamedTuple):
    """What a site reads from a tensor."""

    inputs: tuple[str, ...] = ()
    """The arguments, buffers and small parameters that determine it, as the program names them."""
    obstacle: str = ""
    """Why it cannot be decided ahead of the graph, such as a weight that it depends on."""
    has_symbols: bool = False
    """Whether it is passed to the graph as a SymInt, and not guarded as a constant."""
    variants: int = 0
    """How many graphs its frame has for different outcomes. 0 if it is not decided ahead."""


class Watch:
    """What one attempt at a frame showed. Subclasses may raise from the `on_` methods."""

    def __init__(self) -> None:
        self.traced: set[types.CodeType] = set()
        self.served: dict[tuple[str, int], str] = {}
        """The sites that the runtime put into the graph, each with its entry point."""
        self.refused: dict[tuple[str, int], Refused] = {}
        self.reads: dict[tuple[str, int], Read] = {}

    def on_break(self, error: Exception) -> None:
        """Dynamo is about to break the graph, or to give up on the frame."""

    def on_start(self, trace: Trace) -> None:
        """Dynamo begins to trace the frame, or begins again."""

    def on_end(self, trace: Trace) -> None:
        """The trace has reached the end of its graph, which the runtime has yet to check."""

    def graph_refused(self, reason: str) -> None:
        """The runtime wants the breaks back, and has no site to take back."""

    def on_graph(self) -> None:
        """The finished graph is about to go to the backend."""

    def site_served(self, place: tuple[str, int], entry: str) -> None:
        if self.served.get(place := self.place_of(place, entry)) != "ahead":
            self.served[place] = entry

    def site_refused(self, place: tuple[str, int], reason: str, output: Any) -> None:
        entry = output._current_tx[-1].f_code.co_name if output._current_tx else ""
        self.refused[self.place_of(place, entry)] = Refused(reason, _snapshot(output), entry)

    def on_read(self, stack: list[Frame], is_size: bool) -> None:
        """A read is about to be decided ahead of the graph. A Refusal leaves its break."""

    def before_deciding(self, place: tuple[str, int], is_size: bool, output: Any) -> None:
        self.on_read(_snapshot(output), is_size)

    def before_substituting(self, place: tuple[str, int]) -> None:
        """A Refusal leaves the break."""

    def read_traced(self, place: tuple[str, int], inputs: tuple[str, ...], obstacle: str) -> None:
        known = self.reads.get(place := self.place_of(place, "ahead"), Read())
        self.reads[place] = Read(
            tuple(sorted({*known.inputs, *inputs})), obstacle or known.obstacle
        )

    def read_decided(self, place: tuple[str, int], has_symbols: bool, variants: int) -> None:
        known = self.reads.get(place := self.place_of(place, "ahead"), Read())
        self.reads[place] = known._replace(has_symbols=has_symbols, variants=variants)

    def place_of(self, place: tuple[str, int], entry: str) -> tuple[str, int]:
        return place


@contextlib.contextmanager
def watching(watch: Watch, inline: Collection[types.FunctionType]) -> Iterator[None]:
    """`inline` lists repaired functions. Dynamo puts some of torch's into a graph unopened."""
    thread, roots = threading.get_ident(), list[types.CodeType]()
    push, pop, log = ENTER_FRAME.current, LEAVE_FRAME.current, patches.GRAPH_BREAK.current

    def is_ours(output: Any) -> bool:
        """A backend may trace on its own, and so may an export in another thread."""
        return threading.get_ident() == thread and output.root_tx.f_code in roots

    def push_tx(output: Any, tx: Any) -> None:
        if not roots and threading.get_ident() == thread:
            roots.append(tx.f_code)
        push(output, tx)
        if is_ours(output):
            if tx is output.root_tx:  # Dynamo starts again
                watch.traced.clear()
                watch.served.clear()
                watch.reads.clear()
                _follow(watch, Trace(tx, is_site=False))
            if not any(map(breaks.is_memoized, output._current_tx)):
                watch.traced.add(as_written(tx.f_code))

    def pop_tx(output: Any) -> Any:
        _note_frames(sys.exc_info()[1], output)
        return pop(output)

    def log_graph_break(tx: Any, options: Any, reason: str, exc: Any) -> None:
        if is_ours(tx.output) and not exc.logged:
            _note_frames(exc, tx.output)
            watch.on_break(exc)
        log(tx, options, reason, exc)

    rules = patches.TRACE_RULES.current()
    unopened = [f for f in inline if rules.get(f) is variables.TorchInGraphFunctionVariable]
    opened = dict.fromkeys(unopened, variables.UserFunctionVariable)
    with (
        LOCK,
        ENTER_FRAME.replaced(push_tx),
        LEAVE_FRAME.replaced(pop_tx),
        patches.GRAPH_BREAK.replaced(log_graph_break),
        patches.SCALAR_WARNING.replaced(lambda *_: None),
        patches.TRACE_RULES.updated(opened) if opened else contextlib.nullcontext(),
        breaks.listening(watch),
    ):
        yield


def _follow(watch: Watch, trace: Trace) -> None:
    def call_graph(compile_graph: Any, *args: Any, **kwargs: Any) -> Any:
        watch.on_end(trace)
        return compile_graph(*args, **kwargs)

    @contextlib.contextmanager
    def announced() -> Iterator[None]:
        watch.on_graph()
        yield

    CALL_GRAPH.wrap(trace.output, call_graph)
    compile_under(trace, announced, Stage.WATCH)
    watch.on_start(trace)


@contextlib.contextmanager
def uncounted_if_raised() -> Iterator[None]:
    """An attempt that is thrown away must not show in torch's statistics."""
    before = {name: collections.Counter(counts) for name, counts in counters.items()}
    try:
        yield
    except BaseException:
        counters.clear()
        counters.update(before)
        raise


def frames_of(error: BaseException) -> list[Frame]:
    """Where Dynamo was when it raised `error`, outermost first. Empty if nobody watched."""
    return vars(error).get(_FRAMES, [])  # type: ignore[no-any-return]


def _note_frames(error: BaseException | None, output: Any) -> None:
    if isinstance(error, (*BREAKS, *exports.NEEDS_DATA)) and _FRAMES not in vars(error):
        vars(error)[_FRAMES] = _snapshot(output)


def _snapshot(output: Any) -> list[Frame]:
    stack = output._current_tx
    return [
        Frame(
            as_written(tx.f_code),
            tx.lineno,
            tx.current_instruction.opname,
            frozenset(name for name, value in tx.symbolic_locals.items() if _is_tensor(value)),
            breaks.is_memoized(tx),
            callee.f_code.co_name if callee and _is_runtime(callee) else "",
        )
        for tx, callee in itertools.zip_longest(stack, stack[1:])
        if not _is_runtime(tx)
    ]


def _is_runtime(tx: Any) -> bool:
    return bool(tx.f_code.co_filename.startswith(RUNTIME_FOLDER))


def _is_tensor(value: Any) -> bool:
    """Does not realize a lazy variable, which would add a guard."""
    if type(value) is variables.LazyVariableTracker:
        if not value.is_realized():
            return issubclass(value.peek_type(), torch.Tensor)
        value = value.unwrap()
    return issubclass(type(value), variables.TensorVariable)
