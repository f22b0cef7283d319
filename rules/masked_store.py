"""A parameter that is stored under a mask gets its gradient from the graph.

AOTAutograd fails on such a store, and Dynamo then leaves the whole function uncompiled.

Before:

    x[x.sum(-1) > 0] = self.mask_token

After:

    x[x.sum(-1) > 0] = _rt.ahead(self.mask_token)

One call serves the rest of the trace, so a site that is sure to follow one gets no edit.
"""

from __future__ import annotations

import ast
from typing import Any

from transpile.rule import Pattern, Rule, Site, Template, syntax

from .shared import rows, values

_NAMES = {"mask_emb", "mask_embed", "mask_embedding", "mask_token"}
"""For one that a base class in another file makes."""
_CASTS = {"float", "half", "to", "type", "type_as"}


def stored_attribute(statement: ast.Assign, _: object = None) -> ast.Attribute | None:
    value = statement.value
    while isinstance(value, ast.Call) and getattr(value.func, "attr", "") in _CASTS:
        value = value.func.value  # type: ignore[attr-defined]
    match statement.targets, value:
        case [ast.Subscript()], ast.Attribute(ast.Name("self")) as attribute:
            return attribute
    return None


def stores_parameter(site: Site[Any]) -> bool:
    if (attribute := stored_attribute(site.node)) is None:
        return False
    indices = syntax.indices_of(site.node.targets[0])
    is_made = any(name.endswith(".Parameter") for name in values.makers_of(site, attribute))
    is_parameter = is_made or attribute.attr in _NAMES
    return is_parameter and any(
        site.is_mask(index) or rows.may_be_mask(site, index) or "mask" in ast.unparse(index)
        for index in indices
    )


RULE = Rule(
    name="masked-store",
    message="a parameter that is stored under a mask can stay in the graph",
    screen=lambda node, _: stored_attribute(node) is not None,
    pattern=Pattern(
        "{target}[{index}] = {value}.{cast}({*args})",
        "{target}[{index}] = {value}",
        cast=_CASTS,
        when=[stores_parameter],
    ),
    replacement=Template("{rt}.ahead({value})", part="value"),
    last_resort=True,
    priority=-42,
    advice="write it as `torch.where(mask[..., None], parameter, h)`",
)
