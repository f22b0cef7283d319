"""The output formats that print one document at the end: JSON and SARIF.

People save these. A later release may add fields and statuses under the same `VERSION`, and
raises it only where an older reader would misunderstand the document.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any
from urllib.parse import quote

from transpile.codemod.job import MOVED_IMPORT
from transpile.codemod.notes import Note
from transpile.codemod.output.line_formats import in_repository

FORMAT = "transpile-findings"
VERSION = 1

_SARIF_SCHEMA = (
    "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
)
_Object = dict[str, Any]


def as_json(notes: Sequence[Note], summary: Mapping[str, int]) -> str:
    findings = list(map(_finding, notes))
    return _dumped({"format": FORMAT, "version": VERSION, "findings": findings, "summary": summary})


def _dumped(document: _Object) -> str:
    """In a log, "##[" would start a command. The escape reads back as the same text."""
    return json.dumps(document, indent=2).replace("##", "#\\u0023")


def _finding(note: Note) -> _Object:
    path = note.path.as_posix()
    return {
        "status": note.status,
        "path": _unicode(path),
        **({} if _unicode(path) == path else {"path_hex": os.fsencode(path).hex()}),
        "cell": note.cell,
        "line": note.line,
        "column": note.column,
        "rule": note.rule,
        "message": _unicode(note.message),
        "advice": _unicode(note.advice) or None,
    }


def _unicode(text: str) -> str:
    """An undecodable name holds lone surrogates, which strict JSON readers reject."""
    return text.encode("utf-8", "backslashreplace").decode()


def as_sarif(notes: Sequence[Note]) -> str:
    from importlib.metadata import version

    results = [_result(note) for note in notes if note.status != "error"]
    errors = [_entry(note, "error") for note in notes if note.status == "error"]
    rules = _rules({result["ruleId"] for result in results})
    run = {
        "tool": {"driver": {"name": "transpile", "version": version("transpile"), "rules": rules}},
        "invocations": [{"executionSuccessful": not errors, "toolExecutionNotifications": errors}],
        "columnKind": "unicodeCodePoints",
        "results": results,
    }
    return _dumped({"$schema": _SARIF_SCHEMA, "version": "2.1.0", "runs": [run]})


def _rules(names: Collection[str]) -> list[_Object]:
    from transpile.engine.registry import load_rules

    summaries = dict([MOVED_IMPORT, *((rule.name, rule.summary) for rule in load_rules())])
    summaries["left"] = "a measured break that no rule was asked about"
    return [{"id": name, "shortDescription": _message(summaries[name])} for name in sorted(names)]


def _result(note: Note) -> _Object:
    entry = _entry(note, "warning" if note.is_repair else "note")
    return {"ruleId": note.rule or note.status, **entry, "properties": {"status": note.status}}


def _entry(note: Note, level: str) -> _Object:
    path, text = in_repository(note.path), note.prose
    uri = path.as_uri() if path.is_absolute() else quote(os.fsencode(path.as_posix()))
    location: _Object = {"artifactLocation": {"uri": uri}}
    if note.cell is not None:  # A line of a cell is not that line of the file.
        text = f"cell {note.cell}, line {note.line}: {text}"
    elif note.line:
        column = {"startColumn": note.column} if note.column else {}
        location["region"] = {"startLine": note.line, **column}
    return {
        "level": level,
        "message": _message(text),
        "locations": [{"physicalLocation": location}],
    }


def _message(text: str) -> _Object:
    """SARIF reads `{0}` as a placeholder and `[a](b)` as a link, and source may hold either."""
    return {"text": re.sub(r"[{}]", r"\g<0>\g<0>", _unicode(text)).replace("](", "] (")}
