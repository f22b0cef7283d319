"""Lets Inductor cache a graph with our ordered effects or our conditionals.

It turns down every graph with such an effect, as an operator may depend on state that the cache
key does not cover. Ours looks up its action as it runs, by a key that is part of the graph, and
Dynamo has traced the site in this process before the cache is asked.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path

import torch
from torch._functorch._aot_autograd import autograd_cache
from torch._higher_order_ops.effects import has_effects
from torch._inductor import config
from torch._library.simple_registry import singleton as registry
from torch._ops import OpOverload
from torch.fx import GraphModule, Node
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from transpile.runtime._private import conditional, effect_code, joint_graphs, nodes, operators

_WITH_EFFECTS = "torch.ops.higher_order.with_effects"
_KNOWN_NAMESPACES = {"aten", "higher_order", "prims", operators.NAMESPACE}
_KNOWN_PACKAGES = {"_operator", "builtins", "math", "torch"}


def allowing(module: GraphModule) -> AbstractContextManager[object]:
    """For effects. The mark holds only while the backend compiles this graph, in this thread."""
    is_safe = not _may_have_other_effects(module)
    return marking({_WITH_EFFECTS: f"transpile {effect_code.VERSION}"} if is_safe else {})


@contextlib.contextmanager
def allowing_conditionals(module: GraphModule) -> Iterator[None]:
    """The key covers the code of subgraphs, but torch does not check what they call."""
    targets = nodes.COND, conditional.RUN_IF, conditional.checkpointed
    names = dict.fromkeys((f"{one.__module__}.{one.__name__}" for one in targets), _digest())
    with marking(names):
        is_safe = all(map(_is_cacheable, nodes.of_all_graphs(module)))
    with marking(names if is_safe else {}):
        yield


def marks() -> dict[str, str]:
    return dict(config.unsafe_marked_cacheable_functions)


def marking(more: dict[str, str]) -> AbstractContextManager[object]:
    """By the name of a function. The values are part of the cache key."""
    return config.patch(unsafe_marked_cacheable_functions=more | marks())  # type: ignore[no-any-return]


@functools.cache
def _digest() -> str:
    """Of the code that turns a conditional into what the cache holds."""
    files = (Path(str(one.__file__)) for one in (conditional, joint_graphs))
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()


def _is_cacheable(node: Node) -> bool:
    try:
        autograd_cache.check_node_safe(node)
    except autograd_cache.BypassAOTAutogradCache:
        return False
    return True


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
