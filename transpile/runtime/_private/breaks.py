"""Turns a refusal into a graph break, also when its cause comes to light after the site.

Dynamo answers a break by tracing the frame afresh, so a refusal never has to undo anything.
"""

from __future__ import annotations

import contextlib
import logging
import sys
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple, NoReturn, Protocol, TypeVar

import torch
from torch._dynamo import exc
from torch._dynamo.comptime import ComptimeContext
from torch._dynamo.comptime import comptime as comptime
from torch.utils.weak import WeakIdKeyDictionary

from transpile.runtime._private import cells, error_texts, hooks, patches, surroundings, values
from transpile.runtime._private.frames import RUNTIME_PACKAGE
from transpile.runtime._private.trace import TRACES_A_FRAME, Trace
from transpile.runtime._private.values import Value
from transpile.runtime._refusal import FrameRefusal, LastingRefusal, Refusal

_T = TypeVar("_T")
RESTART = exc.RestartAnalysis
ROUTINE = (exc.Unsupported, exc.UserError, exc.SkipFrame, exc.ObservedException)
"""What ends a trace, and yet leaves the frame to run."""
CHANGING_NUMBER = "changing number"
"""Begins the key of a site that saves recompilations, and stands for no break."""
HOLDS_A_BREAK = "it holds another graph break: "

# Not the exception itself, whose traceback would keep the whole trace alive.
Verdict = tuple[type[Refusal], str]

_ARMS = {"then", "otherwise", "second", "thunk", "test", "body"}
"""The parameters of the entry points that take a function."""
_logger = logging.getLogger("transpile.runtime")
_lasting_verdicts = WeakIdKeyDictionary()
"""By the code of a site's first arm."""


class Listener(Protocol):
    def site_served(self, place: tuple[str, int], entry: str) -> None: ...

    def site_refused(self, place: tuple[str, int], reason: str, output: Any) -> None: ...

    def graph_refused(self, reason: str) -> None: ...

    def read_traced(self, place: tuple[str, int], inputs: tuple[str, ...], obstacle: str) -> None:
        """A read depends on `inputs` alone, or else `obstacle` says why it is not decided ahead."""

    def before_deciding(self, place: tuple[str, int], is_size: bool, output: Any) -> None:
        """May raise a Refusal, or end the trace to try a rewrite first."""

    def before_substituting(self, place: tuple[str, int]) -> None:
        """For a call or a store that Dynamo does not support. May raise a Refusal."""

    def read_decided(self, place: tuple[str, int], has_symbols: bool, variants: int) -> None:
        """A graph has been compiled that reads this ahead."""


listener: Listener | None = None
"""Is told what becomes of each site, while a trace is watched."""
entry_observers: list[Callable[[Trace], None]] = []
"""Each is called whenever rewritten code calls the runtime."""
site_observers: list[Callable[[Trace], None]] = []
"""Each is called for every site that goes into a graph. It may refuse the site."""


@contextlib.contextmanager
def listening(new: Listener) -> Iterator[None]:
    global listener
    earlier, listener = listener, new
    try:
        yield
    finally:
        listener = earlier


def while_tracing(handler: Callable[[Trace], Value | None]) -> Callable[[ComptimeContext], None]:
    """Prepares `handler` for `comptime`. Whatever goes wrong in it becomes a graph break."""

    def run(context: ComptimeContext) -> None:
        tx = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
        if not may_repair(trace := Trace(tx)):
            return
        try:
            for observe in entry_observers:
                observe(trace)
            for name in _ARMS.intersection(trace.tx.symbolic_locals):
                cells.note_arm(trace, trace.argument(name))
            result = handler(trace)
            if result is not None:
                serve(trace)
        except exc.RestartAnalysis:
            raise
        except Exception as error:
            _break_graph(trace, error)
        if result is not None:
            hooks.keep_writes_to_scalars(trace)
            if listener:
                listener.site_served(surroundings.site(trace)[:2], trace.entry)
            trace.tx.symbolic_locals["done"] = values.tuple_of([result])

    return run


def may_repair(trace: Trace) -> bool:
    return _claim(trace.output) and not any(map(is_memoized, trace.frames()))


def _claim(output: Any) -> bool:
    """Two copies of the runtime would undo each other's hooks, so the first one has the graph."""
    return bool(vars(output).setdefault("_transpile_copy", RUNTIME_PACKAGE) == RUNTIME_PACKAGE)


def is_memoized(tx: Any) -> bool:
    """Dynamo traces through `functools.cache`, so only a break makes a call consult the cache."""
    source = getattr(getattr(tx, "funcvar", None), "source", None)
    return getattr(source, "member", None) == "__wrapped__"


def declining(handler: Callable[[Trace], Value | None]) -> Callable[[ComptimeContext], None]:
    """Like `while_tracing`, but a refusal leaves the original operation to Dynamo."""

    def run(trace: Trace) -> Value | None:
        if trace.key in _late_verdicts(trace):
            return None
        with refusing(trace, [site_of(trace)]):
            return handler(trace)

    return while_tracing(run)


