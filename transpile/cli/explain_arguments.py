"""Checks the command line of `transpile explain`, so that no long run ends in a typing error."""

from __future__ import annotations

import argparse
import importlib.util
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from transpile.cli.errors import UsageError
from transpile.hook.loader import checked_opt_ins
from transpile.saved_report import ReportError, SavedBreak, saved_breaks

_FLAGS = ("--baseline", "--html", "--json", "--latency")


@dataclass(frozen=True)
class Script:
    target: str
    arguments: Sequence[str]
    is_module: bool
    calls: int
    stop_after: int


@dataclass(frozen=True)
class Request(Script):
    """Paths are absolute, since the script may change the working directory."""

    latency: bool
    backend: str | None
    enable: Sequence[str]
    json: Path | None
    html: Path | None
    baseline: Sequence[SavedBreak] | None

    @property
    def misplaced(self) -> list[str]:
        """The script's arguments that may have been meant for us."""
        return [flag for word in self.arguments if (flag := word.partition("=")[0]) in _FLAGS]


def script_from(options: argparse.Namespace, verb: str) -> Script:
    words = options.program[1:] if options.program[:1] == ["--"] else options.program
    if not words:
        raise UsageError(f"name a script to {verb}, or a module with -m")
    if not options.is_module and not os.path.isfile(words[0]):
        problem = "it is a directory" if os.path.isdir(words[0]) else "no such file"
        raise UsageError(f"cannot run {words[0]}: {problem}")
    if options.calls < 1:
        raise UsageError("--calls must be at least 1")
    if options.stop_after < 0:
        raise UsageError("--stop-after must be at least 0")
    return Script(words[0], words[1:], options.is_module, options.calls, options.stop_after)


def request_from(options: argparse.Namespace) -> Request:
    script = script_from(options, "explain")
    if "" in (options.json, options.html, options.baseline):
        raise UsageError("a path is empty")
    json, html = (_output(name, script.target) for name in (options.json, options.html))
    if json and json == html:
        raise UsageError("--json and --html name the same file")
    try:
        enable = checked_opt_ins(options.enable)
        baseline = saved_breaks(Path(options.baseline)) if options.baseline else None
    except (ReportError, ValueError) as error:
        raise UsageError(error) from None
    if not importlib.util.find_spec("torch"):
        raise UsageError("explain needs torch, which is not installed")
    return Request(
        **vars(script),
        latency=options.latency,
        backend=options.backend,
        enable=enable,
        json=json,
        html=html,
        baseline=baseline,
    )


def _output(name: str | None, script: str) -> Path | None:
    if name is None:
        return None
    path = Path(os.path.abspath(name))
    # As in `explain --json train.py config.yaml`, where the file's name was left out.
    if path.suffix == ".py" or os.path.realpath(path) == os.path.realpath(script):
        raise UsageError(f"will not write a report over the source file {name}")
    if name == "-":
        raise UsageError("name a file, since standard output carries the script's output")
    if path.is_dir():
        raise UsageError(f"cannot write {name}: it is a directory")
    if not path.parent.is_dir():
        raise UsageError(f"cannot write {name}: its directory does not exist")
    return path
