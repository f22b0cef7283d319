"""Has Inductor store the values of some nodes, in place of computing them in each kernel.

It is a mark and not an operator, so that Inductor's passes see the same aliases as without it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from torch.fx import Node

from transpile.runtime._private import backend_chain, backends, nodes, patches
from transpile.runtime._private.trace import Trace

_MARK = "transpile_realize"


def request(trace: Trace, marked: Sequence[Node]) -> None:
    for node in marked:
        nodes.annotate(node, _MARK)
    backends.cache_apart(trace, " ".join(["realized", *(node.name for node in marked)]))
    backend_chain.compile_under(trace, _realizing)


def _realizing() -> AbstractContextManager[object]:
    from torch._inductor.ir import TensorBox  # slow to import

    def run_node(lower: Callable[..., Any], graph: Any, node: Node) -> Any:
        result = lower(graph, node)
        if isinstance(result, TensorBox) and nodes.is_annotated(node, _MARK):
            result.realize()
        return result

    return patches.LOWER_NODE.wrapped(run_node)
