"""A mixture-of-experts loop gives each expert a number of rows that depends on the data.

Not repaired:

    choice = torch.nn.functional.linear(x, self.router).argmax(-1)
    for e, expert in enumerate(self.experts):
        (rows,) = torch.where(choice == e)
        x[rows] = expert(x[rows])

Dynamo cannot resume inside a loop, so the whole function runs uncompiled. `ahead` repairs the loop
only if the inputs decide the routing, with no layer in between.
"""

from __future__ import annotations

import ast

from transpile.rule import BreakKind, MayBeTensor, Reason, Rule, Site, syntax

from .shared import experts, rows
from .shared.experts import ExpertLoop

MESSAGE = "an expert's rows depend on the data"


def may_pick_rows(loop: ast.For, may_be_tensor: MayBeTensor) -> bool:
    lookups = (node for node in syntax.walk(loop.body) if isinstance(node, ast.Subscript))
    return any(rows.may_index_by_tensor(lookup, may_be_tensor) for lookup in lookups)


def loop_at(site: Site[ast.For]) -> ExpertLoop | None:
    loop = next((loop for loop in experts.loops(site) if loop.node is site.node), None)
    is_sparse = loop and (experts.sparse_selections(site, loop) or experts.hits(site, loop))
    return loop if is_sparse else None


def is_sure_to_break(site: Site[ast.For]) -> bool:
    """Other repairs are then pointless in the loop."""
    paths = (syntax.path_of(n) or "" for n in syntax.walk(site.node) if isinstance(n, ast.expr))
    loop = loop_at(site)
    return bool(loop and experts.hits(site, loop)) or any("expert" in path for path in paths)


def resists_the_opt_in(site: Site[ast.For]) -> str | None:
    loop = loop_at(site)
    reason = loop and experts.obstacle(site, loop)
    return Reason(f"{MESSAGE}, and {reason}", experts.BY_HAND) if reason else None


RULE = Rule(
    name="expert-loop",
    message=MESSAGE,
    breaks=BreakKind.SIZE,
    node=ast.For,
    screen=may_pick_rows,
    pattern=lambda site: loop_at(site) is not None,
    conditions=[resists_the_opt_in],
    priority=90,
    outer_first=is_sure_to_break,
    advice=f"{experts.BY_HAND}; `--enable dense-experts` does the latter in compiled code",
)
