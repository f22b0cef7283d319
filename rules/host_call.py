"""Draws from NumPy or `random`, and calls of SciPy, run as themselves and break no graph.

Dynamo alone breaks the graph at most of them, and draws from torch's generator in place of NumPy's.

Before:

    import numpy

    y = x * numpy.random.beta(0.4, 0.4)

After:

    import numpy

    y = x * _rt.ahead(numpy.random.beta)(0.4, 0.4)

One call serves the rest of the trace, so a site that is sure to follow one gets no edit.
"""

from __future__ import annotations

import ast
import re
from typing import Any

from transpile.rule import Pattern, Rule, Site, Template, syntax

from .shared import explanations, never_compiled

_METHODS = (
    *("beta", "binomial", "choice", "choices", "dirichlet", "exponential", "gamma", "gauss"),
    *("integers", "normal", "permutation", "poisson", "rand", "randint", "randn", "random"),
    *("random_sample", "randrange", "sample", "standard_normal", "uniform"),
)
_GENERATOR = re.compile(r"(.*[._])?(generator|p?rng|random|random_state)")
_DRAW = re.compile(r"(numpy\.)?random\.(?!default_rng|[gs]et_?state|shuffle)[a-z_]+")
# Dynamo passes these into the graph as inputs, so only a decision on one breaks it.
_TRACED_DRAW = re.compile(r"random\.(randint|randrange|uniform)")
_DECISIONS = ast.BoolOp | ast.If | ast.IfExp | ast.While


def is_draw(site: Site[Any], call: ast.Call) -> bool:
    if name := site.resolve(call.func):
        return bool(_DRAW.fullmatch(name))
    owner, _, method = (syntax.path_of(call.func) or "").rpartition(".")
    return method in _METHODS and bool(_GENERATOR.fullmatch(owner))


def is_left_to_dynamo(site: Site[Any], call: ast.Call) -> bool:
    parent = site.at(call).parent
    decides = isinstance(parent, ast.Compare) and isinstance(site.at(parent).parent, _DECISIONS)
    return bool(_TRACED_DRAW.fullmatch(site.resolve(call.func))) and not decides


def is_host_call(site: Site[ast.Call]) -> bool:
    if explanations.is_scipys(site.resolve(site.node.func)):
        is_setup = site.guess(never_compiled.in_setup_code)
        is_wanted = not is_setup or never_compiled.is_reached_from_forward(site)
        return is_wanted and explanations.is_traced(site)
    if not is_draw(site, site.node):
        return False
    # If the runtime makes one draw, it must make those before it too.
    draws = [call for call in syntax.walk(site.function) if isinstance(call, ast.Call)]
    if all(is_left_to_dynamo(site, call) for call in draws if is_draw(site, call)):
        return False
    return never_compiled.is_reached_from_forward(site)


RULE = Rule(
    name="host-call",
    message="this call can run on the host without a graph break",
    calls=["numpy.random.*", "random.*", "scipy.*", *(f".{name}" for name in _METHODS)],
    pattern=Pattern("{function}({*args})", when=[is_host_call]),
    never_compiled=[
        never_compiled.in_constructor,
        never_compiled.in_driver,
        never_compiled.around_a_model,
    ],
    replacement=Template("{rt}.ahead({function})", part="function"),
    last_resort=True,
    priority=-45,
    advice="make the call outside the compiled code, use torch's own function if it has one, or "
    "register the call as an operator with `transpile.graph.OperatorModule`",
)
