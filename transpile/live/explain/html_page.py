"""The report as one HTML page, with no script and nothing to fetch."""

from __future__ import annotations

import collections
import difflib
import html
import re
import textwrap
from collections.abc import Iterator, Sequence

from transpile.live.explain import wording
from transpile.live.explain.places import Place
from transpile.live.explain.results import Explanation, GraphBreak, RecompiledFrame, RecordedGraph
from transpile.live.explain.style import STYLE
from transpile.live.explain.svg import drawing
from transpile.live.patches import Change

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_MOST_OPEN, _MOST_DRAWN, _MOST_IN_STRIP = 8, 100, 120


def page(models: Sequence[Explanation]) -> str:
    title = _text(", ".join(dict.fromkeys(model.name for model in models)))
    return (
        '<!DOCTYPE html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        '<link rel="icon" href="data:,">\n'
        f"<title>Graph breaks in {title}</title>\n<style>{STYLE}</style>\n</head>\n<body>\n"
        + "\n".join(part for model in models for part in _model(model))
        + "\n</body>\n</html>\n"
    )


def _text(text: object) -> str:
    """All that comes from the model or its source goes through here."""
    escaped = html.escape(wording.printable(str(text)))
    return escaped.encode("ascii", "xmlcharrefreplace").decode()


def _prose(text: str) -> str:
    return re.sub(r"`([^`]+)`", r"<code>\1</code>", _text(text))


def _model(model: Explanation) -> Iterator[str]:
    calls = wording.count(model.calls, "call")
    yield f'<article><p class="brand">transpile explain</p><h1>{_text(model.name)}</h1>'
    yield f'<p class="lead">{wording.summary(model)}. '
    yield f"<span>Measured on {calls}, with backend {_text(model.backend)}.</span></p>"
    yield from ('<div class="cards">', *_cards(model), "</div>")
    if model.breaks:
        yield '<h2>Breaks</h2><table class="breaks">'
        yield "<tr><th>Where</th><th>Kind</th><th>Result</th></tr>"
        yield from (*(_break(one, model) for one in wording.rows(model)), "</table>")
    for title, side in wording.recompiled(model.compilations).items():
        yield f'<h2>{title}</h2><table class="breaks">'
        yield "<tr><th>Frame</th><th>Result</th><th>Guards that failed</th></tr>"
        yield from (*map(_recompiled, side.recompiled), "</table>")
    yield "<h2>Arms that the inputs took</h2>"
    yield from _arms(model)
    yield '<h2>Graphs and changes</h2><div class="sides">'
    yield from _side("Before", model.before)
    yield from _side("After", model.after)
    yield '<section class="diffs"><h3>The rewrite <span>in memory; no file changed</span></h3>'
    yield from (_diff(place, rewrite) for place, rewrite in model.rewrites.items())
    yield "" if model.rewrites else '<p class="none">No function was rewritten.</p>'
    yield "</section></div></article>"


def _cards(model: Explanation) -> Iterator[str]:
    def card(label: str, value: str, detail: str, kind: str = "") -> str:
        return (
            f'<div class="card {kind}"><h3>{label}</h3><b>{_text(value)}</b>'
            f"<p>{_text(detail)}</p></div>"
        )

    graphs = f"{len(model.before)} → {len(model.after)}"
    yield card(
        "Graphs per call", graphs, wording.graphs_note(model) or "before and after", "figure"
    )
    if wording.recompiled(counts := model.compilations):
        totals = f"{counts.before.count} → {counts.after.count}"
        yield card("Compilations", totals, f"in {wording.count(counts.calls, 'call')}", "figure")
    if latency := model.latency:
        times = f"{wording.timing(latency.before)} → {wording.timing(latency.after)}"
        ratio, _, doubt = wording.speed(latency).partition(", which is ")
        detail = "; ".join(filter(None, [doubt, times, wording.latency_method(latency)]))
        yield card("Latency", ratio, detail, "figure wide")
    for part, check in model.checks.items():
        value = wording.CHECKS[check.status].capitalize()
        yield card(part.capitalize(), value, wording.check_detail(check), check.status)


