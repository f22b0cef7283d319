"""Speculation safety: which operators may run although the program would not have run them.

An operator passes only if it is known not to fail on any values, and to have no effect.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, guard_or_false

from transpile.runtime._operators import safe_operands
from transpile.runtime._operators.kernel_dtypes import fails_for_its_dtypes
from transpile.runtime._private import nodes, replays
from transpile.runtime._private.operators import EFFECT, STORED
from transpile.runtime._private.replays import Call
from transpile.runtime._refusal import Refusal
from transpile.runtime._stand_ins import carried_by


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Views, and operators that torch tags as pointwise or as reductions, pass without being listed.
_TAKE_EMPTY_TENSORS = names("""
    _to_copy _unsafe_view addmm arange bmm cat clone constant_pad_nd copy empty empty_like
    empty_strided eye fill full full_like lift_fresh_copy linspace masked_fill mm new_empty
    new_empty_strided new_full new_ones new_zeros ones ones_like repeat scalar_tensor stack sum zero
    zeros zeros_like
""")
_NEED_ELEMENTS = names("""
    _adaptive_avg_pool2d _adaptive_avg_pool3d _cdist_forward _euclidean_dist _fft_c2c _fft_c2r
    _fft_r2c _fused_rms_norm _log_softmax _native_batch_norm_legit
    _native_batch_norm_legit_no_training _prelu_kernel _safe_softmax _softmax _trilinear
    _unsafe_index _weight_norm_interface
    adaptive_max_pool2d adaptive_max_pool3d addbmm addmv addr all amax amin
    aminmax any argmax argmin avg_pool2d avg_pool3d baddbmm binary_cross_entropy_with_logits
    block_diag bucketize celu complex convolution count_nonzero cudnn_batch_norm cummax cummin
    cumprod cumsum diag_embed diagonal_copy dist dot elu flip floor_divide gelu glu
    grid_sampler_2d grid_sampler_3d hardshrink
    hardsigmoid hardswish hardtanh huber_loss im2col isclose isin leaky_relu linalg_cross
    linalg_vector_norm log_sigmoid_forward logcumsumexp logsumexp max max_pool2d_with_indices
    max_pool3d_with_indices mean median min mish mse_loss mv nansum native_batch_norm
    native_group_norm native_layer_norm norm pixel_shuffle pixel_unshuffle polar prod
    reflection_pad1d reflection_pad2d reflection_pad3d renorm replication_pad1d replication_pad2d
    replication_pad3d roll rot90 select_scatter slice_scatter smooth_l1_loss softplus softshrink
    sort std std_mean threshold topk trace tril triu upsample_bicubic2d upsample_bilinear2d
    upsample_linear1d upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_trilinear3d
    var var_mean vdot
