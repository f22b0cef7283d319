"""Runs `transpile fix` over copies of pinned libraries, and checks that it harmed nothing."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import platformdirs

from benchmarks.ecosystem import behaviour, fixing, linters, sample, texts
from benchmarks.ecosystem.libraries import LIBRARIES, Copies, copies_of, install
from benchmarks.ecosystem.verdicts import Verdict

CHECKS: dict[str, Callable[[Copies], Verdict]] = {
    "fix": fixing.first_run,
    "compile": texts.files_compile,
    "again": fixing.second_run,
    "comments": texts.comments_stay,
    "import": behaviour.modules_import,
    "torchscript": behaviour.scripts_compile,
    "doctests": behaviour.doctests_pass,
    "ruff": linters.ruff_is_content,
    "mypy": linters.mypy_is_content,
}


def check(copies: Copies, names: Iterable[str]) -> int:
    """Prints each verdict, and returns the number of faults."""
    print(copies.library.name, copies.library.version, flush=True)
    count = 0
    for name in names:
        try:
            verdict = CHECKS[name](copies)
        except RuntimeError as error:
            verdict = Verdict("the check could not finish", [str(error)])
        count += len(verdict.faults)
        print(f"  {'FAILED' if verdict.faults else 'ok':6} {name:11} {verdict.summary}")
        print("".join(f"    {fault}\n" for fault in verdict.faults), end="", flush=True)
    return count


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    packages = install(options.cache.resolve())
    names = [name for name in CHECKS if name in options.checks]
    faults, done = 0, []
    for library in (each for each in LIBRARIES if each.name in options.libraries):
        copies = copies_of(library, packages, fresh="fix" in names)
        if "fix" not in names and not fixing.findings_file(copies).exists():
            raise SystemExit(f"{library.name} has not been rewritten: add `fix` to --checks")
        faults += check(copies, names) if names else 0
        done.append(copies)
    for number, edit in enumerate(sample.drawn(done, options.seed, options.sample), start=1):
        print(f"\n{number}. {sample.shown(edit)}")
    print(f"\nFaults: {faults}. The copies are in {packages.parent}.")
    return 1 if faults else 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="scripts/ecosystem", description=__doc__)
    libraries = [library.name for library in LIBRARIES]
    parser.add_argument("--libraries", nargs="+", choices=libraries, default=libraries)
    parser.add_argument(
        "--checks",
        nargs="*",
        choices=list(CHECKS),
        default=list(CHECKS),
        help="without `fix`, they look at what the last run wrote",
    )
    parser.add_argument("--sample", type=int, default=0, metavar="N", help="show N random edits")
    parser.add_argument("--seed", type=int, default=0, help="for --sample")
    parser.add_argument(
        "--cache",
        type=Path,
        default=platformdirs.user_cache_path("transpile-ecosystem"),
        help="the folder for the packages and their copies (default: %(default)s)",
    )
    return parser


if __name__ == "__main__":
    sys.exit(main())
