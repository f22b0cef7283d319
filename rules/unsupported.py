"""Plain PyTorch that Dynamo does not support is traced in an equivalent form.

It covers `Variable` and changes of `requires_grad`.

Before:

    h = torch.autograd.Variable(x.sin())
    h.requires_grad = True

After:

    h = torch.autograd.Variable(_rt.ahead(x.sin()))
    h.requires_grad = True

One call serves the rest of the trace, so a site that is sure to follow one gets no edit.
"""

from __future__ import annotations

import ast
from typing import Any

from transpile.rule import Code, Fix, Rule, Site, syntax

from .shared import explanations, never_compiled

_FLAG = "requires_grad"
_VARIABLE = "torch.autograd.Variable", "torch.autograd.variable.Variable"


def may_be_site(node: ast.Attribute | ast.Call, _: object) -> bool:
    if isinstance(node, ast.Attribute):
        return node.attr == _FLAG and isinstance(node.ctx, ast.Store)
    return syntax.called_name(node) in ("Variable", "requires_grad_") or bool(_given_flag(node))


def _given_flag(call: ast.Call) -> ast.expr | None:
    flag = syntax.keyword_of(call, _FLAG)
    return flag if isinstance(flag, ast.Constant) and flag.value is True else None


def first_operand(site: Site[Any]) -> ast.expr | None:
    """What Python evaluates ahead of the unsupported step."""
    match site.node:
        case ast.Attribute(owner) | ast.Call(ast.Attribute(owner, "requires_grad_")):
            return owner if may_be_site(site.node, None) else None
        case ast.Call(callee, [data, *_]) if site.resolve(callee) in _VARIABLE:
            return None if isinstance(data, ast.Starred) else _size_in(data) or data
        case ast.Call(callee) if site.resolve(callee).rpartition(".")[0] == "torch":
            return _given_flag(site.node)
    return None


def _size_in(data: ast.expr) -> ast.expr | None:
    """That of `torch.FloatTensor(x.size()).normal_()`, which Dynamo alone takes for contents."""
    match data:
        case ast.Call(
            ast.Attribute(attr=name) | ast.Name(name),
            [ast.Call(ast.Attribute(attr="size"), []) | ast.Attribute(attr="shape") as size],
        ) if name.endswith("Tensor"):
            return size
        case ast.Call(_, [ast.Call() as call]) if syntax.called_name(call) == "ahead":
            return call
        case ast.Call(ast.Attribute(receiver)):
            return _size_in(receiver)
    return None


def pattern(site: Site[Any]) -> bool:
    if (part := first_operand(site)) is None or not explanations.is_traced(site):
        return False
    # Outside `forward`, the flags that change are mostly those of weights that are being frozen.
    is_change = (
        isinstance(site.node, ast.Attribute) or syntax.called_name(site.node) == "requires_grad_"
    )
    is_in_loop = any(isinstance(node, ast.For) for node in site.ancestors())
    is_weight = is_change and (is_in_loop or isinstance(part, ast.Attribute))
    return not is_weight or never_compiled.runs_in_forward(site)


def replacement(site: Site[Any]) -> Fix:
    part = first_operand(site)
    if site.runtime_function(part) == "ahead":
        return Fix(Code(""))
    return Fix(Code("{rt}.ahead({part})", rt=site.runtime, part=part), part=part)


RULE = Rule(
    name="unsupported",
    message="Dynamo does not support this, and it can be traced in an equivalent form",
    node=(ast.Attribute, ast.Call),
    screen=may_be_site,
    pattern=pattern,
    never_compiled=[
        never_compiled.in_constructor,
        never_compiled.in_setup_code,
        never_compiled.in_driver,
        never_compiled.around_a_model,
    ],
    replacement=replacement,
    last_resort=True,
    priority=-40,
    advice="do this outside the compiled code",
)