""")
_UNSAFE_VIEWS = names("as_strided as_strided_ detach_ resize_ resize_as_ set_")
# These take only a shape, a dtype or a device from their other arguments.
_FIRST_ARGUMENT_ONLY = names("expand_as reshape_as to type_as view_as")
_PYTHON_DIVISIONS = {operator.floordiv, operator.mod, operator.truediv}


def check_arm(arm: list[Node], may_draw: bool = False) -> dict[Node, safe_operands.Harmless]:
    """Refuses unless running `arm` for nothing can be made harmless.

    Returns the nodes that need harmless operands for that. Writes are left to the caller, and
    with `may_draw` so are torch's random operators.
    """
    partial = {}
    for node in arm:
        if node.target in (EFFECT, nodes.ASSERT_ASYNC):
            continue
        calls, name = calls_of(node), nodes.name_of(node)
        draws = any(map(is_random, calls or ()))
        if draws and may_draw and all(call.namespace in ("aten", "prim") for call in calls or ()):
            continue
        if not draws and (harmless := remedy_for(node, calls or [])):
            partial[node] = harmless
        elif hazard := hazard_of(node, calls):
            raise Refusal(f"an arm runs {hazard}")
        if any(fails_for_its_dtypes(call) for call in calls or () if _is_total(call)):
            raise Refusal(f"an arm runs `{name}`, which fails for these dtypes")
        if has_sparse_gradient(node, calls or []):
            raise Refusal(f"an arm runs `{name}`, whose gradient is sparse")
    made = [node for node in arm if not carried_by(node)]
    if obstacle := nodes.backward_obstacle(*map(nodes.tensors_of, (made, inputs_of(arm)))):
        raise Refusal(f"an arm {obstacle}")
    return partial


def remedy_for(node: Node, calls: list[Call]) -> safe_operands.Harmless | None:
    """What keeps `node` from failing on values. None if it needs nothing, or nothing helps."""
    failing = failing_calls(nodes.name_of(node), calls)
    if not failing or _has_fixed_index(node, failing):
        return None
    operands = nodes.tensors_of(node.all_input_nodes)
    return safe_operands.remedy(nodes.name_of(node), failing, operands)


def _has_fixed_index(node: Node, failing: list[Call]) -> bool:
    """Whether an index is a list, or is the tensor that is written. Neither can be swapped."""
    others = [v for call in failing for name, v in call.arguments.items() if name != "self"]
    if nodes.storages_in(others) & written_by(failing):
        return True
    if node.target not in (operator.getitem, operator.setitem):
        return False
    index, tensor = node.args[1], nodes.example(node.all_input_nodes[0])
    lists = [
        p for p in (index if isinstance(index, tuple) else [index]) if isinstance(p, list | tuple)
    ]
    smallest = min(tensor.shape) if isinstance(index, tuple) else tensor.shape[0]
    return not all(
        type(item) is int and guard_or_false(max(item + 1, -item) <= smallest)
        for part in lists
        for item in part
    )


def check_harmless(arm: list[Node]) -> None:
    """Refuses unless `arm` is harmless as it stands."""
    for node in check_arm(arm):
        raise Refusal(f"an arm runs {hazard_of(node, calls_of(node))}")
    if any(node.target is nodes.ASSERT_ASYNC for node in arm):
        raise Refusal("an arm asserts")
    if outer_writes(arm):
        raise Refusal("an arm writes in place to a tensor from outside it")


def outer_writes(arm: list[Node]) -> set[object]:
    return storages_of(inputs_of(arm)) & set().union(*(written_by(calls_of(n)) for n in arm))


def failing_calls(name: str, calls: list[Call]) -> list[Call]:
    """Those of a node's operators that fail on some values."""
    # On fake tensors, `one_hot` is a comparison.
    return calls if name == "one_hot" else [call for call in calls if not _is_total(call)]


def inputs_of(arm: list[Node]) -> list[Node]:
    inside = set(arm)
    used = (source for node in arm for source in node.all_input_nodes)
    return list(dict.fromkeys(source for source in used if source not in inside))


def storages_of(graph_nodes: Iterable[Node]) -> set[object]:
    return set(map(nodes.storage, nodes.tensors_of(graph_nodes)))


def differentiable_inputs(node: Node, name: str) -> list[Node]:
    """The operands to which a node called `name` passes its gradient."""
    if name.endswith("_like") or name.startswith("new_"):
        return []  # such a tensor has gradients only from what is written into it
    return node.all_input_nodes[:1] if name in _FIRST_ARGUMENT_ONLY else node.all_input_nodes


def written_by(calls: list[Call] | None) -> set[object]:
    return {nodes.storage(tensor) for call in calls or () for tensor in call.written}


def are_views(calls: list[Call] | None) -> bool:
    """Whether these operators only make views, or ask about metadata."""
    return calls is not None and all(call.is_view or call.namespace == "prim" for call in calls)


def calls_of(node: Node) -> list[Call] | None:
    """The operators that `node` runs, or None if that cannot be seen."""
    if carried_by(node):
        return []
    if nodes.tensors_in(nodes.example(node)) or storages_of(node.all_input_nodes):
        return (
            [] if node.target is STORED or _computes_size(node) else replays.replay_of(node).calls
        )
    is_switch = node.target in (nodes.SET_GRAD_ENABLED, *nodes.AUTOCAST_SWITCHES)
    return [] if is_switch or _computes_size(node) else None


