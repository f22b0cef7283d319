"""Text and colour for an output stream."""

from __future__ import annotations

import os
from enum import Enum
from typing import TextIO


class Style(Enum):
    """ANSI codes."""

    BOLD = 1
    DIM = 2
    RED = 31
    GREEN = 32
    YELLOW = 33
    CYAN = 36


def wants_colour(stream: TextIO) -> bool:
    """Follows the NO_COLOR and FORCE_COLOR conventions."""
    if os.environ.get("NO_COLOR"):
        return False
    if os.environ.get("FORCE_COLOR"):
        return True
    return stream.isatty() and os.environ.get("TERM") != "dumb"


def paint(text: str, style: Style | None) -> str:
    return f"\x1b[{style.value}m{text}\x1b[0m" if style else text


def print_line(stream: TextIO, *parts: tuple[str, Style | None]) -> None:
    """Prints exactly one line, whatever a file name or a quoted piece of source holds."""
    colour = wants_colour(stream)
    line = " ".join(paint(_escape(text), style if colour else None) for text, style in parts)
    encoding = stream.encoding or "utf-8"
    print(line.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


def _escape(text: str) -> str:
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
