"""The checks that only read the rewritten files."""

from __future__ import annotations

import tokenize
import warnings
from collections import Counter
from pathlib import Path

from benchmarks.ecosystem.libraries import Copies
from benchmarks.ecosystem.verdicts import Verdict


def files_compile(copies: Copies) -> Verdict:
    files, faults = copies.rewritten(), []
    for file in files:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                compile((copies.after / file).read_bytes(), file, "exec", dont_inherit=True)
        except SyntaxError as error:
            faults.append(f"{file}:{error.lineno} {error.msg}")
    return Verdict(f"{len(files)} rewritten files", faults)


def comments_stay(copies: Copies) -> Verdict:
    count, faults = 0, []
    for file in copies.rewritten():
        old, new = _comments(copies.before / file), _comments(copies.after / file)
        count += old.total()
        faults += [f"{file} lost `{comment}`" for comment in (old - new).elements()]
    return Verdict(f"{count} comments in rewritten files", faults)


def _comments(file: Path) -> Counter[str]:
    found: Counter[str] = Counter()
    with file.open("rb") as source:
        try:
            for token in tokenize.tokenize(source.readline):
                if token.type == tokenize.COMMENT:
                    found[token.string.rstrip()] += 1
        except (SyntaxError, tokenize.TokenError):  # The rest of its comments count as lost.
            pass
    return found
