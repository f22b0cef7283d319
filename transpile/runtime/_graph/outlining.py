"""Moves an arm of a finished graph into a subgraph that runs only if the arm is taken.

Until then it is an arm of a select like any other, and its selects stay. So every check and pass
sees one flat graph, and what they add in the middle of the arm is sorted out here.
"""

from __future__ import annotations

import operator
from collections.abc import Collection
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_symbols, free_unbacked_symbols

from transpile.runtime._devices import syncs
from transpile.runtime._graph import node_tags, random_ops
from transpile.runtime._operators import audit, mutations
from transpile.runtime._private import conditional, nodes
from transpile.runtime._private.autograd import GATE
from transpile.runtime._private.operators import EFFECT, FENCE
from transpile.runtime._refusal import Refusal

_SIZES = torch.SymInt | torch.SymFloat | torch.SymBool | torch.Size


def begin(first: Node, taken: Node) -> Node:
    """Adds the node that stands for an arm. `mark` follows once the arm has all its nodes."""
    with first.graph.inserting_before(first):
        return nodes.add(first.graph, torch.clone, taken)


def mark(start: Node, last: Node) -> None:
    node = start
    while node is not last:
        node_tags.mark_as_part_of(node := node.next, start)


def outline_all(module: GraphModule) -> dict[Node, Node]:
    """Gives the new node for each that is used outside its arm."""
    names = dict.fromkeys(name for node in module.graph.nodes for name in node_tags.arms_of(node))
    replaced: dict[Node, Node] = {}
    for start in reversed([node for node in module.graph.nodes if node.name in names]):
        new = outline(start, module)
        replaced = {old: new.get(node, node) for old, node in replaced.items()} | new
    return replaced


def outline(start: Node, module: GraphModule) -> dict[Node, Node]:
    """Inner arms go first. After a Refusal, the graph still computes the same."""
    graph, (taken,) = module.graph, start.all_input_nodes
    inside, following = _sort_out(start)
    results = [node for node in inside if not inside.keys() >= node.users.keys()]
    _check(start, inside, following, results)
    if not results:
        raise Refusal("its results are unused")
    gates = {node for node in inside if _is_gate(node, taken)}
    body, operands = subgraph(module, list(inside), results, gates)
    arm = GraphModule(module, body)
    parts = {
        f"arm_{start.name}": arm,
        f"zeros_{start.name}": GraphModule({}, conditional.zeros_for(arm.graph)),
    }
    for name, part in parts.items():
        module.add_submodule(name, part)
    draws = any(map(random_ops.may_draw, nodes.of_all_graphs(arm)))
    with graph.inserting_before(end := max(inside).next):
        call = graph.call_function(
            conditional.RUN_IF, (taken, *map(graph.get_attr, parts), draws, *operands)
        )
        replaced = replace(call, inside, results)
    for node in (call, *replaced.values()):
        node_tags.copy_arms(start, node)
    for node in following:
        end.prepend(node)
    erase([start, *inside])
    module.recompile()
    return replaced


def replace(call: Node, inside: Collection[Node], results: list[Node]) -> dict[Node, Node]:
    """Has the rest of the graph use the items of `call`. Gives the one for each of `results`."""
    call.meta["example_value"], replaced = tuple(map(nodes.example, results)), {}
    for index, old in enumerate(results):
        item = replaced[old] = call.graph.call_function(operator.getitem, (call, index))
        item.meta["example_value"] = nodes.example(old)
        old.replace_all_uses_with(item, lambda user: user not in inside)
    return replaced


def erase(inside: list[Node]) -> None:
    graph = inside[0].graph
    for node in reversed(inside):
        graph.erase_node(node)
    for node in graph.find_nodes(op="get_attr"):
        if not node.users:
            graph.erase_node(node)


def _sort_out(start: Node) -> tuple[dict[Node, None], list[Node]]:
    """The nodes for the subgraph, and those in between that must follow it. Others precede it."""
    later = list(filter(nodes.is_call, nodes.after(start)))
    own: set[Node] = set()
    for node in (node for node in later if start.name in node_tags.arms_of(node)):
        if not isinstance(nodes.example(node), _SIZES) or own.intersection(node.all_input_nodes):
            own.add(node)
    dependent, last = set(own), max(own)
    for node in (node for node in later if node < last):
        if dependent.intersection(node.all_input_nodes):
            dependent.add(node)
    inside = nodes.ancestors(own, stop=lambda node: node not in dependent)
    inside |= {user for node in inside if node.target is GATE for user in node.users}
    return dict.fromkeys(sorted(inside)), sorted(dependent - inside)