def _break(one: GraphBreak, model: Explanation) -> str:
    return (
        f"<tr><td>{_located(one.place, one.function)}</td>"
        f'<td title="{_text(one.cause)}">{wording.KINDS[one.kind]}</td>'
        f'<td><span class="badge {one.status}">{wording.STATUSES[one.status]}</span>'
        + "".join(
            f"<p><b>{k.capitalize()}:</b> {_prose(text)}</p>"
            for k, text in wording.notes(one, model)
        )
        + "</td></tr>"
    )


def _recompiled(frame: RecompiledFrame) -> str:
    guards = (f"<p>{_prose(wording.failure(g))}</p>{_located(g.place)}" for g in frame.guards)
    mark = "" if frame.limit is None else ' class="kept"'
    return (
        f"<tr><td>{_located(frame.place, wording.frame_name(frame))}</td>"
        f"<td{mark}>{wording.frame_result(frame)}</td><td>{''.join(guards)}</td></tr>"
    )


def _located(place: Place, function: str = "") -> str:
    within = f" <span>in {_text(function)}</span>" if function else ""
    return f'<div class="place">{_text(place)}{within}</div><code>{_text(place.source)}</code>'


def _arms(model: Explanation) -> Iterator[str]:
    if not model.branches:
        yield '<p class="none">No break lies at a branch.</p>'
        return
    yield '<table class="arms">'
    for branch in model.branches:
        badges = (
            f'<span class="badge {"repaired" if times else "untaken"}">{word} {times}&times;</span>'
            for word, times in (("true", branch.true), ("false", branch.false))
        )
        yield f"<tr><td>{_located(branch.place)}</td><td>{' '.join(badges)}</td></tr>"
    yield "</table>"


def _side(label: str, fragments: Sequence[RecordedGraph]) -> Iterator[str]:
    operations = wording.count(sum(len(one.operations) for one in fragments), "operation")
    yield f'<section class="{label.lower()}">'
    yield f"<h3>{label} <span>{wording.count(len(fragments), 'graph')}, {operations}</span></h3>"
    bars = (f'<i style="flex:{len(one.operations)}"></i>' for one in fragments[:_MOST_IN_STRIP])
    yield f'<div class="strip">{"".join(bars)}</div>'
    if not fragments:
        yield '<p class="none">No graph: all of it runs as Python.</p>'
    runs = collections.Counter(fragments)
    for number, (fragment, times) in enumerate(list(runs.items())[:_MOST_DRAWN], 1):
        repeats = f", runs {times} times" if times > 1 else ""
        yield f'<details class="fragment"{" open" if number <= _MOST_OPEN else ""}>'
        size = wording.count(len(fragment.operations), "operation")
        yield f"<summary>Graph {number} <span>{size}{repeats}</span></summary>"
        yield f"{drawing(fragment.operations)}</details>"
        if end := fragment.end:
            short = f"{end.file.rpartition('/')[2]}:{end.line}"
            yield f'<div class="cut" title="{_text(end)}"><b>break at {_text(short)}</b>'
            yield f"<code>{_text(end.source)}</code></div>"
    if len(runs) > _MOST_DRAWN:
        yield f'<p class="none">And {wording.count(len(runs) - _MOST_DRAWN, "more graph")}.</p>'
    yield "</section>"


def _diff(place: Place, rewrite: Change) -> str:
    old, new = (textwrap.dedent(text).split("\n") for text in (rewrite.before, rewrite.after))
    rows: list[str] = []
    for hunk in difflib.SequenceMatcher(None, old, new, autojunk=False).get_grouped_opcodes():
        rows += ['<div class="gap"><i></i>&#8943;</div>'] * bool(rows or hunk[0][1])
        for change, start, stop, new_start, new_stop in hunk:
            kind = "same" if change == "equal" else "removed"
            rows += (_line(kind, place.line + n, old[n]) for n in range(start, stop))
            if change != "equal":
                rows += (_line("added", "", line) for line in new[new_start:new_stop])
    return (
        f'<div class="diff"><div class="place">{_text(place)} '
        f"<span>{_text(rewrite.function)}</span></div>{''.join(rows)}</div>"
    )


def _line(kind: str, number: object, text: str) -> str:
    return f'<div class="{kind}"><i>{number}</i>{_text(text.expandtabs(4).rstrip())}</div>'
