"""`forward` reads the clock or shuffles in place, which a graph cannot do.

Not repaired:

    import time

    y = x * time.time()

`host-call` repairs the other draws from the generators of Python and NumPy.
"""

from __future__ import annotations

import ast
import re

from transpile.rule import Reason, Rule, Site

from .shared.never_compiled import runs_in_forward

_CLOCK = re.compile(
    r"time\.(time|monotonic|perf_counter|process_time)(_ns)?|datetime\.datetime\.(now|utcnow)"
)


def reason(site: Site[ast.Call]) -> str | None:
    name = site.resolve(site.node.func)
    if _CLOCK.fullmatch(name):
        return Reason("a graph cannot read the clock", "time the call from outside the model")
    if name in ("numpy.random.shuffle", "random.shuffle"):
        return Reason(
            "a graph cannot shuffle a list or an array in place",
            "use `numpy.random.permutation` or `random.sample`, which return their result",
        )
    return None


def pattern(site: Site[ast.Call]) -> bool:
    return reason(site) is not None and runs_in_forward(site)


RULE = Rule(
    name="host-value",
    message="a graph cannot read this value",
    always_breaks=True,
    node=ast.Call,
    calls=["datetime.*", "numpy.random.shuffle", "random.shuffle", "time.*"],
    pattern=pattern,
    conditions=[reason],
    priority=-100,
    advice="get the value outside the model and pass it in as a tensor",
)
