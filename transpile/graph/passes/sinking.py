"""Sinks what both arms compute below their `torch.where`, so that it runs once."""

from __future__ import annotations

import itertools
from collections.abc import Hashable

from torch.fx import Node

from transpile.graph._private import fakes
from transpile.graph._private.schemas import schema_of
from transpile.graph.editing import purity
from transpile.graph.editing.editor import Editor
from transpile.graph.passes import costs
from transpile.graph.passes.call_merging import CallPair, signature
from transpile.graph.passes.conditions import WHERE, Truth, is_single, operands_of, truth_of
from transpile.graph.passes.path_conditions import Conditions, relevance, shared
from transpile.graph.passes.where_folding import simplify_select

_MOST_PARTNERS = 8


def has_branch(editor: Editor) -> bool:
    selects = map(operands_of, editor.graph.find_nodes(op="call_function", target=WHERE))
    return any(operands and is_single(operands[0]) for operands in selects)


def sink_selects(editor: Editor) -> int:
    conditions = relevance(editor)
    # In a chain of `elif`, arms that are each other's alternative go first, so that all can join.
    count = sum(_Matcher(editor, conditions, is_strict).run() for is_strict in (True, False))
    return count + sum(_sink(editor, select) for select in editor.calls(WHERE))


class _Matcher:
    """Pairs the matrix products, convolutions and attention of two arms, wherever they stand."""

    def __init__(self, editor: Editor, conditions: dict[Node, Conditions], is_strict: bool) -> None:
        self._editor, self._conditions, self._is_strict = editor, conditions, is_strict
        self._waiting: dict[Hashable, dict[Node, None]] = {}

    def run(self) -> int:
        count = 0
        for node in self._editor.calls():
            if node in self._conditions and costs.flops(node):
                joint = self._offer(node)
                while joint:
                    count, joint = count + 1, self._offer(joint)
        return count

    def _offer(self, node: Node) -> Node | None:
        own, kind = self._conditions[node], signature(node)
        for truth in own:
            rest = frozenset(own) - {truth} if self._is_strict else None
            waiting = self._waiting.get((kind, truth.opposite, rest), {})
            if joint := self._join(node, truth, waiting):
                return joint
        for truth in own:
            rest = frozenset(own) - {truth} if self._is_strict else None
            self._waiting.setdefault((kind, truth, rest), {})[node] = None
        return None

    def _join(self, node: Node, truth: Truth, waiting: dict[Node, None]) -> Node | None:
        for gone in list(itertools.takewhile(fakes.is_erased, waiting)):
            del waiting[gone]
        partners = itertools.filterfalse(fakes.is_erased, itertools.islice(waiting, _MOST_PARTNERS))
        pairs = {partner: CallPair(self._editor, node, partner, truth) for partner in partners}
        gains = {partner: calls.gain() for partner, calls in pairs.items()}
        for partner in sorted(gains, key=lambda partner: -gains[partner]):
            if gains[partner] > 0 and (joint := pairs[partner].join()):
                del waiting[partner]
                self._conditions[joint] = shared(self._conditions[node], self._conditions[partner])
                return joint
        return None


def _sink(editor: Editor, select: Node) -> int:
    """`where(c, f(a), f(b))` becomes `f(where(c, a, b))`, and so on upwards."""
    count, stack = 0, [select]
    while stack:
        select = stack.pop()
        calls = _arms_of(editor, select)
        if calls and calls.gain() > 0 and calls.join():
            simplify_select(editor, select)
            count, stack = count + 1, stack + calls.selects
    return count


def _arms_of(editor: Editor, select: Node) -> CallPair | None:
    if fakes.is_erased(select) or (operands := operands_of(select)) is None:
        return None
    condition, *arms = operands
    if len({*operands}) < 3 or not is_single(condition) or arms[0].target is not arms[1].target:
        return None
    for arm in arms:
        is_free = len(arm.users) == 1 and arm not in editor.protected and purity.is_total(arm)
        if not is_free or schema_of(arm.target) is None:
            return None
    if signature(arms[0]) != signature(arms[1]):
        return None
    return CallPair(editor, arms[0], arms[1], truth_of(editor, condition))
