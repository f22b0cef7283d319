"""Takes the views among the results of an `invoke_subgraph` out into the calling graph.

Once partitioned, a subgraph gives back what backward needs, which may be its own operand or another
of its results. Each would have to be copied, since Inductor takes it for a new buffer.
"""

from __future__ import annotations

import collections
import functools
import operator
from contextlib import AbstractContextManager
from typing import Any

from torch.fx import GraphModule, Node

from transpile.runtime._private import aot_compilers, joint_graphs, nodes
from transpile.runtime._private.subgraph_calls import INVOKE


def hoisted() -> AbstractContextManager[object]:
    """For the call of a backend."""
    return aot_compilers.wrapping("partition_fn", _partition)


def _partition(partition: Any, joint: GraphModule, *args: Any, **kwargs: Any) -> Any:
    _hoist(joint)
    return partition(joint, *args, **kwargs)


def _hoist(joint: GraphModule) -> None:
    calls = collections.defaultdict[Any, list[Node]](list)
    for call in joint.graph.find_nodes(op="call_function", target=INVOKE):
        calls[body := joint.get_submodule(call.args[0].target)].append(call)
        _hoist_from(call, body)
    for body, own in calls.items():
        used = {item.args[1] for call in own for item in call.users}
        results = [
            one if at in used else None for at, one in enumerate(nodes.results_of(body.graph))
        ]
        body.graph.output_node().args = (tuple(results),)
        body.graph.eliminate_dead_code()
        body.recompile()
        for call in own:
            values = zip(results, call.meta["val"], strict=False)
            call.meta["val"] = tuple(None if one is None else value for one, value in values)
    joint.recompile()


def _hoist_from(call: Node, body: Any) -> None:
    results = nodes.results_of(body.graph)
    bases = [_base_of(one) if isinstance(one, Node) else None for one in results]
    counts, caller = collections.Counter(bases), _Caller(call, body)
    for item in sorted(call.users):
        at: Any = item.args[1]
        if (base := bases[at]) and (base.op == "placeholder" or counts[base] > 1):
            with call.graph.inserting_before(item):
                item.replace_all_uses_with(caller.value_of(results[at], item))
            call.graph.erase_node(item)
    call.meta["val"] = caller.values()


def _base_of(node: Node) -> Node:
    while joint_graphs.is_view(node):
        node = node.all_input_nodes[0]
    return node


class _Caller:
    def __init__(self, call: Node, body: GraphModule) -> None:
        self._call, self._body = call, body
        inputs = body.graph.find_nodes(op="placeholder")
        self._known: dict[Node, Any] = dict(zip(inputs, call.args[2:], strict=True))

    def value_of(self, inner: Node, like: Node) -> Any:
        """A node of the calling graph. `like` says which half of it that belongs to."""
        if inner not in self._known:
            graph, value = self._call.graph, joint_graphs.value_of(inner)
            if joint_graphs.is_view(inner) or not nodes.tensors_in(value):
                made = graph.node_copy(inner, functools.partial(self.value_of, like=like))
            else:
                made = graph.call_function(operator.getitem, (self._call, self._position(inner)))
            made.meta = {**like.meta, "val": value}
            made.meta.pop("tensor_meta", None)
            self._known[inner] = made
        return self._known[inner]

    def _position(self, inner: Node) -> int:
        if inner not in (results := nodes.results_of(self._body.graph)):
            results.append(inner)
            self._body.graph.output_node().args = (tuple(results),)
            self._body.recompile()
        return results.index(inner)

    def values(self) -> tuple[Any, ...]:
        """Of the call, which may have gained results."""
        old, results = self._call.meta["val"], nodes.results_of(self._body.graph)
        return *old, *map(joint_graphs.value_of, results[len(old) :])
