"""Compares graph breaks and compilations with a saved baseline. A moved line is not new."""

from __future__ import annotations

import collections
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import PurePosixPath

from transpile.live.explain import wording
from transpile.live.explain.results import Explanation, GraphBreak
from transpile.saved_report import SavedBreak, SavedCompilations

_Likeness = Callable[[GraphBreak, SavedBreak], bool]
_STRING_OR_COMMENT = re.compile(r"""(?P<string>(["'])(\\.|(?!\2).)*\2)|#.*""")


def regressions(
    breaks: Iterable[GraphBreak], baseline: Sequence[SavedBreak]
) -> list[tuple[GraphBreak, str]]:
    """Each break that is new or no longer repaired, and which of the two."""
    # Several models may run the same line. It counts once, at its worst.
    ours = {one.place: one for one in sorted(breaks, key=lambda one: one.status == "kept")}
    saved = sorted(baseline, key=lambda one: one.status == "kept")
    theirs = list({(one.file, one.observation.line): one for one in saved}.values())
    found = []
    # The closest matches go first, so that of two equal lines the right one is called new.
    likenesses: list[_Likeness] = [
        lambda a, b: _is_in(a, b) and a.place.line == b.observation.line and _is_as_bad(a, b),
        lambda a, b: _is_in(a, b) and _is_as_bad(a, b),
        _is_in,
        lambda a, b: True,
    ]
    for is_like in likenesses:
        for one in list(ours.values()):
            matches = (old for old in theirs if _is_same_line(one, old) and is_like(one, old))
            if match := next(matches, None):
                theirs.remove(match)
                del ours[one.place]
                if one.status == "kept" and match.status != "kept":
                    found.append((one, "no longer repaired"))
    found += [(one, "new graph break") for one in ours.values()]
    return sorted(found, key=lambda pair: pair[0].place)


def compilation_regressions(
    models: Iterable[Explanation], baseline: Sequence[SavedCompilations]
) -> Iterator[tuple[str, str]]:
    """Each model's name with what has grown. Models of one name are paired in their order."""
    saved = collections.defaultdict[tuple[str, str], list[SavedCompilations]](list)
    for one in baseline:
        saved[one.model, one.side].append(one)
    for model in models if baseline else ():
        for name, side in model.compilations.sides.items():
            namesakes, when = saved[model.name, name], wording.SIDES[name]
            old = namesakes.pop(0) if namesakes else None
            if old and side.count > old.total:
                yield model.name, f"{side.count} compilations {when}, up from {old.total}"
            if side.limits_hit > (old.limits_hit if old else 0):
                places = (str(one.place) for one in side.recompiled if one.limit is not None)
                yield model.name, f"recompile limit newly hit {when}: {', '.join(places)}"


def _is_in(one: GraphBreak, old: SavedBreak) -> bool:
    return (one.place.file, one.function) == (old.file, old.function)


def _is_as_bad(one: GraphBreak, old: SavedBreak) -> bool:
    return (one.status == "kept") == (old.status == "kept")


def _is_same_line(one: GraphBreak, old: SavedBreak) -> bool:
    return _code(one.place.source) == _code(old.source) and _is_same_file(one, old)


def _code(source: str) -> str:
    """Without the spaces, quotes and comment that a formatter or a note may change."""
    code = _STRING_OR_COMMENT.sub(lambda match: match["string"] or "", source)
    return "".join(code.replace("'", '"').split())


def _is_same_file(one: GraphBreak, old: SavedBreak) -> bool:
    """The project's root may lie elsewhere, as when a checkout is installed there."""
    short, long = (
        PurePosixPath(file).parts for file in sorted([one.place.file, old.file], key=len)
    )
    return long[-len(short) :] == short
