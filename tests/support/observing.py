"""Source in which a comment such as `#! branch flag x` says what a run saw on that line."""

import re
from textwrap import dedent

from transpile.observations import BreakKind, Observation


def observed(annotated):
    """The source without those comments, and the observations."""
    lines = dedent(annotated).lstrip("\n").split("\n")
    found = ((n, re.search(r"#! (\w+)(.*)", line)) for n, line in enumerate(lines, 1))
    seen = [Observation(n, BreakKind(m[1]), frozenset(m[2].split())) for n, m in found if m]
    return re.sub(r" *#!.*", "", "\n".join(lines)), seen
