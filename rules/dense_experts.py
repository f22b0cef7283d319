"""In a mixture-of-experts loop, compiled code runs every expert on every row.

Before:

    y = torch.zeros_like(x)
    for e, expert in enumerate(self.experts):
        (rows,) = torch.where(x.argmax(-1) == e)
        y[rows] += expert(x[rows])

After:

    y = torch.zeros_like(x)
    for e, expert in enumerate(self.experts):
        (rows,) = _rt.lift(torch.where, dense=True)(x.argmax(-1) == e)
        y[rows] += expert(x[rows])

The rows that an expert was not given are dropped from its result. A loop over only the experts
that have rows, or one that skips the others, takes every iteration when compiled. Eager code still
runs each expert on its own rows.
"""

from __future__ import annotations

import ast
from typing import Any

from transpile.rule import BreakKind, Code, Fix, Rule, Site, call_with

from .shared import experts, names
from .shared.experts import ExpertLoop, Hits


def loop_to_change(site: Site[Any]) -> ExpertLoop | None:
    """The loop is changed a part at a time. This is the one whose next part is the site."""
    for loop in experts.loops(site):
        if site.node in next_parts(site, loop):
            return None if experts.obstacle(site, loop) else loop
    return None


def next_parts(site: Site[Any], loop: ExpertLoop) -> list[ast.AST]:
    parts: list[ast.AST] = [*experts.sparse_selections(site, loop)]
    parts += [shortcut for shortcut, _ in loop.shortcuts()]
    hits = experts.hits(site, loop)
    if hits is None:
        return parts
    # The list of experts goes last: it may change only if the whole body is ready for that.
    last = loop.node if hits.node is loop.node.iter else hits.node
    return [*parts, *experts.renumbered(site, loop, hits)] or [last]


def builtins_are_visible(site: Site[Any]) -> str | None:
    return names.hidden_builtin(site, "len", "list", "range")


def replacement(site: Site[Any]) -> Fix:
    node, loop = site.node, loop_to_change(site)
    assert loop
    if isinstance(node, ast.If):
        return Fix(never_skipping(site, dict(loop.shortcuts())[node]))
    if node in loop.selections:
        return Fix(dense(site))
    hits = experts.hits(site, loop)
    assert hits
    if isinstance(node, ast.For):
        template = "{name} = {every}\nfor {target} in {name}:\n    {body}"
        name, every = site.fresh_name("expert_ids"), every_expert(site, hits)
        return Fix(Code(template, name=name, every=every, target=node.target, body=node.body))
    if node is hits.node:
        return Fix(every_expert(site, hits))
    return Fix(experts.renumbered(site, loop, hits)[node])


def never_skipping(site: Site[ast.If], is_skip: bool) -> Code:
    test = "not {compiling} and {test}" if is_skip else "{compiling} or {test}"
    holes: dict[str, Any] = {"test": site.node.test, "body": site.node.body}
    return Code(f"if {test}:\n    {{body}}", compiling=names.is_compiling(site), **holes)


def dense(site: Site[ast.Call | ast.Subscript]) -> Code:
    node, subject = site.node, experts.subject_of(site, site.node)
    value = experts.without_lift(site, subject)
    lifted = Code("{rt}.lift({value}, dense=True)", rt=site.runtime, value=value)
    if isinstance(node, ast.Subscript):
        return Code("{lifted}[{index}]", lifted=lifted, index=node.slice)
    if isinstance(node.func, ast.Attribute) and subject is node.func.value:
        lifted = Code("{lifted}.{method}", lifted=lifted, method=node.func.attr)
    return call_with(node, {node.func: lifted})


def every_expert(site: Site[Any], hits: Hits) -> Code:
    assert hits.flags
    every = Code("range(len({flags}))", flags=hits.flags)
    if not hits.is_flat:
        every = Code("[[{e}] for {e} in {every}]", e=site.fresh_name("index"), every=every)
    # As a list, it does not make later rules take the number of the expert for a tensor.
    template = "{every} if {compiling} else list({hit})"
    return Code(template, every=every, compiling=names.is_compiling(site), hit=hits.node)


RULE = Rule(
    name="dense-experts",
    message="an expert loop can run on all rows",
    breaks=BreakKind.SIZE,
    node=(ast.Call, ast.For, ast.If, ast.Name, ast.Subscript),
    pattern=lambda site: loop_to_change(site) is not None,
    conditions=[names.hidden_torch, builtins_are_visible],
    replacement=replacement,
    advice=experts.BY_HAND,
    priority=100,
    outer_first=True,
    cost=(
        "compiled, every expert runs on every row, "
        "and one without rows gets a zero gradient instead of None"
    ),
    is_free_in_export=True,
)
