"""The work on one file. Jobs share no state and print nothing, so they can run anywhere."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path

from transpile.codemod import files
from transpile.codemod.measured import Left, Measured
from transpile.findings import Finding, Result, RewriteError


@dataclass(frozen=True)
class Failure:
    """Why a file stays as it was."""

    cause: str
    position: tuple[int, int] | None = None


@dataclass(frozen=True)
class Outcome:
    """What became of a file. After a failure `new` equals `old`."""

    path: Path
    old: bytes = b""
    new: bytes = b""
    findings: tuple[Finding, ...] = ()
    left: tuple[Left, ...] = ()
    failure: Failure | None = None

    @property
    def changed(self) -> bool:
        return self.new != self.old


@dataclass(frozen=True)
class Job:
    """A file, and how to rewrite it."""

    path: Path
    plain: bool
    line_length: int | None
    ignore: tuple[str, ...]
    keep: tuple[str, ...]
    enable: tuple[str, ...] = ()
    measured: Measured | None = None
    """If given, only these breaks are repaired."""
    vendored_in: str | None = None

    def run(self, *, write: bool) -> Outcome:
        """Reads and rewrites the file, and stores the result if `write` is set."""
        if self.path.suffix == ".ipynb":  # As JSON it would pass for Python with nothing to fix.
            return Outcome(self.path, failure=Failure("notebooks are not supported"))
        try:
            outcome = self.run_on(self.path.read_bytes())
        except OSError as error:
            return unreadable(self.path, error)
        if write and outcome.changed:
            try:
                files.replace(self.path, outcome.old, outcome.new)
            except (OSError, files.WriteRefused) as error:
                failure = Failure(f"cannot write: {getattr(error, 'strerror', None) or error}")
                return replace(outcome, new=outcome.old, findings=(), failure=failure)
        return outcome

    def run_on(self, old: bytes) -> Outcome:
        """Rewrites `old` as the contents of the file."""
        try:
            return Outcome(self.path, old, *self._rewrite(old))
        except RewriteError as error:
            failure = Failure(error.cause, (error.line, error.column))
        except Exception as error:  # A fault in one rule, on one file, must not end the run.
            failure = Failure(f"internal error, please report it: {error!r}")
        return Outcome(self.path, old, old, failure=failure)

    def _rewrite(self, old: bytes) -> tuple[bytes, tuple[Finding, ...], tuple[Left, ...]]:
        # A run that the cache answers makes jobs too, and must not wait for the engine to load.
        from transpile.engine.vendored import importing_copy

        source, encoding = files.decode(old)
        result, left = self._result(source)
        code = importing_copy(result.code, self.vendored_in)
        if code == source:
            return old, result.findings, left
        if source.encode(encoding) != old:
            raise RewriteError(f"saving as {encoding} would alter other text; convert to UTF-8")
        return code.encode(encoding), result.findings, left

    def _result(self, source: str) -> tuple[Result, tuple[Left, ...]]:
        from transpile.engine import rewrite

        if self.measured is None:
            result = rewrite(
                source,
                plain=self.plain,
                line_length=self.line_length,
                ignore=self.ignore,
                keep=self.keep,
                enable=self.enable,
            )
            return result, ()
        from transpile.codemod.located import Located
        from transpile.engine.module import rewrite_module
        from transpile.engine.registry import select_rules

        located = Located(self.path, source, self.measured, self.plain)
        rules = select_rules(self.ignore, self.enable)
        result = rewrite_module(
            source, rules, self.plain, self.line_length, self.keep, located.observed
        )
        return result, located.left(result.findings, self.keep)


def unreadable(path: Path, error: OSError) -> Outcome:
    """The outcome for a file or directory that cannot be opened."""
    return Outcome(path, failure=Failure(f"cannot read: {error.strerror}"))
