"""Gradient gates for an exported program: keep the arm that is not taken out of every gradient.

This is the job of `arm_gradients`, on the whole graph that export records. Only there is the code
before a site in view in both modes, and there is no break to fall back on.

`torch.where` sends zeros into all that only the arm not taken reads. Where those could become NaN,
the inputs get gates. Code that ran before the condition was known, or that others need too, is
repeated behind them.
"""

from __future__ import annotations

import functools
import operator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Graph, Node

from transpile.runtime._export import cond_editing
from transpile.runtime._export.gradient_reach import (
    Flow,
    draws,
    keeps_zeros,
    name_of,
    operands_behind,
    subgraphs_of,
)
from transpile.runtime._graph import node_tags
from transpile.runtime._private import nodes, recorded_nodes, recording
from transpile.runtime._private.recorded_nodes import memory_of
from transpile.runtime._refusal import ExportRefusal

_aten = torch.ops.aten
_LINEAR = {"add", "cat", "clone", "getitem", "reshape", "stack", "sub", "sum", "to", "view"}
_FROZEN = "For inference only, export with `pipeline=transpile.graph.Pipeline(freeze=True)`"
_MOVE = f"compute that value inside the arm, or detach it. {_FROZEN}"


@dataclass(frozen=True)
class _Site:
    file: str
    line: int
    taken: tuple[Node, Node]
    """The condition of each arm. The second is made where the site starts."""
    exits: list[Node]
    """Its selects, or its `cond`."""

    def refusal(self, reason: str, advice: str = _MOVE) -> ExportRefusal:
        return ExportRefusal(self.file, self.line, reason, advice)


def note_site(file: str, line: int, *tensors: torch.Tensor) -> None:
    """Dynamo's graph calls this after a site, with the condition of each arm and the selects."""
    recorded = recording.nodes_of(tensors)
    if recorded is None:
        return
    sites = recording.shared("sites", list[_Site])
    if not sites:
        recording.when_recorded(functools.partial(_gate_all, sites))
    holds, fails = map(_unmoved, recorded[:2])
    conds = holds.graph.find_nodes(op="call_function", target=nodes.COND)
    conds = [node for node in conds if _unmoved(node.args[0]) is holds]
    selects = [node for node in recorded[2:] if name_of(node) == "where"]
    for select in selects:
        node_tags.mark_as_select(select)
    sites += [_Site(file, line, (holds, fails), exits) for exits in (conds, selects) if exits]


def _unmoved(condition: Any) -> Any:
    """Export knows a tensor by the last node that gave it, even a cast that did nothing."""
    while isinstance(condition, Node) and name_of(condition) == "to":
        condition = condition.args[0]
    return condition


def _gate_all(sites: list[_Site], graph: Graph) -> None:
    """Last site first, so that earlier ones find their code repeated already."""
    sites[:] = [
        replace(site, exits=[one for node in site.exits for one in cond_editing.split(node)])
        for site in sites
    ]
    flow, repeated = None, set[Node]()
    while sites:
        site, size, flow = sites.pop(), len(graph.nodes), flow or Flow(graph)
        live = flow.reached(flow.ends())
        site = replace(site, exits=[node for node in site.exits if node in live])
        for copies in _gate(site, flow, live):
            repeated.update(copies)
            for earlier in list(sites):
                if exits := [copies[node] for node in earlier.exits if node in copies]:
                    sites.insert(sites.index(earlier), replace(earlier, exits=exits))
        if len(graph.nodes) != size:
            flow = None
    recorded_nodes.erase_unused(repeated)


def _gate(site: _Site, flow: Flow, live: set[Node]) -> list[dict[Node, Node]]:
    """Returns what each arm has repeated."""
    results: list[list[Node]] = [[], []]
    exclusive: set[Node] = set()
    for pair in (pair for node in site.exits for pair in _results_of(site, node, flow)):
        for side, (reached, _) in enumerate(pair):
            results[side] += reached
            exclusive |= flow.reached(reached, flow.has(flow.surely(pair[1 - side][1])))
    # What one arm repeats no longer gets that arm's gradient, so the other must repeat it too.
    regions = [_at_risk(flow, flow.reached(r, lambda n: n not in exclusive)) for r in results]
    others = live.difference(site.exits)
    arms = [_Arm(site, side, flow, regions[side], [*results[1 - side]], others) for side in (0, 1)]
    for arm in arms:
        arm.install()
    _spare_saved_tensors(site, flow, live)
    return [arm.copies for arm in arms]


