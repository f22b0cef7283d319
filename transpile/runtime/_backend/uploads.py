"""Copies 0-d tensors from the CPU to an accelerator without a host-device sync.

A plain copy syncs. With `non_blocking`, Inductor may reuse the source's memory before it is read.
"""

from __future__ import annotations

import collections
import functools

import torch
from torch.fx import Graph, GraphModule, Node

from transpile.runtime._devices import syncs
from transpile.runtime._graph import random_ops
from transpile.runtime._operators import audit
from transpile.runtime._private import backends, breaks, nodes, replays, surroundings
from transpile.runtime._private.operators import EFFECT, STORED, UPLOAD
from transpile.runtime._private.trace import Trace
from transpile.runtime._refusal import Refusal

_SMALL = 1 << 12


def watch(trace: Trace) -> None:
    """For a graph that has lost a break."""
    if trace.is_first("uploads") and not surroundings.is_exporting(trace):
        breaks.last_of_all(trace, breaks.refusing(trace)(functools.partial(_finish, trace)))


def _finish(trace: Trace, module: GraphModule) -> None:
    graphs = nodes.graph_modules(module)
    if not any(map(syncs.is_on_accelerator, nodes.of_all_graphs(module))):
        return
    is_captured = backends.uses_cuda_graphs(trace)
    # A backward CUDA graph needs its saved tensors at fixed addresses, as in a forward one.
    is_saved = is_captured and any(map(nodes.needs_gradient, module.graph.nodes))
    uploaded: dict[tuple[Node, torch.device], Node] = {}

    def upload(source: Node, user: Node) -> Node:
        key = source, nodes.tensors_in(nodes.example(user))[0].device
        if key not in uploaded or nodes.version(nodes.example(source)):
            with user.graph.inserting_before(user):
                made = nodes.add(user.graph, UPLOAD, *key)
                uploaded[key] = nodes.add(user.graph, STORED, made) if is_saved else made
        return uploaded[key]

    for part in graphs:
        for node in list(filter(nodes.is_call, part.graph.nodes)):
            if _is_inner_move(node):
                for source in _cpu_scalars(node):
                    node.replace_all_uses_with(upload(source, node))
                    part.graph.erase_node(node)
            elif is_captured and nodes.name_of(node) not in ("to", "type_as"):
                for source in _cpu_scalars(node):  # a replay would use the recorded value
                    node.replace_input_with(source, upload(source, node))
    if is_captured:
        _keep_on_cpu(module.graph)
        _check_floats(module.graph)
    for part in graphs:
        part.recompile()


def _cpu_scalars(node: Node) -> list[Node]:
    """Those that a kernel of `node` takes. Inductor makes constants on the device itself."""
    sources = [one for one in node.all_input_nodes if _is_cpu_scalar(one)]
    is_kernel = sources and syncs.is_on_accelerator(node)
    calls = audit.calls_of(node) if is_kernel and not nodes.is_in_function_transform(node) else None
    if calls is None or any(map(_needs_it_on_cpu, calls)):
        return []
    return [one for one in sources if any(map(_varies, nodes.ancestors([one])))]


def _needs_it_on_cpu(call: replays.Call) -> bool:
    return call.namespace not in ("aten", "prim") or call.name == "_local_scalar_dense"


def _is_inner_move(node: Node) -> bool:
    return syncs.is_move(node) and all(user.op != "output" for user in node.users)


def _is_cpu_scalar(node: Node) -> bool:
    tensor = nodes.example(node)
    return torch.is_tensor(tensor) and tensor.is_cpu and tensor.dim() == 0


def _varies(node: Node) -> bool:
    return node.op == "placeholder" or node.target is EFFECT or random_ops.may_draw(node)


def _keep_on_cpu(graph: Graph) -> None:
    """Inductor would move results, such as flags, to the device with the scalars they come from."""
    output = graph.output_node()
    held = [*graph.find_nodes(op="placeholder"), *output.all_input_nodes]
    holders = collections.Counter(memory for node in held for memory in audit.storages_of([node]))
    for node in output.all_input_nodes:
        if _is_small_on_cpu(tensor := nodes.example(node)) and holders[nodes.storage(tensor)] == 1:
            with graph.inserting_before(output):
                output.replace_input_with(node, nodes.add(graph, STORED, node))


def _is_small_on_cpu(value: object) -> bool:
    is_plain = isinstance(value, torch.Tensor) and value.is_cpu and not value.requires_grad
    return is_plain and nodes.likely_size(value.numel()) <= _SMALL  # type: ignore[attr-defined]


def _check_floats(graph: Graph) -> None:
    """A changing float is a CPU input too, which Inductor moves unless our operators need it."""
    ours = (node for node in graph.nodes if node.target in (EFFECT, STORED, UPLOAD))
    operands = [source for node in ours for source in node.all_input_nodes]
    on_cpu = nodes.ancestors(operands, stop=syncs.is_on_accelerator)
    kernels = filter(syncs.is_on_accelerator, graph.nodes)
    taken = [source for node in kernels for source in node.all_input_nodes]
    floats = nodes.ancestors(
        taken, stop=lambda node: not isinstance(nodes.example(node), torch.SymFloat)
    )
    if any(nodes.reads_python_number(node) for node in floats & on_cpu):
        raise Refusal("a CUDA graph would keep the first value of a float that the CPU needs too")