class Site(NamedTuple):
    """What is needed to refuse a site after the trace has passed it."""

    ordinal: int
    speculations: int
    place: tuple[str, int]
    logs_itself: bool
    key: tuple[Any, ...]
    has_prologue: bool
    call: tuple[int, int]
    """The instruction that calls the runtime, which a trace may come to many times."""


def site_of(trace: Trace) -> Site:
    place, caller = surroundings.site(trace)[:2], surroundings.caller(trace)
    call = id(caller.f_code), caller.instruction_pointer
    facts = bool(trace.arm_code), trace.key, trace.has_prologue, call
    return Site(trace.ordinal, trace.speculations, place, *facts)


def served(trace: Trace) -> list[Site]:
    """The sites that the graph holds so far."""
    return trace.shared("served", list[Site])


def serve(trace: Trace) -> None:
    """Notes that the graph goes on past this site, as it does if the handler gives a result."""
    served(trace).append(site_of(trace))
    for observe in site_observers:
        observe(trace)


def standing(trace: Trace) -> list[Site]:
    """Those that can be taken back. A refused `assert` is in the graph, as it is without us."""
    return [site for site in served(trace) if site.key not in _late_verdicts(trace)]


def take_back_all(trace: Trace, error: Exception) -> None:
    """Traces the frame afresh with its breaks. Returns if no site is left to take back."""
    if sites := standing(trace):
        take_back(trace, sites, error)
    if listener:  # It may have removed breaks in other ways.
        listener.graph_refused(_reason(error))


@contextlib.contextmanager
def refusing(trace: Trace, sites: Collection[Site] | None = None) -> Iterator[None]:
    """Whatever goes wrong inside takes `sites` back, or else all that stand."""
    try:
        yield
    except exc.RestartAnalysis:
        raise
    except Exception as error:
        take_back_all(trace, error) if sites is None else take_back(trace, sites, error)


def has_taken_back(trace: Trace, error: Exception) -> bool:
    return (Refusal, _reason(error)) in _late_verdicts(trace).values()


def forget_earlier_traces(trace: Trace) -> None:
    """For a next trace that may take another path from its very start."""
    trace.tx.speculation_log.clear()
    _late_verdicts(trace).clear()
    _refused_calls(trace).clear()


def trace_afresh(trace: Trace, reason: str) -> NoReturn:
    """With the verdicts so far."""
    trace.tx.speculation_log.clear()
    raise exc.RestartAnalysis(restart_reason=f"transpile: {reason}")


def take_back(trace: Trace, sites: Collection[Site], error: Exception) -> NoReturn:
    """Traces the frame afresh, with `sites` refused."""
    reason, first = _reason(error), min(sites)
    _late_verdicts(trace).update({site.key: (Refusal, reason) for site in sites})
    (calls := _refused_calls(trace)).update(site.call for site in sites)
    # From there on the trace takes another path, and what failed on this one may not.
    alike = [site for site in served(trace) if site.call in calls or site.key == first.key]
    del trace.tx.speculation_log.entries[min(site.speculations for site in [first, *alike]) :]
    if first.key[:1] == (CHANGING_NUMBER,):
        _logger.info("%s:%d reads a number that stays a constant: %s", *first.place, reason)
    elif first.has_prologue and not first.logs_itself:
        _withheld(trace)[first.place] = reason
    elif not first.logs_itself:
        _log(trace, first.place, reason)
    raise exc.RestartAnalysis(restart_reason=f"transpile: {reason}") from None


def when_complete(
    trace: Trace, finish: Callable[[torch.fx.GraphModule], None], is_first: bool = False
) -> None:
    """Runs `finish` on the whole graph. If that refuses, so does this site, in a new trace."""

    def run(module: torch.fx.GraphModule) -> None:
        try:
            finish(module)
        except exc.RestartAnalysis:
            raise
        except Exception as error:
            verdict = type(error) if isinstance(error, Refusal) else Refusal, _reason(error)
            _late_verdicts(trace)[trace.key] = verdict
            if isinstance(error, LastingRefusal) and trace.arm_code:
                _lasting_verdicts[trace.arm_code] = verdict
            del trace.tx.speculation_log.entries[trace.speculations :]
            raise exc.RestartAnalysis(restart_reason=f"transpile: {error}") from None

    finalizers = trace.output.register_finalizer_fns
    finalizers.insert(0 if is_first else len(finalizers), run)


def after_other_checks(
    trace: Trace, finish: Callable[[torch.fx.GraphModule], None], is_first: bool = False
) -> None:
    """Like `when_complete`, for a change that the checks of later sites must not see."""
    when_complete(trace, lambda _: when_complete(trace, finish), is_first)


def last_of_all(trace: Trace, finish: Callable[[torch.fx.GraphModule], None]) -> None:
    """Like `after_other_checks`, and after the changes that it makes as well."""
    when_complete(trace, lambda _: after_other_checks(trace, finish))


