"""The releases of torch that the runtime steps into. On any other, it is plain Python.

The self-test sees a name that has gone, but not one that has changed its meaning.
"""

from __future__ import annotations

import os
import re

import torch

OLDEST, NEWEST = (2, 11), (2, 16)
RELEASE = tuple(map(int, re.findall(r"\d+", torch.__version__)[:2]))
_OVERRIDE = "TRANSPILE_UNTESTED_TORCH"


def check() -> None:
    """Raises RuntimeError for a release that the tests have not been run on."""
    if RELEASE < OLDEST:
        raise RuntimeError("it needs {}.{} or later".format(*OLDEST))
    if RELEASE > NEWEST and os.environ.get(_OVERRIDE) != "1":
        tested = "{}.{}".format(*NEWEST)
        raise RuntimeError(f"it is tested up to {tested}; update it, or set {_OVERRIDE}=1")