def _results_of(site: _Site, node: Node, flow: Flow) -> list[list[tuple[list[Node], list[Node]]]]:
    """For each result and each arm, the nodes that its gradient may go to, and surely does."""
    if node.target is not nodes.COND:
        sides: list[Any] = list(node.args[1:])
        return [[(found, found) for found in (_read_by(node, [side], flow) for side in sides)]]
    _check_draws(site, node)
    results = [
        [(_read_by(node, may, flow), _read_by(node, sure, flow)) for may, sure in pair]
        for pair in (operands_behind(node, item.args[1]) for item in node.users)
    ]
    for may, sure in (side for pair in results for side in pair):
        unsure = flow.reached(set(may).difference(sure), flow.has(flow.surely(sure)))
        if risky := [one for one in unsure if not keeps_zeros(one)]:
            raise site.refusal(
                f"only an inner arm sends gradients to `{name_of(max(risky))}` before the branch, "
                "and they cannot be masked inside `torch.cond`"
            )
    return results


def _read_by(node: Node, inputs: list[Node], flow: Flow) -> list[Node]:
    return [source for source in flow.behind(inputs) if source < node]


def _check_draws(site: _Site, cond: Node) -> None:
    """The backward pass of `cond` runs the branch again."""
    for branch in subgraphs_of(cond):
        flow = Flow(branch.graph)
        needs_values = []
        for node in flow.reached(flow.ends()):
            if node.target is nodes.COND:  # its own branches have been checked
                needs_values += node.all_input_nodes
            elif not _is_linear(node):
                needs_values.append(node)
        if drawn := list(filter(draws, nodes.ancestors(needs_values))):
            raise site.refusal(
                f"an arm runs `{name_of(min(drawn))}`, which draws random numbers, and "
                "`torch.cond` would draw others for the gradients",
                f"draw before the branch, or export in eval mode. {_FROZEN}",
            )


def _is_linear(node: Node) -> bool:
    """Whether its gradient is the same for all values."""
    name = name_of(node)
    return name in _LINEAR or (name in ("mul", "div") and keeps_zeros(node))


def _at_risk(flow: Flow, region: set[Node]) -> set[Node]:
    """The part of `region` from the first nodes that could make NaN on."""
    found: set[Node] = set()
    for node in sorted(region):
        if not keeps_zeros(node) or found.intersection(flow.sources[node]):
            found.add(node)
    return found


def _with_aliases(flow: Flow, found: set[Node], end: Node) -> set[Node]:
    """Memory that is written goes with all that makes, views or writes it."""
    written = memory_of(*found) & flow.writers.keys()
    if not written:
        return found
    return found | {node for node in flow.modes if node < end and memory_of(node) & written}