def refuse_if_tracing_fails(trace: Trace, reason: str) -> None:
    """Takes this site back if later code raises on fake tensors, which is fatal to Dynamo."""

    def refuse(error: BaseException) -> None:
        if isinstance(error, exc.TorchRuntimeError):
            _late_verdicts(trace)[trace.key] = Refusal, reason
            raise exc.RestartAnalysis(restart_reason=f"transpile: {reason}") from None

    when_tracing_fails(trace, refuse)


def when_tracing_fails(
    trace: Trace, react: Callable[[BaseException], None], is_last_resort: bool = False
) -> None:
    """Calls `react` if Dynamo is about to give up on the frame, or to raise.

    A last resort comes after the others, and also if Dynamo fails as it closes the graph.
    """
    output, reactions = trace.output, trace.shared("reactions", list[Any])
    last_resorts = trace.shared("last resorts", list[Any])

    def leave_frame(pop: Callable[[], Any]) -> Any:
        frame, error = pop(), sys.exc_info()[1]
        if frame is output.root_tx and isinstance(error, Exception) and _is_from_tracing(error):
            due = last_resorts if output.should_exit else reactions + last_resorts
            try:
                for reaction in () if isinstance(error, exc.RestartAnalysis) else due:
                    reaction(error)
            except exc.RestartAnalysis:
                output.mark_bytecode_tracing_stop()  # Dynamo was about to, and warns if it has not
                raise
        return frame

    if not (reactions or last_resorts):
        patches.LEAVE_FRAME.wrap(output, leave_frame)
    (last_resorts if is_last_resort else reactions).append(react)


def _is_from_tracing(error: Exception) -> bool:
    """False for what the model's caller is handling, if it calls from an `except` block."""
    return bool(error.__traceback__ and error.__traceback__.tb_frame.f_code is TRACES_A_FRAME)


def recall(trace: Trace) -> None:
    """Raises what an earlier trace found out after it had passed this site."""
    lasting = trace.arm_code and _lasting_verdicts.get(trace.arm_code)
    if verdict := lasting or _late_verdicts(trace).get(trace.key):
        raise verdict[0](verdict[1])


def is_refused(trace: Trace) -> bool:
    """Whether an earlier trace has refused this site, here or on another visit to it."""
    is_lasting = trace.arm_code is not None and trace.arm_code in _lasting_verdicts
    is_late = trace.key in _late_verdicts(trace)
    return is_lasting or is_late or site_of(trace).call in _refused_calls(trace)


def late_reason(trace: Trace, key: tuple[Any, ...]) -> str | None:
    return _late_verdicts(trace).get(key, (Refusal, None))[1]


def log_withheld(trace: Trace, place: tuple[str, int]) -> None:
    """For a refused site that was to be decided ahead instead, and is not."""
    if reason := _withheld(trace).pop(place, None):
        _log(trace, place, reason)


def _withheld(trace: Trace) -> dict[tuple[str, int], str]:
    return _across_traces(trace, "withheld", dict[tuple[str, int], str])


def _refused_calls(trace: Trace) -> set[tuple[int, int]]:
    return _across_traces(trace, "calls", set[tuple[int, int]])


def _late_verdicts(trace: Trace) -> dict[object, Verdict]:
    return _across_traces(trace, "verdicts", dict[object, Verdict])


def _across_traces(trace: Trace, name: str, make: Callable[[], _T]) -> _T:
    # Dynamo keeps this log when it traces a frame again.
    return vars(trace.tx.speculation_log).setdefault(f"_transpile {name}", make())  # type: ignore[no-any-return]


def _break_graph(trace: Trace, error: Exception) -> NoReturn:
    if isinstance(error, exc.Unsupported):
        error.remove_from_stats()  # one site, one break
    if isinstance(error, FrameRefusal):
        patches.MAY_BREAK.set(trace.output.root_tx, lambda: False)
    reason, place = _reason(error), surroundings.site(trace)
    _log(trace, place[:2], reason)
    exc.unimplemented(
        gb_type=error_texts.REFUSAL,
        context=f"{place.filename}:{place.line}",
        explanation=reason,
        hints=[],
    )


def _log(trace: Trace, place: tuple[str, int], reason: str) -> None:
    if listener:
        listener.site_refused(place, reason, trace.output)
    _logger.info("%s:%d keeps its graph break: %s", *place, reason)


def _reason(error: Exception) -> str:
    if isinstance(error, Refusal):
        return str(error)
    if isinstance(error, exc.Unsupported):
        return HOLDS_A_BREAK + error_texts.of(error).removeprefix(HOLDS_A_BREAK)
    if isinstance(error, exc.ObservedException):
        return f"tracing it raises `{type(error).__name__.removeprefix('Observed')}`"
    if isinstance(error, exc.TorchRuntimeError | IndexError):
        return f"tracing it raises {error_texts.of(error)}"
    return f"it could not be traced: {error_texts.of(error)}"
