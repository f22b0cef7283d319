"""Runs passes to a fixed point, and checks the invariants after a user's pass."""

from __future__ import annotations

import dataclasses
import logging
import operator
import time
from collections.abc import Iterator, Sequence
from typing import Any

from torch.fx import GraphModule, Node

from transpile.graph._private import fakes
from transpile.graph._private.schemas import CONTROL_FLOW, higher_order_name
from transpile.graph.editing import layouts, metadata, purity
from transpile.graph.editing.editor import Editor
from transpile.graph.editing.goal import Goal
from transpile.graph.passes.defaults import DEFAULTS
from transpile.graph.passes.definition import Pass, PassError
from transpile.graph.report import PassReport, Report
from transpile.graph.verifying.verifier import Verifier

MOST_ROUNDS = 10

_log = logging.getLogger("transpile.graph")


def editors_for(module: GraphModule, goal: Goal, with_subgraphs: bool = True) -> list[Editor]:
    inner = dataclasses.replace(goal, may_add_constants=False, freeze=False, held={})
    subgraphs = dict.fromkeys(_subgraphs(module)) if with_subgraphs else {}
    return [Editor(module, goal), *(Editor(subgraph, inner) for subgraph in subgraphs)]


def _subgraphs(module: GraphModule) -> Iterator[GraphModule]:
    for node in module.graph.find_nodes(op="get_attr"):
        held = operator.attrgetter(str(node.target))(module)
        callers = {higher_order_name(user.target) for user in node.users}
        if isinstance(held, GraphModule) and callers.issubset(CONTROL_FLOW):
            yield held
            yield from _subgraphs(held)


def run_rounds(editors: list[Editor], passes: Sequence[Pass], verifier: Verifier | None) -> Report:
    reports = [PassReport(one.name) for one in passes]
    size = first_size = _size(editors)
    rounds, has_changed = 0, True
    while has_changed and rounds < MOST_ROUNDS:
        rounds, has_changed = rounds + 1, False
        for index, one in enumerate(passes):
            began, earlier = time.perf_counter(), reports[index]
            counts = [count for editor in editors if (count := _run(one, editor)) is not None]
            if not counts:
                continue
            seconds, rewrites, last_size = time.perf_counter() - began, sum(counts), size
            size = _size(editors)
            reports[index] = PassReport(
                one.name,
                earlier.runs + 1,
                earlier.rewrites + rewrites,
                earlier.nodes_removed + last_size - size,
                earlier.seconds + seconds,
            )
            has_changed |= rewrites > 0
            if verifier and (rewrites or one not in DEFAULTS):
                _recompile(editors)
                if difference := verifier.difference():
                    raise PassError(one.name, f"changed a result in round {rounds}: {difference}")
    _recompile(editors)
    report = Report(tuple(reports), first_size, size, rounds, not has_changed)
    _log.log(logging.DEBUG if report.converged else logging.WARNING, "%s", report)
    return report


def _size(editors: list[Editor]) -> int:
    return sum(node.op == "call_function" for one in editors for node in one.graph.nodes)


def _recompile(editors: list[Editor]) -> None:
    for editor in editors:
        editor.module.recompile()


def _run(one: Pass, editor: Editor) -> int | None:
    """The number of rewrites, or None if the pass does not apply."""
    audit = None if one in DEFAULTS else _Audit(editor)
    try:
        if one.applies and not one.applies(editor):
            return None
        count = one.run(editor)
        if not isinstance(count, int) or count < 0:
            problem = f"returned {count!r}; it must return whether it changed the graph, or a count"
        else:
            problem = audit.problem() if audit else ""
    except Exception as error:
        raise PassError(one.name, f"failed: {type(error).__name__}: {error}") from error
    if problem:
        raise PassError(one.name, problem)
    if count or audit:
        editor.forget_memory()
    return int(count)


class _Audit:
    """Holds a user's pass, which may edit the graph directly, to the invariants."""

    def __init__(self, editor: Editor) -> None:
        self._editor, self._calls = editor, metadata.calls_in(editor)
        self._inputs, self._results = self._interface()
        self._effects = self._effects_now()

    def problem(self) -> str:
        editor = self._editor
        editor.graph.lint()
        metadata.refresh(editor, self._calls)
        for node in filter(fakes.is_erased, editor.protected):
            return f"removed the protected node `{node.name}`"
        inputs, results = self._interface()
        if inputs != self._inputs:
            return "changed the graph's inputs"
        if len(results) != len(self._results):
            return "changed the number of the graph's results"
        for index, pair in enumerate(zip(self._results, results, strict=True)):
            if all(map(fakes.tensors_in, pair)) and not layouts.has_same_type(*pair):
                return f"changed the dtype, shape or device of result {index}"
        before = {node: place for place, node in enumerate(self._effects)}
        places = [before[node] for node in self._effects_now() if node in before]
        return "" if places == sorted(places) else "changed the order of effects"

    def _interface(self) -> tuple[list[Node], list[Any]]:
        graph = self._editor.graph
        results = fakes.leaves(graph.output_node().args)
        values = [fakes.value_of(one) if isinstance(one, Node) else one for one in results]
        return graph.find_nodes(op="placeholder"), values

    def _effects_now(self) -> list[Node]:
        return [node for node in self._editor.calls() if not purity.is_removable(node)]