def _check(
    start: Node, inside: dict[Node, None], following: list[Node], results: list[Node]
) -> None:
    calls = (call for node in inside for call in audit.calls_of(node) or ())
    is_pinned = any(node.target in (EFFECT, FENCE, nodes.ASSERT_ASYNC) for node in inside)
    if is_pinned or any(call.has_effects for call in calls):
        raise Refusal("a check or a message must run in the middle of it")
    for node in results:
        # Only the gradient of a gate's switch matters.
        is_own = start.name in node_tags.arms_of(node) or node.args[0].target is GATE  # type: ignore[union-attr]
        if not (is_own and torch.is_tensor(nodes.example(node))):
            raise Refusal(f"code after it uses `{nodes.name_of(node)}` of the arm")
    last = max(inside)
    others = [n for n in nodes.after(start) if n < last and n not in inside and nodes.is_call(n)]
    is_stale = any(
        audit.storages_of(node.all_input_nodes)
        & mutations.written_by_any([one for one in inside if one > node])
        for node in following
    )
    if is_stale or mutations.written_by_any(others):
        raise Refusal("it writes in place")
    outer = audit.storages_of(audit.inputs_of(list(inside)))
    for node in (node for node in results if node.graph.output_node() in node.users):
        shared = outer | audit.storages_of(one for one in results if one is not node)
        if audit.storages_of([node]) & shared:
            raise Refusal("it stores a view")


def subgraph(
    module: GraphModule, inside: list[Node], results: list[Node], gates: Collection[Node] = ()
) -> tuple[Graph, list[Node]]:
    """A copy of `inside` in which `gates` are open, and its operands."""
    idle = {source for gate in gates for source in gate.all_input_nodes if source in inside}
    idle = {n for n in idle if all(u in gates and u.args[1] is not n for u in n.users)}
    calls = [node for node in inside if node not in idle]
    used: list[Any] = [s for n in calls for s in (n.args[1:2] if n in gates else n.all_input_nodes)]
    graph, operands = Graph(), []
    copies: dict[Any, Any] = {}
    for source in dict.fromkeys([*_symbols(module, [*used, *calls]), *used]):
        value = nodes.example(source)
        if isinstance(value, torch.SymFloat):  # Inductor makes no tensor of one in a subgraph
            copies[source] = float(value)
        elif source not in inside and not _is_subgraph(module, source):
            _check_operand(value)
            operands.append(source)
            copies[source] = graph.placeholder(f"in_{source.name}")
            copies[source].meta["example_value"] = value
    for node in (node for node in calls if node not in copies):
        copies[node] = (
            copies[node.args[1]]
            if node in gates
            else graph.node_copy(node, lambda s: copies[s] if s in copies else graph.node_copy(s))
        )
    for node in filter(conditional.is_checkpoint, graph.nodes):
        node.target = conditional.checkpointed
    # Autograd would give such a result zeros, which the arm's backward may turn into NaN.
    for node in filter(node_tags.gets_no_gradient, results):
        copies[node] = nodes.add(graph, torch.detach, copies[node])
    graph.output(tuple(copies[node] for node in results))
    return graph, operands


def _is_gate(node: Node, taken: Node) -> bool:
    """One for gradients, which is always open inside the subgraph."""
    is_gate = node.target is torch.where and node_tags.original_of(node)
    return bool(is_gate) and syncs.origin_of(node.all_input_nodes[0]) is syncs.origin_of(taken)


def _symbols(module: GraphModule, some: list[Node]) -> list[Node]:
    values = [one for n in some for one in nodes.leaves(nodes.example(n))]
    sized = [one for one in values if isinstance(one, torch.Tensor | torch.SymInt)]
    if free_unbacked_symbols(sized):
        raise Refusal("a size in it depends on data")
    held = free_symbols(sized)
    inputs = module.graph.find_nodes(op="placeholder")
    return [
        n
        for n in inputs
        if isinstance(v := nodes.example(n), torch.SymInt) and held & free_symbols(v)
    ]


def _is_subgraph(module: GraphModule, node: Node) -> bool:
    return node.op == "get_attr" and isinstance(getattr(module, str(node.target)), GraphModule)


def _check_operand(value: Any) -> None:
    if not (isinstance(value, int | torch.SymInt) or nodes.is_plain_example(value)):
        raise Refusal("it takes a value that is neither a dense tensor nor an int")
