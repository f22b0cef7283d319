"""Reads the cells of a Jupyter notebook, and changes their source and no other byte of it."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from transpile.findings import RewriteError

Span = tuple[int, int]
_GAP = re.compile(r"[ \t\r\n]*(?:[,:][ \t\r\n]*)?")
_DECODER = json.JSONDecoder()
_DAMAGED = "its JSON is damaged or cut short ({})"
_POINTER_START = "version https://git-lfs."
_POINTER = "it is a Git LFS pointer; run `git lfs pull`, or list it under `exclude`"


class Notebook:
    """Raises RewriteError unless `text` is a notebook in nbformat 4."""

    def __init__(self, text: str) -> None:
        self._text = text
        try:
            document = json.loads(text or '{"cells": []}')  # Editors create it empty.
        except json.JSONDecodeError as error:
            cause = _POINTER if text.startswith(_POINTER_START) else _DAMAGED.format(error.msg)
            raise RewriteError(f"not a notebook: {cause}", error.lineno, error.colno) from None
        except (RecursionError, ValueError):
            raise RewriteError("not a notebook: its JSON is past Python's limits") from None
        cells = _entry(document, "cells")
        if not isinstance(cells, list):
            is_old = _entry(document, "worksheets") is not None
            advice = "the notebook predates nbformat 4; open it in Jupyter and save it"
            raise RewriteError(advice if is_old else "not a notebook: it has no list of cells")
        self.sources: dict[int, str] = {}
        """That of each Python cell, by its number among all the cells, from 1."""
        metadata = _entry(document, "metadata")
        kernel = _entry(metadata, "kernelspec", "language")
        kernel = kernel or _entry(metadata, "language_info", "name") or "python"
        for number, cell in enumerate(cells, start=1):
            if (kind := _entry(cell, "cell_type")) not in ("code", "markdown", "raw"):
                raise RewriteError(f"not a notebook: cell {number} has the type {kind!r}")
            language = _entry(cell, "metadata", "vscode", "languageId") or kernel
            if kind == "code" and str(language).lower().startswith("python"):
                self.sources[number] = _source(cell, number)

    def with_sources(self, sources: Mapping[int, str]) -> str:
        """The text of the notebook, with these sources in these cells."""
        text, pieces, position = self._text, [], 0
        cells = self._members(len(text) - len(text.lstrip()))["cells"]
        for number, (start, _) in enumerate(self._items(cells[0]), start=1):
            if number in sources:
                old = self._members(start)["source"]
                pieces += [text[position : old[0]], self._written(sources[number], old)]
                position = old[1]
        return "".join([*pieces, text[position:]])

    def _written(self, source: str, old: Span) -> str:
        """In the style of the old value: a string or a list, with its spacing and escapes."""
        text, escapes = self._text, self._text.isascii()
        if text[old[0]] == '"':
            return json.dumps(source, ensure_ascii=escapes)
        items = list(self._items(old[0]))
        literals = {json.loads(text[start:end]): text[start:end] for start, end in items}
        opening, closing = text[old[0] : items[0][0]], text[items[-1][1] : old[1]]
        comma = text[items[0][1] : items[1][0]] if items[1:] else f",{opening[1:]}"
        lines = re.findall(r"[^\n]*\n|[^\n]+", source)
        written = (literals.get(line) or json.dumps(line, ensure_ascii=escapes) for line in lines)
        return opening + comma.join(written) + closing

    def _items(self, start: int) -> Iterator[Span]:
        """Where each item of an array stands, or each key and value of an object."""
        end = start + 1
        while (gap := _GAP.match(self._text, end)) and self._text[gap.end()] not in "]}":
            _, end = _DECODER.raw_decode(self._text, gap.end())
            yield gap.end(), end

    def _members(self, start: int) -> dict[str, Span]:
        spans = self._items(start)
        return {json.loads(self._text[slice(*key)]): next(spans) for key in spans}


def _entry(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _source(cell: object, number: int) -> str:
    source = _entry(cell, "source") or []
    lines = source if isinstance(source, list) else [source]
    if not all(isinstance(line, str) for line in lines):
        raise RewriteError(f"not a notebook: the source of cell {number} is not text")
    return "".join(lines)
