"""`forward` reads the clock or a generator of Python or NumPy, which a graph cannot do.

Not repaired:

    import random

    y = x * random.random()

Torch's generator would give other numbers, so no rewrite keeps the results.
"""

from __future__ import annotations

import ast
import re

from transpile.rule import Reason, Rule, Site

from .shared.never_compiled import runs_in_forward

_CLOCK = re.compile(
    r"time\.(time|monotonic|perf_counter|process_time)(_ns)?|datetime\.datetime\.(now|utcnow)"
)
_DRAW = re.compile(
    r"random\.(random|choices?|gauss|getrandbits|sample|shuffle|\w+variate)|numpy\.random\.[a-z_]+"
)
# Dynamo passes these into the graph as inputs, so only a decision on one breaks it.
_TRACED_DRAW = re.compile(r"random\.(randint|randrange|uniform)")
_DECISIONS = ast.BoolOp | ast.If | ast.IfExp | ast.While


def reason(site: Site[ast.Call]) -> str | None:
    name, parent = site.resolve(site.node.func), site.parent
    if _CLOCK.fullmatch(name):
        return Reason("a graph cannot read the clock", "time the call from outside the model")
    decides = isinstance(parent, ast.Compare) and isinstance(site.at(parent).parent, _DECISIONS)
    if _DRAW.fullmatch(name) or (_TRACED_DRAW.fullmatch(name) and decides):
        return Reason(
            "a graph cannot draw from this generator",
            "draw with torch, as in `torch.rand(())`, which gives other numbers for the same seed",
        )
    return None


def pattern(site: Site[ast.Call]) -> bool:
    return reason(site) is not None and runs_in_forward(site)


RULE = Rule(
    name="host-value",
    message="a graph cannot read this value",
    always_breaks=True,
    node=ast.Call,
    calls=["datetime.*", "numpy.random.*", "random.*", "time.*"],
    pattern=pattern,
    conditions=[reason],
    priority=-100,
    advice="get the value outside the model and pass it in as a tensor",
)
