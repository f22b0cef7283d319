"""Prints findings, failures and the summary line."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import TextIO

from transpile.codemod.job import Outcome
from transpile.codemod.measured import Left
from transpile.codemod.terminal import Style, print_line


class Report:
    """Prints each outcome as it arrives, and keeps count."""

    def __init__(self, stream: TextIO, *, show_refused: bool) -> None:
        self._stream = stream
        self._show_refused = show_refused
        self._files = self._fixes = self._refusals = self._left = 0
        self.changed = self.failed = 0

    def add(self, outcome: Outcome) -> None:
        if failure := outcome.failure:
            self.failed += 1
            place = ":".join(map(str, [outcome.path, *(failure.position or ())]))
            print_line(sys.stderr, (place, Style.BOLD), ("error", Style.RED), (failure.cause, None))
            return
        self._files += 1
        self.changed += outcome.changed
        advised = {""}  # Each piece of advice is given once in a file.
        for finding in outcome.findings:
            self._fixes += finding.fixed
            self._refusals += not finding.fixed
            place = f"{outcome.path}:{finding.line}:{finding.column}"
            if finding.fixed or self._show_refused:
                rule = (finding.rule, Style.CYAN if finding.fixed else Style.YELLOW)
                message = finding.message if finding.fixed else f"refused: {finding.message}"
                print_line(self._stream, (place, Style.BOLD), rule, (message, None))
                if finding.advice not in advised:
                    advised.add(finding.advice)
                    print_line(self._stream, ("    by hand:", Style.GREEN), (finding.advice, None))
        self.add_left(outcome.left)

    def add_left(self, breaks: Iterable[Left]) -> None:
        for left in breaks:
            self._left += 1
            place = f"{left.path}:{left.line}", Style.BOLD
            print_line(self._stream, place, ("left:", Style.YELLOW), (left.reason, None))

    def summarise(self, *, applied: bool, excluded: int, if_empty: str) -> None:
        files = _count(self._files, "file")
        if self.changed:
            verb = "Fixed" if applied else "Can fix"
            parts = [f"{verb} {_count(self._fixes, 'site')} in {self.changed} of {files}"]
        elif self._files:
            parts = [f"Nothing to fix in {files}"]
        else:
            parts = ["Nothing checked" if self.failed or excluded or self._left else if_empty]
        if self._refusals:
            hint = "" if self._show_refused else " (--show-refused says why)"
            parts.append(f"{_count(self._refusals, 'site')} refused{hint}")
        if self._left:
            parts.append(f"{_count(self._left, 'break')} left")
        if excluded:
            parts.append(f"{_count(excluded, 'file')} excluded")
        if self.failed:
            parts.append(f"{_count(self.failed, 'file')} failed")
        print_line(self._stream, ("; ".join(parts) + ".", Style.BOLD))


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