class _Arm:
    """`region` needs gates. `theirs` are the other arm's results, and `live` all else in use."""

    def __init__(
        self,
        site: _Site,
        side: int,
        flow: Flow,
        region: set[Node],
        theirs: list[Node],
        live: set[Node],
    ) -> None:
        self._site, self._side, self._flow, self._graph = site, side, flow, flow.graph
        self._start = site.taken[1]
        self._gates: dict[Node, Node] = {}
        self.copies: dict[Node, Node] = {}
        self._region = region and _with_aliases(flow, region, max(site.exits))
        read = [s for user in live - self._region for s in flow.sources[user]] if region else []
        repeated = {node for node in self._region if node < self._start}
        repeated |= self._region.intersection([*read, *theirs])
        self._repeated: set[Node] = set()
        while repeated != self._repeated:
            self._repeated = nodes.ancestors(repeated, lambda node: node not in self._region)
            repeated = _with_aliases(flow, self._repeated, max(site.exits))

    def install(self) -> None:
        after_start = self._start.next
        for node in sorted(self._region):
            with self._graph.inserting_before(max(node, after_start)):
                if node in self._repeated:
                    self.copies[node] = self._repeat(node)
                else:
                    for source in node.all_input_nodes:
                        node.replace_input_with(source, self._enter(source, node))
        for node in self._site.exits:
            if node.target is nodes.COND:
                cond_editing.replace_operands(node, self._side, self.copies)
            else:
                result: Any = node.args[self._side + 1]
                node.update_arg(self._side + 1, self.copies.get(result, result))

    def _enter(self, source: Node, user: Node) -> Node:
        """What `user`, or its copy, reads in place of `source`."""
        if source in self._region:
            return self.copies.get(source, source)
        writers = [w for storage in memory_of(source) for w in self._flow.writers.get(storage, ())]
        has_gradient = any(s in self._flow.sources.get(user, ()) for s in (source, *writers))
        if any(user < writer < self._start for writer in writers):
            with self._graph.inserting_before(user):
                source = recorded_nodes.add_call(user, _aten.clone.default, source)
        if not has_gradient or self._is_gate(source):
            return source
        if writers or source not in self._gates:
            self._gates[source] = self._gate(source, user)
        return self._gates[source]

    def _is_gate(self, node: Node) -> bool:
        if name_of(node) != "where" or _unmoved(node.args[0]) is not self._site.taken[self._side]:
            return False
        return node.args[2] not in self._flow.sources

    def _gate(self, source: Node, user: Node) -> Node:
        tensor, taken = recorded_nodes.held_by(source), self._site.taken[self._side]
        if not torch.is_tensor(tensor):  # `user` takes an item, and makes no NaN
            return source
        if tensor.layout != torch.strided:
            raise self._site.refusal("only one arm sends gradients to a sparse tensor")
        if recorded_nodes.held_by(taken).device != tensor.device:
            taken = recorded_nodes.add_call(user, _aten.to.device, taken, tensor.device, torch.bool)
        detached = recorded_nodes.add_call(user, _aten.detach.default, source)
        return recorded_nodes.add_call(user, _aten.where.self, taken, source, detached)

    def _repeat(self, node: Node) -> Node:
        if not nodes.is_call(node):  # an input that is written, so its first value is needed
            first = next(one for one in self._graph.nodes if nodes.is_call(one))
            with self._graph.inserting_before(first):
                kept = recorded_nodes.add_call(self._start, _aten.clone.default, node)
            return self._gate(kept, self._start)
        self._check_repeatable(node)
        if draws(node):
            _draw_apart(node)
        copy = recorded_nodes.add_copy(node, lambda source: self._enter(source, node))
        if recorded_nodes.arguments_of(node).get("training") and name_of(node) == "batch_norm":
            copy.args = (*copy.args[:3], None, None, *copy.args[5:])  # the statistics move once
        return copy

    def _check_repeatable(self, node: Node) -> None:
        modes, given = self._flow.modes, recorded_nodes.arguments_of(node)
        is_known = getattr(node.target, "namespace", None) == "aten" or subgraphs_of(node)
        if node < self._start and modes[node] != modes[self._start]:
            why = "it ran under another autocast or gradient mode"
        elif draws(node) and node.target is not _aten.dropout.default:
            why = "it draws random numbers"
        elif not (is_known or node.target is operator.getitem) or (
            given.get("use_input_stats") and given.get("running_mean")
        ):
            why = "it may have an effect"
        else:
            return
        raise self._site.refusal(
            f"only one arm sends gradients to `{name_of(node)}` before the branch, where a zero "
            f"could turn into NaN, and {why}, so the arm cannot repeat it"
        )


def _draw_apart(dropout: Node) -> None:
    """Makes `dropout` a product with a mask, which a copy can share."""
    source, *settings = dropout.args
    with dropout.graph.inserting_before(dropout):
        ones = recorded_nodes.add_call(dropout, _aten.ones_like.default, source)
        mask = recorded_nodes.add_call(dropout, _aten.dropout.default, ones, *settings)
    dropout.target, dropout.args = _aten.mul.Tensor, (source, mask)


def _spare_saved_tensors(site: _Site, flow: Flow, live: set[Node]) -> None:
    """An arm's write is made on every call, and autograd refuses a tensor that it had saved."""
    backs = [user for node in _selected(site) for user in node.users if name_of(user) == "copy"]
    written = memory_of(*backs)
    for node in sorted(n for n in live if written and n < site.taken[1] and not keeps_zeros(n)):
        sources = [source for source in node.all_input_nodes if memory_of(source) & written]
        if not memory_of(node) & written:
            with flow.graph.inserting_before(node):
                for source in sources:
                    node.replace_input_with(
                        source, recorded_nodes.add_call(node, _aten.clone.default, source)
                    )
        elif not sources and torch.is_tensor(recorded_nodes.held_by(node)):
            # It may save its result.
            with flow.graph.inserting_before(node):
                node.args, node.kwargs = (recorded_nodes.add_copy(node, lambda source: source),), {}
            node.target = _aten.clone.default


def _selected(site: _Site) -> list[Node]:
    return [one for n in site.exits for one in (n.users if n.target is nodes.COND else [n])]
