"""Tells syntax that a later Python added from a plain mistake. libcst parses them all."""

from __future__ import annotations

import sys
from collections.abc import Iterator

import libcst as cst

Version = tuple[int, int]


def python_needed(source: str) -> str | None:
    """What to say of source that this Python rejects, if a later one would take it."""
    try:
        version, feature = max(_features(cst.parse_module(source)), default=((3, 0), ""))
    except Exception:  # libcst has several kinds of error for bad source.
        return None
    if version <= sys.version_info[:2]:
        return None
    needed, running = ("{}.{}".format(*pair) for pair in (version, sys.version_info))
    return (
        f"{feature} needs Python {needed}, and this is {running}; "
        f"run transpile with Python {needed} or later"
    )


def _features(module: cst.Module) -> Iterator[tuple[Version, str]]:
    stack: list[cst.CSTNode] = [module]
    while stack:
        stack += (node := stack.pop()).children
        if found := _feature(node, module):
            yield found


def _feature(node: cst.CSTNode, module: cst.Module) -> tuple[Version, str] | None:
    match node:
        case cst.TryStar():
            return (3, 11), "`except*`"
        case cst.Index(star=str()) | cst.Annotation(annotation=cst.StarredElement()):
            return (3, 11), "`*` in an index or an annotation"
        case cst.TypeParam() if getattr(node, "default", None):
            return (3, 13), "a default for a type parameter"
        case cst.TypeParam():
            return (3, 12), "a type parameter"
        case cst.TypeAlias():
            return (3, 12), "the `type` statement"
        case cst.FormattedString() if _is_free_form(node, module):
            return (3, 12), "this form of f-string"
        case cst.ExceptHandler(type=cst.Tuple(lpar=[])):
            return (3, 14), "`except` with several types and no parentheses"
    return ((3, 14), "a t-string") if type(node).__name__ == "TemplatedString" else None


def _is_free_form(string: cst.FormattedString, module: cst.Module) -> bool:
    """Whether a field holds the string's own quotes, a backslash or a line break."""
    banned = [string.end, "\\", *"\r\n" * (len(string.end) == 1)]
    fields = (part for part in string.parts if isinstance(part, cst.FormattedStringExpression))
    texts = (module.code_for_node(field.with_changes(format_spec=None)) for field in fields)
    return any(mark in text for text in texts for mark in banned)
