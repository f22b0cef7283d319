"""Matches the breaks of a report with the lines of one file, and with its findings."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from transpile.analysis import evidence
from transpile.analysis.python.text import Text
from transpile.analysis.torchscript.compiled_code import may_script, scripted_names
from transpile.codemod.from_report.measured import Measured
from transpile.codemod.from_report.relocation import Relocator, all_functions
from transpile.engine.focus import findings_at
from transpile.engine.matcher import is_listed
from transpile.engine.module import BOM, parse_module
from transpile.findings import Finding
from transpile.observations import Observation

_Left = tuple[int, str]
"""The line of a break that no rule was asked about, and why."""


class Located:
    """The breaks of one file, at the lines that they have now. Raises RewriteError."""

    def __init__(self, source: str, measured: Measured, plain: bool) -> None:
        self._text = Text(source.removeprefix(BOM))
        self._tree = parse_module(self._text.source)
        self.observed: list[Observation] = []
        self._lost: list[_Left] = []
        # Several models may run a line. It counts as kept if any of them kept it.
        kept = {site.observation for site in measured.sites if site.status == "kept"}
        ahead = {site.observation for site in measured.sites if site.repair == "ahead"}
        relocator = Relocator(self._text, self._tree, measured.sites)
        for site in measured.sites:
            found = relocator.find(site, measured.is_newer)
            is_kept = site.observation in kept
            if isinstance(found, str):
                self._lost.append((site.observation.line, found))
            elif plain and is_kept:
                reason = "the run found no exact repair, so a plain one would not be safe"
                self._lost.append((found, reason))
            elif plain and site.observation in ahead:
                reason = "the run decided it ahead of the graph, which plain torch cannot do"
                self._lost.append((found, reason))
            else:
                seen = replace(site.observation, line=found, is_unrepaired=is_kept)
                self.observed.append(replace(seen, is_decided_ahead=site.observation in ahead))
        self.evidence = evidence.Measured(self.observed)

    def left(self, findings: Sequence[Finding], keep: Collection[str]) -> list[_Left]:
        """The breaks that `findings` do not account for."""
        return sorted({*self._lost, *self._unanswered(findings, keep)})

    def _unanswered(self, findings: Sequence[Finding], keep: Collection[str]) -> Iterator[_Left]:
        functions = list(all_functions(self._tree.body))
        scripted = scripted_names(self._tree) if may_script(self._text.source) else ()
        for line in {seen.line for seen in self.observed}:
            around = [function for function in functions if line in function.lines]
            if not around:
                yield line, "only code inside a `def` is rewritten"
            elif is_listed(around[-1].name, [*keep, *scripted]):
                yield line, "TorchScript, Triton or `keep` reaches the function"
            elif not findings_at(around[0].node, line, findings):
                yield line, "no rule that is on here repairs this break"
