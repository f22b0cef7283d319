"""The CTC loss stays in the graph, also under `torch.backends.cudnn.flags`.

Before:

    y = torch.nn.functional.ctc_loss(x, self.labels, self.steps, self.counts)

After:

    y = torch.nn.functional.ctc_loss(_rt.ahead(x), self.labels, self.steps, self.counts)

One call serves the rest of the trace, so a site that is sure to follow one gets no edit.
"""

from __future__ import annotations

import ast
from typing import Any

from transpile.rule import Code, Fix, Rule, Site, syntax

from .shared import never_compiled, values

_FLAGS = "torch.backends.cudnn.flags"


def may_be_site(call: ast.Call, _: object) -> bool:
    """A module has no telling name, but it is called with its four operands."""
    is_own = (syntax.path_of(call.func) or "").startswith("self.")
    is_named = syntax.called_name(call) in ("ctc_loss", "flags")
    return is_named or (is_own and len(syntax.arguments_of(call)) == 4)


def is_loss(site: Site[Any], call: ast.Call) -> bool:
    if site.resolve(call.func) == "torch.nn.functional.ctc_loss":
        return True
    return "torch.nn.CTCLoss" in values.makers_of(site, call.func)


def first_operand(site: Site[ast.Call]) -> ast.expr | None:
    if site.resolve(site.node.func) == _FLAGS:
        block = site.statement if isinstance(site.statement, ast.With) else None
        calls = (node for node in syntax.walk(block or []) if isinstance(node, ast.Call))
        return site.node.func if any(is_loss(site, call) for call in calls) else None
    first = next(iter(syntax.arguments_of(site.node)), None)
    return first if not isinstance(first, ast.Starred) and is_loss(site, site.node) else None


def replacement(site: Site[ast.Call]) -> Fix:
    part = first_operand(site)
    if part is None or site.runtime_function(part) == "ahead":
        return Fix(Code(""))
    return Fix(Code("{rt}.ahead({part})", rt=site.runtime, part=part), part=part)


RULE = Rule(
    name="ctc-loss",
    message="the CTC loss can stay in the graph",
    node=ast.Call,
    screen=may_be_site,
    pattern=lambda site: first_operand(site) is not None,
    never_compiled=[never_compiled.in_driver, never_compiled.around_a_model],
    replacement=replacement,
    last_resort=True,
    priority=-42,
    advice="compute the loss outside the compiled code",
)
