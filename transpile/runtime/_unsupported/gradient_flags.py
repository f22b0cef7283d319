"""Changes of `requires_grad`, which AOTAutograd would lose.

An input gets its flag just ahead of the graph. A tensor that the graph makes gets it only on its
fake value: no caller can ask for its gradient, so only the flags of the results have to be right.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import GraphModule, Node

from transpile.runtime._effects import markers
from transpile.runtime._graph import node_tags
from transpile.runtime._private import (
    backend_chain,
    breaks,
    hooks,
    leaves,
    nodes,
    surroundings,
    unsupported_calls,
    values,
)
from transpile.runtime._private.backend_chain import Compiled, Stage
from transpile.runtime._private.trace import Trace
from transpile.runtime._private.values import Value
from transpile.runtime._refusal import Refusal
from transpile.runtime._stand_ins import carried_in
from transpile.runtime._unsupported import substitution

_FLAG = "requires_grad"


@dataclass
class _Changes:
    inputs: dict[Node, bool] = field(default_factory=dict)
    made: list[Node] = field(default_factory=list)
    """The new leaves."""
    unflagged: list[tuple[Node, Node | None]] = field(default_factory=list)
    """Those whose flag the graph does not set, each with the node after which it would."""
    sites: list[breaks.Site] = field(default_factory=list)


def begin(trace: Trace) -> None:
    hooks.replace_calls(trace, _call)
    leaves.replace_stores(trace, _FLAG, _store)


def _store(trace: Trace, tensor: Value, flag: Value) -> Value | None:
    wanted = values.as_immutable(flag.realize())
    if not (values.is_plain_tensor(tensor) and isinstance(wanted, bool)):
        return None
    if not values.example(tensor).is_leaf:  # Python is to raise the error
        return None
    return substitution.attempt(trace, lambda site: change(site, tensor, wanted))


def _call(
    trace: Trace, function: Value, args: list[Value], kwargs: dict[str, Value]
) -> Value | None:
    if values.builtin_among(function, (setattr,)) and len(args) == 3:
        is_flag = values.as_immutable(args[1].realize()) == _FLAG
        return (
            values.constant(None) if is_flag and _store(trace, args[0].realize(), args[2]) else None
        )
    tensor, method = unsupported_calls.tensor_method(function)
    if method == "requires_grad_" and len(given := [*args, *kwargs.values()]) < 2:
        flag = given[0].realize() if given else values.constant(True)
        is_idle = values.as_immutable(flag) is values.example(tensor).requires_grad
        return None if is_idle else _store(trace, tensor, flag)
    is_factory = _FLAG in kwargs and (
        method.startswith("new_") or unsupported_calls.is_operator(function)
    )
    if is_factory and values.as_immutable(kwargs[_FLAG].realize()) is True:
        options = {name: value for name, value in kwargs.items() if name != _FLAG}
        return substitution.attempt(
            trace, lambda site: change(site, site.call(function, *args, **options), True)
        )
    return None


def change(trace: Trace, tensor: Value, flag: bool) -> Value:
    """Sets the flag of a leaf, and returns it."""
    fake = values.example(tensor)
    held = trace.output.tracers[0].graph.find_nodes(op="placeholder")
    source = next((node for node in held if nodes.example(node) is fake), None)
    # Nothing guards that an input is a leaf, so the store must have its chance to raise.
    may_raise = source is not None and flag and values.type_of(tensor) is torch.Tensor
    if fake.requires_grad == flag and not (may_raise and substitution.is_in_main_graph(trace)):
        return tensor
    if not substitution.is_in_main_graph(trace):
        raise Refusal("`requires_grad` changes in an arm, an export, `vmap` or the like")
    node = values.node_of(tensor)
    if carried_in(tensor) or node_tags.is_select(node) or not nodes.is_plain_example(fake):
        raise Refusal("`requires_grad` changes on a tensor that the graph only stands in for")
    changes = _changes(trace)
    changes.sites.append(breaks.site_of(trace))
    if source is not None:
        if fake.requires_grad != flag:
            _check_is_unused(trace, source, changes)
        changes.inputs[source] = flag
        trace.emit("detach", tensor)  # keeps it among the inputs
    elif flag and nodes.is_call(node):
        changes.made.append(node)
        changes.unflagged.append((node, trace.newest_node()))
    else:
        raise Refusal("`requires_grad` changes on a constant, or is turned on and off again")
    leaves.set_flag(trace, tensor, flag)
    return tensor


def make_leaves_real(trace: Trace) -> None:
    """For a graph that differentiates with respect to them."""
    changes = trace.shared("gradient flags", _Changes)
    while changes.unflagged:
        leaf, place = changes.unflagged.pop()
        with trace.graph.inserting_after(place):
            nodes.add(trace.graph, torch.Tensor.requires_grad_, leaf, like=leaf)


def _check_is_unused(trace: Trace, source: Node, changes: _Changes) -> None:
    """Then it makes no difference that the flag changes ahead of the graph."""
    fake = nodes.example(source)
    same = [node for node in source.graph.nodes if nodes.example(node) is fake]
    users = {user for node in same for user in node.users if user not in same}
    results = nodes.tensors_of(user for user in users if nodes.name_of(user) != "detach")
    if source in changes.inputs or nodes.version(fake) or any(map(nodes.is_inexact, results)):
        raise Refusal("an input's `requires_grad` changes after the graph has used it")
    if any(effect.may_raise for effect in markers.of(trace).values()):
        raise Refusal("an input's `requires_grad` changes after a guard")


def _changes(trace: Trace) -> _Changes:
    changes = trace.shared("gradient flags", _Changes)
    if trace.is_first("changed a gradient flag"):
        breaks.when_complete(trace, functools.partial(_finish, trace, changes), is_first=True)
        leaves.compile_graph_under(trace, functools.partial(_as_changed, changes.inputs))
    return changes


@contextlib.contextmanager
def _as_changed(inputs: dict[Node, bool]) -> Iterator[None]:
    """The backend looks at the real inputs. Dynamo's guards, made later, need them as they were."""
    with contextlib.ExitStack() as stack:
        for node, flag in inputs.items():
            if (real := leaves.real_input(node)).requires_grad != flag:
                real.requires_grad_(flag)
                stack.callback(real.requires_grad_, not flag)
        yield


