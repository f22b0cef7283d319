"""Lets Inductor cache a graph whose only ordered effects are ours.

It turns down every graph with such an effect, as an operator may depend on state that the cache
key does not cover. Ours looks up its action as it runs, by a key that is part of the graph, and
Dynamo has traced the site in this process before the cache is asked.
"""

from __future__ import annotations

from contextlib import AbstractContextManager

import torch
from torch._higher_order_ops.effects import has_effects
from torch._inductor import config
from torch._library.simple_registry import singleton as registry
from torch._ops import OpOverload
from torch.fx import GraphModule, Node
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from transpile.runtime._private import effect_code, nodes, operators

_WITH_EFFECTS = "torch.ops.higher_order.with_effects"
_KNOWN_NAMESPACES = {"aten", "higher_order", "prims", operators.NAMESPACE}
_KNOWN_PACKAGES = {"_operator", "builtins", "math", "torch"}


def allowing(module: GraphModule) -> AbstractContextManager[object]:
    """The mark holds only while the backend compiles this graph, and only in this thread."""
    marked = dict(config.unsafe_marked_cacheable_functions)
    if not _may_have_other_effects(module):
        # The value is part of the cache key.
        marked.setdefault(_WITH_EFFECTS, f"transpile {effect_code.VERSION}")
    return config.patch(unsafe_marked_cacheable_functions=marked)  # type: ignore[no-any-return]


def _may_have_other_effects(module: GraphModule) -> bool:
    inputs = map(nodes.example, module.graph.find_nodes(op="placeholder"))
    calls = list(filter(nodes.is_call, nodes.of_all_graphs(module)))
    called = (operator for node in calls for operator in nodes.overloads_of(node))
    if any(has_effects(operator) and operator is not operators.EFFECT for operator in called):
        return True
    # Another library's operator, function or tensor class may call one out of sight.
    return _is_any_foreign_effect_registered() and (
        any(map(_is_foreign, calls)) or any(map(is_traceable_wrapper_subclass, inputs))
    )


def _is_any_foreign_effect_registered() -> bool:
    return any(
        entry.effect.effect is not None and name.partition("::")[0] not in _KNOWN_NAMESPACES
        for name, entry in list(registry._data.items())
    )


def _is_foreign(node: Node) -> bool:
    if node.op != "call_function":
        return node.op == "call_module"
    operator = nodes.overloads_of(node)[0]
    if isinstance(operator, OpOverload):
        return operator.namespace not in _KNOWN_NAMESPACES
    package = (getattr(operator, "__module__", None) or torch.__name__).partition(".")[0]
    return package not in _KNOWN_PACKAGES
