"""Joins the code cells of a notebook into one Python module, and takes that apart again."""

from __future__ import annotations

import ast
import bisect
import itertools
import re
from collections.abc import Mapping
from dataclasses import dataclass

from transpile.analysis.facts import functions_in
from transpile.analysis.python.text import Text, first_line, last_line, parse
from transpile.engine.module import parse_module
from transpile.engine.runtime_import import LATE_IMPORT, is_late_after
from transpile.findings import RewriteError

_CELL_MAGIC = re.compile(r"\s*%%(\w*)")
_RUN_AS_THEY_STAND = {"capture", "debug", "prun", "time"}
_MOST_OPTIONS = 20
_MAGIC = re.compile(
    r"(?P<indent>[ \t]*)(?:"
    r"%%?(?:time|timeit|prun)[ \t]+(?:-\w+[ \t]*\d*[ \t]+)*(?P<timed>.*)"
    r"|[%!?].*|(?P<target>[\w\s,.*()\[\]]+)=[ \t]*[%!].*|[\w.*]+\?\??[ \t]*)"
)


class CellError(RewriteError):
    """Its line counts from the top of the cell."""

    def __init__(self, error: RewriteError, cell: int, line: int) -> None:
        super().__init__(error.cause, line, error.column)
        self.cell = cell


@dataclass(frozen=True)
class _Cell:
    number: int
    code: str
    """Python, line for line. Each line that stands for a magic ends in the mark."""
    magics: list[str]
    is_frozen: bool = False


class Joined:
    """The cells that hold Python, in order. They are keyed by their numbers."""

    def __init__(self, sources: Mapping[int, str]) -> None:
        self._mark = "end_of_cell"
        while any(self._mark in source for source in sources.values()):
            self._mark += "_"
        self._cells = [c for c in (self._read(*item) for item in sources.items()) if c]
        # A cell's last line has no newline, so a line added after it takes this one.
        gap = "\r\n" * 2 if any("\r\n" in cell.code for cell in self._cells) else "\n\n"
        # A statement, since a comment could move with the code below it.
        self._joint = gap + self._mark + gap
        self.source = self._joint.join(cell.code for cell in self._cells)
        self._starts = [1]
        for cell in self._cells:
            lines = re.findall(r"\r\n|\r|\n", cell.code + self._joint)
            self._starts.append(self._starts[-1] + len(lines))

    def place(self, line: int) -> tuple[int, int]:
        """The cell, and the line in it, for a line of `source`."""
        index = min(bisect.bisect(self._starts, line), len(self._cells)) - 1
        return self._cells[index].number, line - self._starts[index] + 1

    def kept(self) -> list[str]:
        """The functions that hold a magic, which may read and assign any of their variables."""
        names = []
        for cell in (cell for cell in self._cells if cell.magics or cell.is_frozen):
            text = Text(cell.code)
            for name, function, _ in functions_in(parse(cell.code).body):
                lines = map(text.line, range(first_line(function), last_line(function) + 1))
                if cell.is_frozen or any(line.endswith(self._mark) for line in lines):
                    names.append(name)
        return names

    def changed_cells(self, code: str) -> dict[int, str]:
        """The new source of each cell that differs in `code`, a rewritten `source`."""
        changed = {}
        for cell, new in zip(self._cells, code.split(self._joint), strict=True):
            if new != cell.code and not cell.is_frozen:
                new = self._with_import_judged_in_cell(new, cell)
                first, *rest = re.split(rf"(?<![^\r\n])[^\r\n]*{self._mark}(?![^\r\n])", new)
                changed[cell.number] = first + "".join(
                    magic + part for magic, part in zip(cell.magics, rest, strict=True)
                )
        return changed

    def _with_import_judged_in_cell(self, new: str, cell: _Cell) -> str:
        """Linters let each cell begin with imports, and pass over its magics."""
        text, above = Text(new), list[ast.stmt]()
        for statement in parse(new).body:
            line = text.line(last_line(statement))
            is_added = line.endswith(LATE_IMPORT) and line not in cell.code
            if is_added and isinstance(statement, ast.ImportFrom) and not is_late_after(above):
                return new.replace(line, line.removesuffix(LATE_IMPORT), 1)
            if isinstance(statement, ast.Assign) or not line.endswith(self._mark):
                above.append(statement)
        return new

    def _read(self, number: int, source: str) -> _Cell | None:
        magic = _CELL_MAGIC.match(source)
        if magic and magic[1] == "timeit":
            # Its names stay inside it, but it may script what other cells define.
            setup, _, rest = source[magic.end() :].partition("\n")
            body = self._read(number, rest)
            code = f"while {_scripting_in(setup) or 0}:\n "
            code += (body.code if body else "").replace("\n", "\n ") + "\n pass"
            return _Cell(number, code, [], is_frozen=True)
        if magic and magic[1] not in _RUN_AS_THEY_STAND:
            return None
        try:
            return self._masked(number, source)
        except RewriteError as error:
            # `pip install x` is an automagic, and a half-written cell has never run.
            if re.search(r"^\s*(async\s+)?def\s|\bjit\b", source, re.MULTILINE):
                raise CellError(error, number, error.line) from None
            return None

    def _masked(self, number: int, source: str) -> _Cell:
        """Only what Python rejects is a magic: a line inside brackets may start with `%` too."""
        pieces = re.split(r"(\r\n|\r|\n)", source)
        lines = pieces[::2]
        magics: dict[int, str] = {}
        while True:
            pieces[::2] = lines
            try:
                parse(code := "".join(pieces))
                index = len(lines)
            except SyntaxError as error:
                index = (error.lineno or 1) - 1
            except (ValueError, RecursionError, MemoryError):
                index = len(lines)
            found = index < len(lines) and index not in magics and _MAGIC.fullmatch(lines[index])
            if not found:
                parse_module(code)  # Says what is still wrong, if anything.
                return _Cell(number, code, [magics[index] for index in sorted(magics)])
            stand_in = _stand_in(found)
            while True:
                magics[index] = lines[index]
                lines[index] = f"{stand_in}  # {self._mark}"
                if not magics[index].endswith("\\") or (index := index + 1) == len(lines):
                    break
                stand_in = found["indent"] + "pass"


def _stand_in(magic: re.Match[str]) -> str:
    """Python that shows the analysis what the magic binds and calls."""
    statement = magic["timed"] or (magic["target"] and f"{magic['target']}= get_ipython()") or ""
    body = _statements(statement)
    if not (len(body) == 1 and isinstance(body[0], ast.Assign | ast.Expr | ast.Import)):
        statement = "pass"
    if statement != magic["timed"] and (calls := _scripting_in(magic[0])):
        statement = f"{calls}; {statement}"
    return magic["indent"] + statement


def _scripting_in(line: str) -> str:
    """The calls in a magic that may script something, as one expression.

    Options differ between magics, so the code is the longest end of the line that is Python.
    """
    if "script" in line:
        for word in itertools.islice(re.finditer(r"(?<!\S)\S", line), _MOST_OPTIONS):
            if body := _statements(code := line[word.start() :]):
                nodes = (node for statement in body for node in ast.walk(statement))
                calls = (ast.get_source_segment(code, n) for n in nodes if isinstance(n, ast.Call))
                if listed := ", ".join(call for call in calls if call and "script" in call):
                    return f"[{listed}]"
    return ""


def _statements(code: str) -> list[ast.stmt]:
    try:
        return parse(code).body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return []
