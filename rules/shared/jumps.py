"""Replaces `break`, `continue` and `return` in a loop's body with flags and plain `if`s."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

from transpile.analysis.python.syntax import (
    Jump,
    always_leaves,
    contains_return,
    loop_jumps,
    walk_frame,
)
from transpile.rule import Code, Fix, Site, conditional, in_place_of
from transpile.rule.desugaring import Change


def jumps_in(block: Sequence[ast.stmt]) -> list[ast.stmt]:
    """The statements that end an iteration of the loop around `block`."""
    return [*loop_jumps(block), *(n for n in walk_frame(block) if isinstance(n, ast.Return))]


def leaves_loop(site: Site[Any], node: ast.If) -> bool:
    """Whether `node` may end an iteration early, which is a matter for the loop's own rule."""
    scope = site.facts.scope
    path = [node, *scope.ancestors(node)]
    if not any(
        isinstance(outer, ast.For | ast.While) and inner in outer.body
        for inner, outer in zip(path, path[1:], strict=False)
    ):
        return False
    if loop_jumps([node]):
        return True
    rest = [node, *scope.statements_after(node)]
    returns_anyway = always_leaves([node]) or (always_leaves(rest) and not loop_jumps(rest))
    return contains_return(node) and not returns_anyway


def tensor_exits(site: Site[Any], block: Sequence[ast.stmt]) -> list[ast.If]:
    """The tests on tensors in `block` that may end an iteration of the loop around it."""
    found: list[ast.If] = []
    for statement in block:
        if isinstance(statement, ast.For | ast.AsyncFor | ast.While):
            found += tensor_exits(site, statement.orelse)
        elif jumps_in([statement]):
            is_exit = isinstance(statement, ast.If) and leaves_loop(site, statement)
            if is_exit and site.depends_on_tensor(statement.test):  # type: ignore[attr-defined]
                found.append(statement)  # type: ignore[arg-type]
            found += tensor_exits(site, _statements_in(statement))
    return found


def _statements_in(node: ast.AST) -> list[ast.stmt]:
    found: list[ast.stmt] = []
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.stmt):
            found.append(child)
        elif isinstance(child, ast.ExceptHandler | ast.match_case):
            found += child.body
    return found


class Flags:
    """The flags of one loop."""

    def __init__(self, site: Site[Any], has_several_exits: bool) -> None:
        self._site, self._has_several_exits = site, has_several_exits
        self._returned: dict[ast.stmt, str] = {}

    @cached_property
    def stop(self) -> str:
        return self._site.fresh_name("_stop")

    @cached_property
    def skip(self) -> str:
        return self._site.fresh_name("_skip")

    def returned(self, statement: ast.stmt) -> str:
        """The flag that says that the loop ended at this `return`."""
        if not self._has_several_exits:
            return self.stop
        if statement not in self._returned:
            self._returned[statement] = self._site.fresh_name("_returned")
        return self._returned[statement]

    def changes(self, block: Sequence[ast.stmt], ends_iteration: bool = True) -> Iterator[Change]:
        """Outer changes come first. With `ends_iteration`, nothing of the body follows `block`."""
        index = next((i for i, statement in enumerate(block) if jumps_in([statement])), None)
        if index is None:
            return
        first, rest = block[index], list(block[index + 1 :])
        if rest and isinstance(first, ast.If) and _jumps(first.body) != _jumps(first.orelse):
            yield from self._with_rest_in_arm(first, rest, ends_iteration)
            return
        if rest:
            yield self._with_rest_under_flag(first, rest, ends_iteration)
            yield from self.changes(rest, ends_iteration)
        if isinstance(first, Jump | ast.Return):
            yield first, Fix(Code(self._assignment(first, ends_iteration and not rest)))
        for name in ("body", "orelse"):
            yield from self.changes(getattr(first, name, []), ends_iteration and not rest)

    def _with_rest_in_arm(
        self, node: ast.If, rest: list[ast.stmt], ends_iteration: bool
    ) -> Iterator[Change]:
        arms = []
        for arm in (node.body, node.orelse):
            if not _jumps(arm):
                arms.append([arm, rest])
            else:
                arms.append(
                    [arm[:-1] if ends_iteration and isinstance(arm[-1], ast.Continue) else arm]
                )
        if any(arms[0]) or self._site.depends_on_tensor(node.test):
            code = conditional(node.test, *arms)
        else:
            code = conditional(Code("not {test}", test=node.test), arms[1])
        yield in_place_of([node, *rest], code)
        for runs in arms:
            yield from self.changes(
                [statement for run in runs for statement in run], ends_iteration
            )

    def _with_rest_under_flag(self, first: ast.stmt, rest: list[ast.stmt], resets: bool) -> Change:
        skips = [isinstance(jump, ast.Continue) for jump in jumps_in([first])]
        flags = [*([] if all(skips) else [self.stop]), *([self.skip] if any(skips) else [])]
        guarded = conditional(" and ".join(f"not {flag}" for flag in flags), [rest])
        reset = [f"{self.skip} = False"] if resets and any(skips) else []
        return in_place_of([first, *rest], Code.join("\n", [*reset, [first], guarded]))

    def _assignment(self, jump: ast.stmt, ends_iteration: bool) -> str:
        if isinstance(jump, ast.Continue):
            return "pass" if ends_iteration else f"{self.skip} = True"
        flags = [self.stop, *([self.returned(jump)] if isinstance(jump, ast.Return) else [])]
        return " = ".join([*dict.fromkeys(flags), "True"])


def _jumps(block: Sequence[ast.stmt]) -> bool:
    """Whether no path gets to the end of `block`."""
    last = block[-1] if block else None
    if isinstance(last, ast.If):
        return _jumps(last.body) and _jumps(last.orelse)
    return isinstance(last, Jump | ast.Return)
