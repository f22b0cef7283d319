"""The words that the table and the page share."""

from __future__ import annotations

import collections

from transpile.live.explain.results import (
    Branch,
    Check,
    CompilationCounts,
    Compilations,
    Explanation,
    FailedGuard,
    GraphBreak,
    Latency,
    RecompiledFrame,
    Timing,
)
from transpile.observations import BreakKind
from transpile.terminal import escape

KINDS = {
    BreakKind.BRANCH: "branch on a tensor",
    BreakKind.SCALAR: "tensor read as a number",
    BreakKind.SIZE: "size depends on data",
    BreakKind.MESSAGE: "print, log or warning",
    BreakKind.STORE: "store to an attribute",
    BreakKind.OTHER: "code torch cannot trace",
}
STATUSES = {
    "repaired": "repaired",
    "captured": "captured",
    "vanished": "first call only",
    "kept": "not repaired",
}
CHECKS = {"matched": "matched", "differed": "DIFFERED", "skipped": "not compared"}
SIDES = {"before": "under torch.compile", "after": "after repair"}
_REPAIRS = {
    "select": "both arms run, and a select picks the result",
    "loop": "the loop is in the graph",
    "number": "the value stays in the graph",
    "check": "the check is deferred",
    "message": "the message is deferred",
    "constant": "it is the same on every call, and is folded",
    "ahead": "decided ahead of the graph",
}
_DEPENDS = "it depends on "
_MOST_NAMED = 4
_CAPTURED = "transpile.compile turns on torch's capture flags for this model"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def summary(model: Explanation) -> str:
    limited = [SIDES[name] for name, side in model.compilations.sides.items() if side.limits_hit]
    limit = f"; recompile limit hit {' and '.join(limited)}" if limited else ""
    return _breaks_summary(model) + limit


def _breaks_summary(model: Explanation) -> str:
    statuses = collections.Counter[str](one.status for one in model.breaks)
    parts = (f"{statuses[status]} {word}" for status, word in STATUSES.items() if statuses[status])
    if not model.breaks:
        return "no graph breaks" if model.before else "no graph breaks, but no graph either"
    return f"{count(len(model.breaks), 'graph break')}: {', '.join(parts)}"


def rows(model: Explanation) -> list[GraphBreak]:
    """A break that follows from another is named under that one."""
    return [one for one in model.breaks if not one.caused_by]


def notes(one: GraphBreak, model: Explanation) -> list[tuple[str, str]]:
    """The repair or the reason, what is read, and the advice. Each has its label."""
    reason = _CAPTURED if one.status == "captured" else one.reason or _how(one)
    obstacle = "" if one.obstacle in reason else one.obstacle
    source = "" if one.obstacle else _names(one.inputs)
    if one.repair and obstacle.startswith(_DEPENDS):
        source, obstacle = obstacle.removeprefix(_DEPENDS), ""
    labelled = (
        ("why" if one.status == "kept" else "how", reason),
        ("depends on", source),
        ("not decided ahead", obstacle),
        ("what to do", one.advice),
        ("also breaks", ", ".join(str(b.place) for b in model.breaks if b.caused_by == one.place)),
    )
    return [(label, text) for label, text in labelled if text]


def _how(one: GraphBreak) -> str:
    text = _REPAIRS.get(one.repair or "", "")
    if not one.variants:
        return text
    form = "passed in as a SymInt" if one.has_symbols else "guarded as a constant"
    return f"{text} and {form}; {count(one.variants, 'graph variant')}"


def _names(names: tuple[str, ...]) -> str:
    text = ", ".join(f"`{name}`" for name in names[:_MOST_NAMED])
    return f"{text} and {len(names) - _MOST_NAMED} more" if names[_MOST_NAMED:] else text


def graphs_note(model: Explanation) -> str:
    """A repair can raise the count, which wants a word."""
    before, after = (sum(len(f.operations) for f in side) for side in (model.before, model.after))
    if not model.before:
        return "torch.compile ran it all as Python"
    if len(model.before) <= len(model.after) and after > before and model.rewrites:
        return f"compiled operations {before:,} before, {after:,} after"
    return ""


def recompiled(counts: CompilationCounts) -> dict[str, Compilations]:
    """By title, the sides that have something to show. Two that agree are shown once."""
    sides = {SIDES[name]: side for name, side in counts.sides.items()}
    if counts.before.recompiled == counts.after.recompiled:
        sides = {" and ".join(sides): counts.before}
    return {f"Recompiled {when}": side for when, side in sides.items() if side.recompiled}


def frame_name(frame: RecompiledFrame) -> str:
    return f"{frame.function}, after the break" if frame.resumes else frame.function


def frame_result(frame: RecompiledFrame) -> str:
    text = f"compiled {count(frame.compilations, 'time')}"
    if frame.limit is None:
        return text
    return f"{text}, hit the recompile limit of {frame.limit}, and now runs uncompiled"


def failure(guard: FailedGuard) -> str:
    values = "" if guard.old is None else f": {guard.old} -> {guard.new}"
    again = f", and {count(guard.failures - 1, 'more time')}" if guard.failures > 1 else ""
    return f"{guard.subject} changed{values}{again}"


def check_detail(check: Check) -> str:
    return check.detail + (
        "; plain torch.compile differs too" if check.also_without_repairs else ""
    )


def arms(branch: Branch) -> str:
    if branch.true and branch.false:
        return f"both arms (true {branch.true}, false {branch.false})"
    if branch.true or branch.false:
        times = count(branch.true + branch.false, "time")
        return f"only {'true' if branch.true else 'false'} ({times})"
    return "never reached"


def timing(found: Timing) -> str:
    return f"{_digits(found.median)} ms ({_digits(found.low)} to {_digits(found.high)})"


def speed(latency: Latency) -> str:
    before, after = latency.before, latency.after
    text = f"{before.median / after.median:.2f} times as fast"
    overlaps = before.low <= after.high and after.low <= before.high
    return f"{text}, which is within the noise" if overlaps else text


def latency_method(latency: Latency) -> str:
    passes = "forward and backward" if latency.backward else "forward"
    return f"{passes}; median and quartiles of {latency.rounds} interleaved rounds"


def printable(text: str) -> str:
    """Source may hold characters that would drive a terminal."""
    return escape(text.replace("\t", " "))


def _digits(number: float) -> str:
    return f"{number:,.0f}" if number >= 1000 else f"{number:#.3g}".rstrip(".")