def _finish(trace: Trace, changes: _Changes, module: GraphModule) -> None:
    with breaks.refusing(trace, changes.sites):
        inputs = list(module.graph.find_nodes(op="placeholder"))
        flags = {inputs.index(node): flag for node, flag in changes.inputs.items()}
        made = {id(nodes.example(node)) for node in changes.made}
        if any(made & _leaves_behind(node) for node in inputs):
            raise Refusal("a tensor that is made to require gradients is written into an input")
        names = map(nodes.name_of, nodes.of_all_graphs(module))
        if changes.unflagged and any("register_hook" in name for name in names):
            raise Refusal("a hook may need the flag of a leaf that the graph makes")
        own, derived = _results_to_flag(trace, module, made)
    if flags or own or derived:
        run = functools.partial(_run, flags, own, derived)
        backend_chain.wrap(trace, Stage.GRADIENT_FLAGS, lambda _, f: functools.partial(run, f))


def _results_to_flag(
    trace: Trace, module: GraphModule, made: set[int]
) -> tuple[list[int], list[int]]:
    """The positions of those that are new leaves, and of those that come from one."""
    results = nodes.results_of(module.graph)
    behind = {
        at: found for at, node in enumerate(results) if made & (found := _leaves_behind(node))
    }
    own = [at for at in behind if id(nodes.example(results[at])) in made]
    derived = [at for at in behind if at not in own]
    if any(behind[leaf] & behind[at] for leaf in own for at in derived):
        raise Refusal("a tensor that is made to require gradients outlives the graph")
    alone = [results[at] for at in derived if behind[at] <= made]
    if alone and surroundings.ends_in_break(trace):
        raise Refusal("the code after another break may differentiate a leaf that the graph makes")
    sources = nodes.ancestors(alone, lambda node: not nodes.needs_gradient(node))
    if any(map(node_tags.is_select, sources)):
        raise Refusal("whether a result requires gradients may depend on an arm")
    return own, derived


def _leaves_behind(node: Node) -> set[int]:
    tensors = [tensor for tensor in nodes.tensors_of([node]) if tensor.requires_grad]
    steps = nodes.autograd_nodes(tensors, set())
    reached = [step.variable for step in steps if hasattr(step, "variable")]
    return set(map(id, [*reached, *(tensor for tensor in tensors if tensor.is_leaf)]))


class _FromLeaf(torch.autograd.Function):
    """Gives a tensor a history. It comes in a list, since an input would be returned as a view."""

    @staticmethod
    def forward(ctx: Any, leaf: torch.Tensor, held: list[torch.Tensor]) -> torch.Tensor:
        return held[0].detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[None, None]:
        return None, None


_from_leaf: Any = _FromLeaf.apply


def _run(
    flags: dict[int, bool], own: list[int], derived: list[int], compiled: Compiled, *inputs: Any
) -> list[Any]:
    for index, flag in flags.items():
        inputs[index].requires_grad = flag
    results = list(compiled(*inputs))
    for at in own:
        results[at] = results[at].detach().requires_grad_()
    for at in derived:
        if not results[at].requires_grad:
            with torch.enable_grad():
                results[at] = _from_leaf(torch.empty(0, requires_grad=True), [results[at]])
    return results
