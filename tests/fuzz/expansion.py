"""Reads the grammar in `grammar/*.txt`, and expands its symbols at random.

An entry is `symbol [weight] [trait ...]: text`, with the text on that line or indented below it.
It is drawn only for a program that has all its traits. Text that uses `self` needs `module`, and
`nest` runs out with depth. In the text, `$name` is a symbol, and `$name1` is drawn once per entry.
"""

import functools
import random
import re
import textwrap
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

_ENTRY = re.compile(r"^([\w.]+)(?: (\d+))?([\w ]*):(.*(?:\n    .*)*)", re.MULTILINE)
_SYMBOL = re.compile(r"(^ +)?\$([a-z]+)(\d?)", re.MULTILINE)


@dataclass(frozen=True)
class Entry:
    weight: int
    traits: frozenset[str]
    text: str


@functools.cache
def grammar() -> dict[str, list[Entry]]:
    entries = defaultdict(list)
    for path in sorted(Path(__file__).with_name("grammar").glob("*.txt")):
        for symbol, weight, traits, text in _ENTRY.findall(path.read_text()):
            needs = frozenset(traits.split() + ["module"] * ("self." in text))
            entries[symbol].append(Entry(int(weight or 1), needs, textwrap.dedent(text).strip()))
    return dict(entries)


@dataclass
class Expander:
    rng: random.Random
    traits: set[str]
    fixed: dict[str, str]

    def expand(self, symbol: str, depth: int = 2) -> str:
        if symbol in self.fixed:
            return self.fixed[symbol]
        traits = self.traits | ({"nest"} if depth else set())
        entries = [entry for entry in grammar()[symbol] if entry.traits <= traits]
        (entry,) = self.rng.choices(entries, [entry.weight for entry in entries])
        drawn: dict[str, str] = {}

        def fill(match: re.Match[str]) -> str:
            indent, name, label = match.groups("")
            if not label or name + label not in drawn:
                drawn[name + label] = self.expand(name, depth - ("nest" in entry.traits))
            return textwrap.indent(drawn[name + label], indent)

        return _SYMBOL.sub(fill, entry.text)
