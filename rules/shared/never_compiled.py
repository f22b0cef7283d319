"""Signs that a site is never compiled, for `Rule.never_compiled`, and signs that it is."""

from __future__ import annotations

from typing import Any

from transpile.analysis.heuristics import never_compiled as signs
from transpile.rule import Site


def in_setup_code(site: Site[Any]) -> str | None:
    return site.facts.guess(signs.as_setup)


def in_driver(site: Site[Any]) -> str | None:
    return site.facts.guess(signs.as_driver)


def around_a_model(site: Site[Any]) -> str | None:
    return site.facts.guess(signs.as_decoding_or_scoring)


def in_constructor(site: Site[Any]) -> str | None:
    return "it is a constructor" if site.function.name == "__init__" else None


def runs_in_forward(site: Site[Any]) -> bool:
    return not site.guess(lambda site: not signs.runs_in_forward(site.facts.scope))


def is_reached_from_forward(site: Site[Any]) -> bool:
    return not site.guess(lambda site: not signs.is_reached_from_forward(site.facts.whole.scope))
