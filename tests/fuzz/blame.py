"""Decides whether a compiled run's differences from eager mode are ours, or torch's own."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

from fuzz.comparison import Facts, Place, agree_at, differences


@dataclass
class Blame:
    ours: Place | None = None
    """The first place where we are wrong and torch.compile alone is right."""
    torchs: bool = False
    """Both are wrong somewhere."""
    unlike: Place | None = None
    """The first place where both are wrong, in different ways."""


def blame(eager: Facts, ours: Facts, torch_alone: Callable[[], Facts], tolerance: float) -> Blame:
    """Every call starts from eager mode's state, so only its own stages depend on each other."""
    places = differences(eager, ours, tolerance)
    if not places:
        return Blame()
    alone, found, spoilt = torch_alone(), Blame(torchs=True), set()
    for (call, stage), group in itertools.groupby(places, lambda place: place[:2]):
        if call in spoilt:
            continue
        wrong, error = list(group), (call, stage, "error")
        # A stage that raises by mistake, or never runs, is right only by doing nothing.
        if agree_at(error, eager, alone, tolerance):
            for place in wrong:
                if agree_at(place, eager, alone, tolerance):
                    return Blame(ours=place)
        if unlike := [place for place in wrong if not agree_at(place, ours, alone, tolerance)]:
            found.unlike = found.unlike or unlike[0]
            spoilt.add(call)  # What follows from this is not what follows in torch's run.
    return found
