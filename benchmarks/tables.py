"""The figures as Markdown."""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from benchmarks import cases, figures
from benchmarks.cases import Case
from benchmarks.figures import Figure, Row

Cold = Mapping[Case, Mapping[str, Mapping[str, Any]]]
_FAILED = "failed"
_OVER_TORCH = f"{cases.OURS} / {cases.TORCH}"


def speeds(title: str, rows: Sequence[Row], variants: Sequence[str]) -> str:
    columns = {variant: (variant, cases.TORCH) for variant in variants}
    if cases.HAND in variants:
        columns[f"{cases.OURS} / {cases.HAND}"] = cases.OURS, cases.HAND
    pairs = columns.values()
    body = [
        [row.case.name, _milliseconds(row), *(row.speed(*pair) or _FAILED for pair in pairs)]
        for row in rows
    ]
    means = (figures.mean_speed(rows, *pair) for pair in pairs)
    body.append(["Geometric mean", "", *(f"{mean:.2f}" if mean else "none" for mean in means)])
    header = ["Model", f"{cases.TORCH}, ms", *columns]
    return table(f"{title}: times as fast as {cases.TORCH}", header, body)


def launches(rows: Sequence[Row], kind: str, variants: Sequence[str]) -> str:
    body = ([row.name, *(_number(row.records[v].get(kind), "g") for v in variants)] for row in rows)
    return table(f"Launches of {kind}", ["Model", *variants], body)


def memory(rows: Sequence[Row], variants: Sequence[str]) -> str:
    body = (
        [row.name]
        + [_number(row.records[v].get("bytes"), ".2f", unit=1e6) for v in variants]
        + [_over_torch(row.records, "bytes")]
        for row in rows
    )
    title = "Peak MB of a step, besides the weights and the optimizer's state"
    return table(title, ["Model", *variants, _OVER_TORCH], body)


def compile_times(cold: Cold, rows: Sequence[Row], variants: Sequence[str]) -> str:
    """Seconds with an empty cache, and in brackets those of the second process."""
    body = [
        [row.case.name]
        + [f"{_seconds(cold[row.case][v])} ({_seconds(row.records[v])})" for v in variants]
        + [f"{_over_torch(cold[row.case], 'seconds')} ({_over_torch(row.records, 'seconds')})"]
        for row in rows
    ]
    header = ["Model", *variants, _OVER_TORCH]
    return table("Seconds to compile: cold (second process)", header, body)


def disk_cache(rows: Sequence[Row], variants: Sequence[str]) -> str:
    """At small batch, each case was compiled before by the process that measured its cold start."""

    def cell(record: Mapping[str, Any]) -> str:
        if "error" in record:
            return _FAILED
        return "{hit} / {miss} / {bypass}".format_map(record["cache"])

    body = ([row.case.name, *(cell(row.records[v]) for v in variants)] for row in rows)
    title = "Disk cache in a second process: hits / misses / bypasses"
    return table(title, ["Model", *variants], body)


def eager_overhead(rows: Sequence[Row]) -> str:
    def cell(row: Row) -> str:
        ratio = row.hook_cost()
        return "{:+.1%} ({:+.1%} to {:+.1%})".format(*(r - 1 for r in ratio)) if ratio else _FAILED

    body = ([row.name, row.records[cases.REWRITTEN].get("functions"), cell(row)] for row in rows)
    header = ["Model", "Rewritten functions", "Time added"]
    return table("Eager mode with the import hook", header, body)


def microseconds(title: str, added: Mapping[str, Sequence[float]]) -> str:
    return table(title, ["Site", "µs added"], ([name, Figure.of(added[name])] for name in added))


def noise(rows: Sequence[Row]) -> str:
    gaps = figures.noise(rows)
    if not gaps:
        return f"Noise floor: unknown, since {cases.TORCH} failed."
    return (
        f"Noise floor: two processes that both run {cases.TORCH} differ by "
        f"{statistics.median(gaps):.1%} in the median row, and by at most {max(gaps):.1%}."
    )


def notes(cold: Cold, rows: Sequence[Row]) -> str:
    """Failures, and what each repair raises on inputs that the model rejects."""
    groups = [(row.name, row.records) for row in rows]
    groups += [(f"{case.name}, cold", records) for case, records in cold.items()]
    return "\n".join(
        f"- {name}, {variant} {verb}: {record[key]}"
        for key, verb in (("raises", "rejects bad inputs"), ("error", "FAILED"))
        for name, records in groups
        for variant, record in records.items()
        if key in record
    )


def _milliseconds(row: Row) -> str:
    times = row.records[cases.TORCH].get("times")
    return f"{statistics.median(times) * 1e3:.2f}" if times else _FAILED


def _seconds(record: Mapping[str, Any]) -> str:
    return _number(record.get("seconds"), ".1f")


def _over_torch(records: Mapping[str, Mapping[str, Any]], key: str) -> str:
    return _number(figures.over_torch(records, key), ".2f")


def _number(value: float | None, form: str, unit: float = 1) -> str:
    return _FAILED if value is None else format(value / unit, form)


def table(title: str, header: Sequence[str], body: Iterable[Sequence[object]]) -> str:
    lines = ["| " + " | ".join(map(str, cells)) + " |" for cells in (header, *body)]
    lines.insert(1, "|---" * len(header) + "|")
    return "\n".join([f"### {title}", "", *lines])
