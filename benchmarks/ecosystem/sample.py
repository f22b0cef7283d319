"""Draws edits at random, and shows each as a maintainer would meet it in a review."""

from __future__ import annotations

import ast
import difflib
import random
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from benchmarks.ecosystem.fixing import findings_file
from benchmarks.ecosystem.libraries import Copies

_FINDING = re.compile(r"^(\S+\.py):(\d+):(\d+):? ([a-z-]+) (?!refused:)", re.M)
_CONTEXT = 4


@dataclass(frozen=True)
class Edit:
    """One site that `fix` reported as repaired, at its place in the untouched file."""

    file: str
    line: int
    column: int
    rule: str
    copies: Copies

    def __str__(self) -> str:
        return f"{self.file}:{self.line}:{self.column} {self.rule}"


def edits_in(copies: Copies) -> list[Edit]:
    found = _FINDING.findall(findings_file(copies).read_text())
    places = sorted((file, int(line), int(column), rule) for file, line, column, rule in found)
    return [Edit(*place, copies) for place in places]


def drawn(libraries: Iterable[Copies], seed: int, count: int) -> list[Edit]:
    """Every edit is as likely as any other, whatever its library."""
    edits = [edit for copies in libraries for edit in edits_in(copies)]
    return random.Random(seed).sample(edits, min(count, len(edits)))


def shown(edit: Edit) -> str:
    old, new = ((side / edit.file).read_text() for side in (edit.copies.before, edit.copies.after))
    around = [
        node.name
        for node in ast.walk(ast.parse(old))
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)
        and node.lineno <= edit.line <= (node.end_lineno or 0)
    ]
    lines = _nearest_hunk(old.split("\n"), new.split("\n"), edit.line - 1)
    return "\n".join([f"{edit} in {'.'.join(around)}", *lines])


def _nearest_hunk(old: list[str], new: list[str], index: int) -> Iterator[str]:
    hunks = difflib.SequenceMatcher(None, old, new).get_grouped_opcodes(_CONTEXT)
    hunk = min(hunks, key=lambda hunk: max(hunk[0][1] - index, index - hunk[-1][2], 0))
    for tag, start, end, new_start, new_end in hunk:
        yield from (f"{' ' if tag == 'equal' else '-'}{line}" for line in old[start:end])
        yield from (f"+{line}" for line in new[new_start:new_end] if tag != "equal")
