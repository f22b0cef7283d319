"""The report as text, for a terminal of any width."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Sequence

from transpile.live.explain import wording
from transpile.live.explain.results import Compilations, Explanation
from transpile.terminal import Style, paint

_STYLES = {
    **dict.fromkeys(("repaired", "captured", "matched"), Style.GREEN),
    **dict.fromkeys(("vanished", "skipped"), Style.DIM),
    "kept": Style.YELLOW,
    "differed": Style.RED,
}
_NARROWEST = 30
_MOST_FRAMES, _MOST_GUARDS = 5, 4
_LABEL = len("Gradients  ")


def table(models: Sequence[Explanation], width: int, colour: bool) -> str:
    layout = _Layout(max(width, _NARROWEST), colour)
    return "\n\n".join("\n".join(layout.model(model)) for model in models)


class _Layout:
    def __init__(self, width: int, colour: bool) -> None:
        self._width, self._colour = width, colour

    def model(self, model: Explanation) -> Iterator[str]:
        for line in self._wrapped(f"{model.name}: {wording.summary(model)}", ""):
            yield self._paint(line, Style.BOLD)
        yield ""
        if model.breaks:
            yield from self._breaks(model)
            yield ""
        counts = model.compilations
        for title, side in (recompiled := wording.recompiled(counts)).items():
            yield from (*self._recompiled(title, side), "")
        graphs = f"{len(model.before)} before, {len(model.after)} after, per call"
        note = wording.graphs_note(model)
        yield from self._field("Graphs", f"{graphs} ({note})" if note else graphs)
        if recompiled:
            totals = (
                f"{wording.count(counts.before.count, 'time')} before, {counts.after.count} after"
            )
            yield from self._field(
                "Compiled", f"{totals}, in {wording.count(counts.calls, 'call')}"
            )
        for part, check in model.checks.items():
            word = wording.CHECKS[check.status]
            first, *rest = self._field(part.capitalize(), f"{word}: {wording.check_detail(check)}")
            yield from (first.replace(word, self._paint(word, _STYLES[check.status]), 1), *rest)
        yield from self._field("Arms", *(f"{b.place} {wording.arms(b)}" for b in model.branches))
        if latency := model.latency:
            yield from self._field(
                "Latency",
                f"{wording.timing(latency.before)} before, {wording.timing(latency.after)} after",
                wording.speed(latency),
                wording.latency_method(latency),
            )
        yield from self._field(
            "Measured", f"on {wording.count(model.calls, 'call')}, with backend {model.backend}"
        )

    def _breaks(self, model: Explanation) -> Iterator[str]:
        breaks = wording.rows(model)
        places = [wording.printable(str(one.place)) for one in breaks]
        kinds = [wording.KINDS[one.kind] for one in breaks]
        widths = max(map(len, [*places, "WHERE"])) + 2, max(map(len, kinds)) + 2
        has_columns = sum(widths) + max(map(len, wording.STATUSES.values())) <= self._width
        if has_columns:
            yield self._paint(f"{'WHERE':{widths[0]}}{'KIND':{widths[1]}}RESULT", Style.DIM)
        for one, place, kind in zip(breaks, places, kinds, strict=True):
            status = wording.STATUSES[one.status]
            painted = self._paint(status, _STYLES[one.status])
            if has_columns:
                where = self._paint(place.ljust(widths[0]), Style.BOLD)
                yield f"{where}{kind:{widths[1]}}{painted}"
            else:
                yield self._paint(place, Style.BOLD)  # It stays whole, to be copied or clicked.
                fits = len(f"    {kind}: {status}") <= self._width
                yield from (
                    [f"    {kind}: {painted}"] if fits else [f"    {kind}:", f"    {painted}"]
                )
            yield from self._source(one.place.source, "    ")
            for label, text in wording.notes(one, model):
                yield from self._wrapped(f"{label}: {text}", "    ")

    def _recompiled(self, title: str, side: Compilations) -> Iterator[str]:
        yield from (self._paint(line, Style.DIM) for line in self._wrapped(title, ""))
        for frame in (shown := side.recompiled[: max(_MOST_FRAMES, side.limits_hit)]):
            heading = f"{frame.place}  {wording.frame_name(frame)}: {wording.frame_result(frame)}"
            style = Style.BOLD if frame.limit is None else Style.RED
            yield from (self._paint(line, style) for line in self._wrapped(heading, ""))
            for guard in frame.guards[:_MOST_GUARDS]:
                yield from self._wrapped(wording.failure(guard), "    ")
                yield from self._source(f"{guard.place}  {guard.place.source}", "      ")
            yield from self._left_out(len(frame.guards) - _MOST_GUARDS, "more guard", "    ")
        yield from self._left_out(len(side.recompiled) - len(shown), "more frame", "")

    def _left_out(self, number: int, noun: str, indent: str) -> list[str]:
        text = f"and {wording.count(number, noun)}, in the JSON and HTML reports"
        return self._wrapped(text, indent) if number > 0 else []

    def _source(self, text: str, indent: str) -> list[str]:
        return [self._paint(line, Style.CYAN) for line in self._wrapped(text, indent, most=3)]

    def _field(self, label: str, *entries: str) -> Iterator[str]:
        lines = [line for entry in entries for line in self._wrapped(entry, " " * _LABEL)]
        if lines:
            yield from (f"{label:{_LABEL}}{lines[0].lstrip()}", *lines[1:])

    def _wrapped(self, text: str, indent: str, most: int | None = None) -> list[str]:
        return textwrap.wrap(
            wording.printable(text),
            self._width,
            initial_indent=indent,
            subsequent_indent=indent + "  ",
            break_on_hyphens=False,
            max_lines=most,
        )

    def _paint(self, text: str, style: Style) -> str:
        return paint(text, style if self._colour else None)