def _computes_size(node: Node) -> bool:
    """Whether `node` gives Python numbers that do not depend on any tensor's values."""
    value = nodes.example(node)
    if type(value) is int and node.target != "item":
        return True
    if not isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool | torch.Size):
        return False
    if node.target in _PYTHON_DIVISIONS and isinstance(divisor := node.args[1], Node):
        return guard_or_false(nodes.example(divisor) != 0)
    is_read = node.target == "item" and not nodes.reads_python_number(node)
    is_partial = getattr(node.target, "__module__", None) == "math"
    return not (is_read or is_partial or free_unbacked_symbols(value))


def hazard_of(node: Node, calls: list[Call] | None) -> str | None:
    """What `node` does, if it could fail on values or have an effect other than a write."""
    name = nodes.name_of(node)
    if calls is None:
        return f"`{name}`, whose operators cannot be seen"
    if any(map(is_random, calls)):
        return f"`{name}`, which draws random numbers"
    for call in failing_calls(name, calls):
        return f"`{name}` ({call.namespace}.{call.name}), which may fail on some values"
    gives_nothing = nodes.example(node) is None and bool(storages_of(node.all_input_nodes))
    if (gives_nothing or name.endswith("_")) and node.target not in (operator.and_, operator.or_):
        return None if written_by(calls) else f"`{name}`, which changes a tensor's properties"
    return None


def is_random(call: Call) -> bool:
    if _is_attention(call):
        return bool(call.arguments.get("dropout_p"))
    return torch.Tag.nondeterministic_seeded in call.tags


def has_sparse_gradient(node: Node, calls: list[Call]) -> bool:
    """No gate can pass one on."""
    asks = any(call.arguments.get("sparse") or call.arguments.get("sparse_grad") for call in calls)
    return asks and any(tensor.requires_grad for tensor in nodes.tensors_in(nodes.example(node)))


def is_listed_as_total(name: str) -> bool:
    """Whether the ATen operator `name` is known to take any values, given tensors with elements."""
    return name in _TAKE_EMPTY_TENSORS or name in _NEED_ELEMENTS


def takes_empty_tensors(call: Call) -> bool:
    name = call.name if call.name.endswith("__") else call.name.removesuffix("_")
    is_listed = name in _TAKE_EMPTY_TENSORS or name.startswith("sym_") or call.namespace == "prim"
    return is_listed or call.is_view or torch.Tag.pointwise in call.tags


def _is_attention(call: Call) -> bool:
    return call.name.startswith("_scaled_dot_product")


def _is_total(call: Call) -> bool:
    if call.namespace != "aten":
        return call.namespace == "prim" or call.name == "fma"  # questions about metadata
    name = call.name if call.name.endswith("__") else call.name.removesuffix("_")
    operands = call.operands
    if name in safe_operands.DIVISIONS and not any(t.is_floating_point() for t in operands):
        divisor = call.arguments["other"]
        is_exact = name == "div" and call.arguments.get("rounding_mode") is None
        return is_exact or (not torch.is_tensor(divisor) and guard_or_false(divisor > 0))
    if name == "pow" and not any(t.is_floating_point() for t in operands):
        exponent = call.arguments["exponent"]
        return not isinstance(exponent, int) or exponent >= 0
    if call.is_view or torch.Tag.inplace_view in call.tags:
        return call.name not in _UNSAFE_VIEWS
    if takes_empty_tensors(call):
        return True
    # Fake tensors do not raise where the real operator would, on an empty input.
    is_listed = name in _NEED_ELEMENTS or torch.Tag.reduction in call.tags or _is_attention(call)
    return is_listed and all(guard_or_false(tensor.numel() > 0) for tensor in operands)
