"""Outlines arms that cannot both run into `torch.cond`, in an export, where a break is fatal.

The site is traced as any branch is, so results, stores and writes are merged as usual. Once the
graph is complete, its arms move into the branches of a `cond`, which replaces each `where`.
"""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from transpile.runtime._operators import audit
from transpile.runtime._private import breaks, exports, nodes
from transpile.runtime._private.arms import Arm
from transpile.runtime._private.trace import Trace
from transpile.runtime._refusal import Refusal

_Span = tuple[Node, Node]
"""Marks before and after an arm. Sites further out go on adding nodes between them."""
_DENSE: dict[str, Any] = {"memory_format": torch.contiguous_format}
_CANNOT = "the arms cannot both run, and `torch.cond` cannot hold them: "


def of_either_size(predicate: Any, first: Any, second: Any) -> torch.Tensor:
    """Stands for a `torch.where` between tensors of different sizes. It never runs."""
    pairs = zip(first.shape, second.shape, strict=True)
    sizes = [m if nodes.is_same_size(m, n) else nodes.new_size() for m, n in pairs]
    return (first.sum() + second.sum()).to(first.dtype).expand(sizes).clone(**_DENSE)  # type: ignore[no-any-return]


def enclose(trace: Trace, arms: tuple[Arm, Arm], predicate: Node) -> None:
    _check([node for arm in arms for node in arm.nodes])
    spans = [_marked(arm, predicate) for arm in arms]
    breaks.after_other_checks(trace, functools.partial(_outline, predicate, spans))


def _check(arm_nodes: list[Node]) -> None:
    for node in arm_nodes:
        if node.target in (nodes.ASSERT_ASYNC, of_either_size):
            continue
        calls, name = audit.calls_of(node), nodes.name_of(node)
        if calls is None and nodes.tensors_in(nodes.example(node)):
            raise Refusal(f"an arm runs `{name}`, whose operators cannot be seen")
        if nodes.example(node) is None and calls != [] and not audit.written_by(calls):
            raise Refusal(f"an arm runs `{name}` for its effect, which `torch.cond` may drop")


def _marked(arm: Arm, predicate: Node) -> _Span | None:
    def mark(before: Node) -> Node:
        with predicate.graph.inserting_before(before):
            return nodes.add(predicate.graph, torch.logical_not, predicate)

    return (mark(min(arm.nodes)), mark(max(arm.nodes).next)) if arm.nodes else None


def _outline(predicate: Node, spans: list[_Span | None], module: GraphModule) -> None:
    graph = module.graph
    sides = [_inside(module, span) if span else [] for span in spans]
    moved = {*sides[0], *sides[1]}
    selects = [node for node in graph.nodes if _selects_on(node, predicate) and node not in moved]
    marks = [mark for span in spans for mark in span or ()]
    # Selects between numbers convert them first. The value from the other arm is then never used.
    loose = [n for n in sorted(moved) if any(u not in moved and u not in selects for u in n.users)]
    selects = [s for s in selects if s.target is of_either_size or moved & set(s.all_input_nodes)]
    selects, loose = _split_off_unpaired(selects, loose, moved, max(marks, default=predicate))
    results = [
        [select.args[side] for select in selects] + [n if n in arm else (n,) for n in loose]
        for side, arm in enumerate(sides, start=1)
    ]
    used = [source for node in sorted(moved) for source in node.all_input_nodes]
    used += [result for side in results for result in side if isinstance(result, Node)]
    operands = [s for s in dict.fromkeys(used) if s not in moved and not _is_branch(module, s)]
    with graph.inserting_before(max(marks) if marks else min(selects)):
        branches = add_branches(module, predicate, operands, sides, results)
        chosen = graph.call_function(nodes.COND, (predicate, *branches, _apart(operands)))
        chosen.meta = dict(predicate.meta)
        chosen.meta["example_value"] = tuple(map(nodes.example, [*selects, *loose]))
        nodes.bind_sizes(chosen, _unequal_sizes(selects))
        has_gradients = any(t.requires_grad for t in nodes.tensors_of(used))
        for index, old in enumerate([*selects, *loose]):
            item = graph.call_function(operator.getitem, (chosen, index))
            item.meta = predicate.meta | {"example_value": nodes.example(old)}
            if _outer_dim(*(side[index] for side in results)):
                meta, item = item.meta, graph.call_method("contiguous", (item,))
                item.meta = dict(meta)
            if has_gradients and not nodes.example(old).requires_grad and _is_written_back(old):
                # `cond` gives every result a history, which a buffer would take over.
                meta, item = item.meta, graph.call_method("detach", (item,))
                item.meta = dict(meta)
            old.replace_all_uses_with(item, lambda user: user not in moved)
    stale = [n for n in graph.find_nodes(op="get_attr") if n.users and moved.issuperset(n.users)]
    for node in sorted({*marks, *moved, *selects, *stale}, reverse=True):
        graph.erase_node(node)
    module.recompile()


def _is_written_back(select: Node) -> bool:
    return any(user.target == "copy_" for user in select.users)


def _unequal_sizes(selects: list[Node]) -> list[tuple[int, int]]:
    shapes = [[nodes.example(side).shape for side in s.args[1:]] for s in selects]  # type: ignore[arg-type]
    return [
        (item, dim)
        for item, pair in enumerate(shapes)
        for dim, sizes in enumerate(zip(*pair, strict=False))
        if selects[item].target is of_either_size and not nodes.is_same_size(*sizes)
    ]


