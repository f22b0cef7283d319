"""Makes a site of a call or a store that Dynamo would break the graph at."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from transpile.runtime._ahead import eligibility
from transpile.runtime._effects import eager_fallback
from transpile.runtime._private import breaks, hooks, surroundings, values
from transpile.runtime._private.trace import Trace
from transpile.runtime._private.values import Value


def attempt(
    trace: Trace, substitute: Callable[[Trace], Value], key: tuple[str, ...] = ()
) -> Value | None:
    """What `substitute` traces in its place. After a Refusal, the next trace gets None."""
    place = surroundings.site(trace)[:2]
    site = Trace(trace.tx, key=key or ("unsupported", *place))
    site.loses_frame = trace.loses_frame
    if not breaks.may_repair(site) or breaks.is_refused(site) or eligibility.is_ignored(site):
        return None
    with breaks.refusing(site, [breaks.site_of(site)]):
        if breaks.listener:
            breaks.listener.before_substituting(place)
        value = substitute(site)
        eager_fallback.keep_handlers(site)
        breaks.serve(site)
    hooks.keep_writes_to_scalars(site)
    if breaks.listener:
        breaks.listener.site_served(place, "substitute")
    return value


def arguments_of(function: Any, args: list[Value], kwargs: dict[str, Value]) -> dict[str, Value]:
    """By name, with the defaults."""
    signature = inspect.signature(function)
    given = signature.bind(*args, **kwargs).arguments
    return {
        name: given[name].realize() if name in given else values.constant(parameter.default)
        for name, parameter in signature.parameters.items()
    }


def is_in_main_graph(trace: Trace) -> bool:
    """Whether what is traced here is sure to run, in a graph that gets a wrapper."""
    tests = surroundings.is_inside_arm, surroundings.is_in_transform, surroundings.is_exporting
    return not any(test(trace) for test in tests)
