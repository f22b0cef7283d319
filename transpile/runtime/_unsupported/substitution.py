"""Makes a site of a call or a store that Dynamo would break the graph at."""

from __future__ import annotations

from collections.abc import Callable

from transpile.runtime._ahead import eligibility
from transpile.runtime._effects import eager_fallback
from transpile.runtime._private import breaks, hooks, surroundings
from transpile.runtime._private.trace import Trace
from transpile.runtime._private.values import Value


def attempt(trace: Trace, substitute: Callable[[Trace], Value]) -> Value | None:
    """What `substitute` traces in its place. After a Refusal, the next trace gets None."""
    place = surroundings.site(trace)[:2]
    site = Trace(trace.tx, key=("unsupported", *place))
    if not breaks.may_repair(site) or breaks.is_refused(site) or eligibility.is_ignored(site):
        return None
    with breaks.refusing(site, [breaks.site_of(site)]):
        value = substitute(site)
        eager_fallback.keep_handlers(site)
        breaks.serve(site)
    hooks.keep_writes_to_scalars(site)
    if breaks.listener:
        breaks.listener.site_served(place, "substitute")
    return value
