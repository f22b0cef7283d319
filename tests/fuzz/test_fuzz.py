"""A few generated programs, and every one that once failed. sweep.py runs many more."""

import functools
from pathlib import Path

import pytest

from fuzz.check import check
from fuzz.generator import generate

SEEDS = range(40)
FOUND = sorted(Path(__file__).with_name("found").glob("*.py"))


@functools.cache
def verdict_for(seed):
    return check(generate(seed))


@pytest.mark.parametrize("seed", SEEDS)
def test_a_generated_program_keeps_the_promise(seed):
    verdict = verdict_for(seed)
    assert not verdict.failure, f"{verdict.detail}\n\n{generate(seed)}"


def test_most_programs_end_as_one_graph():
    """A runtime that refused every site would pass the test above."""
    kept = {seed: verdict_for(seed).reasons for seed in SEEDS if not verdict_for(seed).one_graph}
    assert len(kept) <= 0.4 * len(SEEDS), kept


@pytest.mark.parametrize("path", FOUND, ids=lambda path: path.stem)
def test_a_program_that_once_failed(path):
    verdict = check(path.read_text(), via="compile" if path.stem.endswith("via_compile") else "fix")
    assert not verdict.failure, verdict.detail
