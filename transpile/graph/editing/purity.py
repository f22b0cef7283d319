"""Side-effect analysis of nodes. One that is not known to be pure is impure."""

from __future__ import annotations

import functools
import operator
from typing import Any

import torch
from torch.fx import Node

from transpile.graph._private import fakes
from transpile.graph._private.schemas import arguments_of, aten_name, has_effect, schema_of
from transpile.graph.operators.extensions import extension_of
from transpile.runtime._operators.audit import is_listed_as_total, names

aten = torch.ops.aten

ASSERTIONS = {aten._assert_async.default, aten._assert_async.msg, aten._assert_scalar.default}
METADATA_CHECK = aten._assert_tensor_metadata.default

# Their schemas do not admit that they update the running statistics.
_NORMS = names("batch_norm cudnn_batch_norm instance_norm miopen_batch_norm native_batch_norm")
_IMPURE_PARTS = ("assert", "constrain", "empty", "inductor_", "resize", "token", "batch_norm_")
_PURE_NORM_PARTS = ("batch_norm_legit", "batch_norm_backward", "batch_norm_no_update")
_SIZE_PACKAGES = {"_operator", "builtins", "math", "torch"}
_FAILING_ON_INTEGERS = names("div floor_divide fmod pow remainder")
# The runtime's list has only what autograd leaves. These come before it, or after Inductor's table.
_TOTAL = names("""
    _native_batch_norm_legit_functional adaptive_avg_pool2d avg_pool2d batch_norm conv1d conv2d
    conv3d conv_transpose1d conv_transpose2d conv_transpose3d convert_element_type
    convolution_backward einsum fma group_norm iota layer_norm linear log_softmax matmul max_pool2d
    native_batch_norm_backward native_group_norm_backward native_layer_norm_backward pad rms_norm
    softmax stored _log_softmax_backward_data _softmax_backward_data select_backward slice_backward
""")


def is_pure(node: Node) -> bool:
    """Whether equal operands give an equal value, and nothing else happens but perhaps an error."""
    if node.op != "call_function" or node.meta.get("unbacked_bindings"):
        return False  # Other nodes' sizes may be named after one that reads a size from data.
    if node.target is operator.getitem:
        return True
    if (schema := schema_of(node.target)) is None:
        return _computes_size(node)
    if schema.namespace not in ("aten", "prims"):
        extension = extension_of(node.target)
        return extension.is_pure if extension else str(node.target) == "transpile.stored.default"
    if schema.name in _NORMS:
        return not written_by(node)
    is_random = torch.Tag.nondeterministic_seeded in schema.tags and not _is_switched_off(node)
    return not is_random and _may_be_pure(node.target)


@functools.cache
def _may_be_pure(target: Any) -> bool:
    schema = schema_of(target)
    if schema is None or not schema.has_result or has_effect(target):
        return False
    name = schema.name
    return any(p in name for p in _PURE_NORM_PARTS) or not any(p in name for p in _IMPURE_PARTS)


def _computes_size(node: Node) -> bool:
    values = map(fakes.value_of, (node, *node.all_input_nodes))
    return getattr(node.target, "__module__", None) in _SIZE_PACKAGES and all(
        isinstance(value, (int, float, *fakes.SYMBOLS)) for value in values
    )


def _is_switched_off(node: Node) -> bool:
    """Attention and dropout count as random, whatever their rate."""
    arguments, name = arguments_of(node), str(node.target)
    if "attention" in name:
        return arguments.get("dropout_p") == 0
    return "dropout" in name and arguments.get("train") is False


def is_removable(node: Node) -> bool:
    """Whether nothing is lost with it once its value has no use."""
    return node.op == "get_attr" or is_pure(node) or "empty" in aten_name(node)


def is_total(node: Node) -> bool:
    """Whether it is pure, and cannot fail on one set of values unless it fails on all."""
    if not is_pure(node):
        return False
    value = fakes.value_of(node)
    if not fakes.is_static(value) and fakes.depends_on_data(value):
        return False
    if (schema := schema_of(node.target)) is None:
        return node.target is operator.getitem or not fakes.depends_on_data(value)
    if schema.namespace not in ("aten", "prims", "transpile"):
        return False
    if schema.name in _FAILING_ON_INTEGERS:
        return all(tensor.is_floating_point() for tensor in fakes.tensors_in(value))
    return (
        schema.is_view
        or not schema.tags.isdisjoint({torch.Tag.pointwise, torch.Tag.reduction})
        or schema.name in _TOTAL
        or is_listed_as_total(schema.name)
        or schema.name.startswith("sym_")
        or "scaled_dot_product" in schema.name
    )


def written_by(node: Node) -> list[Node]:
    """The operands that it writes in place."""
    schema = schema_of(node.target)
    if schema is None or not (schema.written or schema.name in _NORMS):
        return []
    arguments, written = arguments_of(node), list(schema.written)
    if schema.name in _NORMS and (arguments.get("training") or arguments.get("use_input_stats")):
        written += ["running_mean", "running_var"]
    found: list[Node] = []
    torch.fx.node.map_arg([arguments.get(name) for name in written], found.append)
    return found


def is_backward(node: Node) -> bool:
    return node.meta.get("partitioner_tag") in ("is_backward", "must_be_in_backward")


def placement(node: Node) -> object:
    """Nodes that differ in this run in another pass, checkpointed region or stream."""
    meta = node.meta
    region = meta.get("recompute"), meta.get("ac_graph_id"), repr(meta.get("custom") or None)
    return is_backward(node), *region, meta.get("low_precision_pointwise_barrier")