def _selects_on(node: Node, predicate: Node) -> bool:
    if node.target not in (torch.where, of_either_size) or len(node.args) != 3:
        return False
    condition: Any = node.args[0]
    is_moved = nodes.name_of(condition) == "to"
    return (condition.args[0] if is_moved else condition) is predicate


def _split_off_unpaired(
    selects: list[Node], loose: list[Node], moved: set[Node], end: Node
) -> tuple[list[Node], list[Node]]:
    """A select stays if one of its sides is made after the arms, as a plain number's is."""
    paired = []
    for select in selects:
        sides: list[Any] = list(select.args[1:])
        if select.target is of_either_size or all(side < end for side in sides):
            paired.append(select)
        else:
            loose += [side for side in sides if side in moved and side not in loose]
    for node in loose:
        if not torch.is_tensor(nodes.example(node)) or nodes.example(node).dim():
            raise Refusal(_CANNOT + f"code after them uses `{nodes.name_of(node)}` of one")
    return paired, loose


def _inside(module: GraphModule, span: _Span) -> list[Node]:
    """The calls of an arm, but for those that later code may share: no-ops, and sizes."""
    inside: dict[Node, None] = {}
    node = span[0]
    while (node := node.next) is not span[1]:
        value, sources = nodes.example(node), node.all_input_nodes
        is_outer = bool(sources) and not any(source in inside for source in sources)
        is_no_op = torch.is_tensor(value) and any(value is nodes.example(s) for s in sources)
        is_shared = is_outer and (is_no_op or isinstance(value, torch.SymInt | torch.Size))
        if nodes.is_call(node) and not (is_shared and _is_free(node)):
            inside[node] = None
        elif not _is_branch(module, node):
            span[0].prepend(node)
            node = next(reversed(inside), span[0])
    return list(inside)


def _is_free(node: Node) -> bool:
    calls = audit.calls_of(node)
    return calls is not None and all(call.namespace == "prim" for call in calls)


def _is_branch(module: GraphModule, node: Node) -> bool:
    return node.op == "get_attr" and isinstance(getattr(module, str(node.target)), GraphModule)


def _apart(operands: list[Node]) -> tuple[Node, ...]:
    """`cond` takes tensors that share no memory, and ints."""
    given: list[Node] = []
    for operand in operands:
        if not isinstance(nodes.example(operand), torch.Tensor | torch.SymInt):
            raise Refusal(_CANNOT + "they take a tuple, or a float that was read from a tensor")
        is_shared = audit.storages_of([operand]) & audit.storages_of(given)
        given.append(nodes.add(operand.graph, torch.clone, operand) if is_shared else operand)
    return tuple(given)


def add_branches(
    module: GraphModule,
    predicate: Node,
    operands: list[Node],
    arms: list[list[Node]],
    results: list[list[Any]],
) -> list[Node]:
    """Makes a submodule of each arm for `torch.cond`, and fetches both at the insertion point."""
    names = [f"{predicate.name}_{side}" for side in ("true", "false")]
    outer_dims = list(map(_outer_dim, *results))
    for name, arm, given in zip(names, arms, results, strict=True):
        module.add_submodule(name, _branch(module, operands, arm, given, outer_dims))
    return list(map(module.graph.get_attr, names))


def _outer_dim(*sides: Any) -> int:
    """The first size of a result that depends on data. `cond` fails on a stride that does."""
    shapes = [getattr(nodes.example(one), "shape", ()) for one in sides if isinstance(one, Node)]
    for dim, sizes in enumerate(zip(*shapes, strict=True)):
        if exports.unknowns_in(sizes) or not nodes.is_same_size(sizes[0], sizes[-1]):
            return dim
    return 0


def _dense_copy(tensor: torch.Tensor, outer_dim: int) -> torch.Tensor:
    moved = tensor.movedim(outer_dim, 0)
    if all(type(size) is int for size in moved.shape[1:]):
        return moved.clone(**_DENSE).movedim(0, outer_dim)
    # `clone` would give a stride of `max(1, size)`, which `cond` rejects.
    strides = [math.prod(moved.shape[dim + 1 :]) for dim in range(moved.dim())]
    blank = torch.empty_strided(moved.shape, strides, dtype=moved.dtype, device=moved.device)
    return blank.copy_(moved).movedim(0, outer_dim)


def _branch(
    module: GraphModule,
    operands: list[Node],
    arm: list[Node],
    results: list[Any],
    outer_dims: list[int],
) -> GraphModule:
    """A result in a tuple belongs to the other arm, and is given as zero."""
    graph = Graph()
    copies = {operand: graph.placeholder(f"in_{operand.name}") for operand in operands}
    for operand, copy in copies.items():
        copy.meta["example_value"] = nodes.example(operand)
    for node in arm:
        copies[node] = graph.node_copy(node, lambda s: copies.get(s) or graph.node_copy(s))

    def result(given: Any, outer_dim: int) -> Node:
        if isinstance(given, Node):  # it may not be an operand, or have other strides
            inner = getattr(nodes.example(given), "shape", ())[1:]
            if outer_dim or not all(type(size) is int for size in inner):
                return graph.call_function(_dense_copy, (copies[given], outer_dim))
            return graph.call_function(torch.clone, (copies[given],), _DENSE)
        like = nodes.example(given[0])
        return graph.call_function(torch.zeros, ((),), {"dtype": like.dtype, "device": like.device})

    # torch wants at least one result.
    given = tuple(map(result, results, outer_dims))
    graph.output(given or (graph.call_function(torch.zeros, ((),)),))
    return GraphModule(module, graph)
