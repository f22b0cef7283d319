"""The bytes of a set of files, to be searched for names."""

from __future__ import annotations

import hashlib
import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

# An index costs about as much as this many scans.
_SCANS_BEFORE_INDEX = 150
_WORD = re.compile(rb"\w+")
_COMPILED = re.compile(rb"compile\(\s*(?:model\s*=\s*)?([\w.]+)")


class Sources:
    def __init__(self, contents: dict[Path, bytes]) -> None:
        self.contents = contents
        self._scans = 0

    @cached_property
    def state(self) -> bytes:
        digests = [(file, hashlib.sha256(data).digest()) for file, data in self.contents.items()]
        return hashlib.sha256(ascii(digests).encode()).digest()

    @cached_property
    def compiled(self) -> set[str]:
        """The last name of all that is passed to `compile`, such as `generate`."""
        paths = (path for data in self.contents.values() for path in _COMPILED.findall(data))
        return {path.decode().rpartition(".")[2] for path in paths}

    def holding(self, name: str) -> Sequence[Path]:
        """The files in which an ASCII name stands as a word."""
        self._scans += 1
        if self._scans > _SCANS_BEFORE_INDEX:
            return self._index.get(name.encode(), ())
        word, pattern = name.encode(), as_word(name)
        return [f for f, data in self.contents.items() if word in data and pattern.search(data)]

    @cached_property
    def _index(self) -> dict[bytes, list[Path]]:
        index = defaultdict(list)
        for file, data in self.contents.items():
            for word in set(_WORD.findall(data)):
                index[word].append(file)
        return index


def as_word(name: str) -> re.Pattern[bytes]:
    # It begins with fixed text, which makes a search quick.
    return re.compile(rf"{name}(?<!\w{name})(?!\w)".encode())
