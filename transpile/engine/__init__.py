"""From source to rewritten source. The codemod and both hooks come through `rewrite_module`."""

from __future__ import annotations

from collections.abc import Collection

from transpile.analysis.evidence import Guessed
from transpile.engine.module import rewrite_module
from transpile.engine.registry import select_rules
from transpile.findings import Result

__all__ = ["rewrite"]


def rewrite(
    source: str,
    *,
    plain: bool = False,
    line_length: int | None = 88,
    ignore: Collection[str] = (),
    keep: Collection[str] = (),
    enable: Collection[str] = (),
) -> Result:
    """Repairs the graph breaks in the source of one module.

    Args:
        plain: Write bare torch operations, on assumptions that each finding names.
        line_length: The width for new statements. None leaves them as the rules wrote them.
        ignore: Names of rules to leave out.
        keep: Patterns for the qualified names of functions and classes to leave alone.
        enable: Names of opt-in rules to turn on. `ignore` overrides it.

    Raises:
        RewriteError: The source is not valid Python.
        ValueError: `ignore` or `enable` holds a wrong name.
    """
    rules, evidence = select_rules(ignore, enable), Guessed(lists_skipped=True)
    return rewrite_module(source, rules, plain, line_length, keep, evidence)
