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
that have rows, or one that skips the others, takes every turn when compiled. Eager code still
runs each expert on its own rows.
"""

from __future__ import annotations

import ast
from typing import Any

from transpile.analysis.constructs.expert_iterations import Hits, Numbering, hits_of, obstacle
from transpile.analysis.constructs.experts import ExpertLoop, expert_loops
from transpile.analysis.python.lift_calls import unlifted
from transpile.rule import Code, Fix, Rule, Site

from . import _calls, _experts, _names


def loop_to_change(site: Site[Any]) -> ExpertLoop | None:
    """The loop is changed a part at a time. This is the one whose next part is the site."""
    for loop in expert_loops(site._facts):
        if site.node in next_parts(site, loop):
            return None if obstacle(loop, site._facts) else loop
    return None


def next_parts(site: Site[Any], loop: ExpertLoop) -> list[ast.AST]:
    parts: list[ast.AST] = [*_experts.sparse_selections(site, loop)]
    parts += [shortcut for shortcut, _ in loop.shortcuts()]
    hits = hits_of(loop, site._facts.scope)
    if hits is None:
        return parts
    # The list of experts goes last: it may change only if the whole body is ready for that.
    last = loop.node if hits.node is loop.node.iter else hits.node
    return [*parts, *Numbering(loop, hits, site._facts).changes] or [last]


def builtins_are_visible(site: Site[Any]) -> str | None:
    return _names.hidden_builtin(site, "len", "list", "range")


def replacement(site: Site[Any]) -> Fix:
    node, loop = site.node, loop_to_change(site)
    assert loop
    if isinstance(node, ast.If):
        return Fix(never_skipping(site, dict(loop.shortcuts())[node]))
    if node in loop.selections:
        return Fix(dense(site))
    hits = hits_of(loop, site._facts.scope)
    assert hits
    if isinstance(node, ast.For):
        template = "{name} = {experts}\nfor {target} in {name}:\n    {body}"
        name, experts = site.fresh_name("expert_ids"), every_expert(site, hits)
        return Fix(Code(template, name=name, experts=experts, target=node.target, body=node.body))
    if node is hits.node:
        return Fix(every_expert(site, hits))
    template, number = Numbering(loop, hits, site._facts).changes[node]
    return Fix(Code(template, e=number))


def never_skipping(site: Site[ast.If], is_skip: bool) -> Code:
    test = "not {compiling} and {test}" if is_skip else "{compiling} or {test}"
    holes: dict[str, Any] = {"test": site.node.test, "body": site.node.body}
    return Code(f"if {test}:\n    {{body}}", compiling=_names.is_compiling(site), **holes)


def dense(site: Site[ast.Call | ast.Subscript]) -> Code:
    node, subject = site.node, _experts.subject_of(site, site.node)
    value = unlifted(site._facts.scope, subject)
    lifted = Code("{rt}.lift({value}, dense=True)", rt=site.runtime, value=value)
    if isinstance(node, ast.Subscript):
        return Code("{lifted}[{index}]", lifted=lifted, index=node.slice)
    if isinstance(node.func, ast.Attribute) and subject is node.func.value:
        lifted = Code("{lifted}.{method}", lifted=lifted, method=node.func.attr)
    return _calls.call_with(node, {node.func: lifted})


def every_expert(site: Site[Any], hits: Hits) -> Code:
    assert hits.flags
    every = Code("range(len({flags}))", flags=hits.flags)
    if not hits.is_flat:
        every = Code("[[{e}] for {e} in {every}]", e=site.fresh_name("index"), every=every)
    # As a list, it does not make later rules take the number of the expert for a tensor.
    template = "{every} if {compiling} else list({hit})"
    return Code(template, every=every, compiling=_names.is_compiling(site), hit=hits.node)


RULE = Rule(
    name="dense-experts",
    message="an expert loop can run on all rows",
    node=(ast.Call, ast.For, ast.If, ast.Name, ast.Subscript),
    pattern=lambda site: loop_to_change(site) is not None,
    conditions=[_names.hidden_torch, builtins_are_visible],
    replacement=replacement,
    advice=_experts.BY_HAND,
    priority=100,
    outer_first=True,
    cost=(
        "compiled, every expert runs on every row, "
        "and one without rows gets a zero gradient instead of None"
    ),
)
