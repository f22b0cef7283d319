"""Terminal output: colour, width, and the escaping of control characters."""

from __future__ import annotations

import os
import re
from enum import Enum
from typing import TextIO

_PIPE_WIDTH = 100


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
    return is_terminal(stream)


def is_terminal(stream: TextIO) -> bool:
    return stream.isatty() and os.environ.get("TERM") != "dumb"


def width_of(stream: TextIO | None) -> int:
    if (columns := os.environ.get("COLUMNS", "")).isdecimal() and int(columns):
        return int(columns)
    try:
        return (os.get_terminal_size(stream.fileno()).columns if stream else 0) or _PIPE_WIDTH
    except (AttributeError, OSError, ValueError):
        return _PIPE_WIDTH


def paint(text: str, style: Style | None) -> str:
    return f"\x1b[{style.value}m{text}\x1b[0m" if style else text


def print_line(stream: TextIO, *parts: tuple[str, Style | None]) -> None:
    """Prints exactly one line, whatever a file name or a quoted piece of source holds."""
    colour = wants_colour(stream)
    line = " ".join(paint(escape(text), style if colour else None) for text, style in parts)
    # GitHub Actions obeys a line that starts with "::".
    print_encodable(stream, re.sub(r"^(\s*):(?=:)", r"\1\\x3a", line))


def print_encodable(stream: TextIO, line: str) -> None:
    encoding = stream.encoding or "utf-8"
    print(line.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


def escape(text: str) -> str:
    """Spells out what a terminal would obey, and the "##[" by which a CI runner takes commands."""
    if not text.isprintable():
        text = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
    return re.sub(r"##(?=(vso)?\[)", r"#\\x23", text)


def harmless(code: bytes) -> bytes:
    """Source for a terminal to show, with control characters and undecodable bytes spelt out."""
    parts = re.split(r"(\r?\n|\t)", code.decode("utf-8", "backslashreplace"))
    parts[::2] = map(escape, parts[::2])
    return "".join(parts).encode()


def quoted(name: str) -> bytes:
    """A file name for the header of a diff. An odd one is quoted as git and patch read it."""
    if escape(name) == name and not set(name) & set('"\\') and name == name.strip():
        return os.fsencode(name)
    return b'"%b"' % re.sub(rb"[^\w./-]", lambda odd: b"\\%03o" % ord(odd[0]), os.fsencode(name))
