"""A mixture-of-experts loop gives each expert a number of rows that depends on the data.

Stays:

    for e, expert in enumerate(self.experts):
        (rows,) = torch.where(x.argmax(-1) == e)
        x[rows] = expert(x[rows])

Dynamo cannot resume inside a loop, so the whole function runs uncompiled.
"""

from __future__ import annotations

import ast
from typing import Any

from transpile.analysis.constructs.expert_iterations import hits_of, obstacle
from transpile.analysis.constructs.experts import ExpertLoop, expert_loops
from transpile.analysis.python.syntax import path_of, walk
from transpile.rule import Reason, Rule, Site

from . import _experts

MESSAGE = "an expert's rows depend on the data"


def extent_of(site: Site[Any], loop: ExpertLoop) -> ast.AST:
    """Where to report it. Other repairs are pointless in a loop that is sure to break."""
    paths = (path_of(node) or "" for node in walk(loop.node) if isinstance(node, ast.expr))
    is_sure = hits_of(loop, site._facts.scope) or any("expert" in path for path in paths)
    return loop.node if is_sure else loop.node.target


def loop_at(site: Site[Any]) -> ExpertLoop | None:
    for loop in expert_loops(site._facts):
        if site.node in (loop.node, loop.node.target) and site.node is extent_of(site, loop):
            is_sparse = _experts.sparse_selections(site, loop) or hits_of(loop, site._facts.scope)
            return loop if is_sparse else None
    return None


def resists_the_opt_in(site: Site[Any]) -> str | None:
    loop = loop_at(site)
    reason = loop and obstacle(loop, site._facts)
    return Reason(f"{MESSAGE}, and {reason}", _experts.BY_HAND) if reason else None


RULE = Rule(
    name="expert-loop",
    message=MESSAGE,
    node=(ast.For, ast.Name, ast.Tuple),
    pattern=lambda site: loop_at(site) is not None,
    conditions=[resists_the_opt_in],
    priority=90,
    outer_first=True,
    advice=f"{_experts.BY_HAND}; `--enable dense-experts` does the latter in compiled code",
)
