"""No-op elimination: calls that return their operand, and assertions that cannot fail."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from transpile.graph._private import fakes
from transpile.graph._private.schemas import arguments_of, aten_name
from transpile.graph.editing import layouts, purity
from transpile.graph.editing.aliasing import RESHAPES
from transpile.graph.editing.editor import Editor
from transpile.graph.editing.splats import uniform_value

aten = torch.ops.aten

# These change nothing if the result has the operand's dtype, device and shape.
_COPIES = {"_to_copy", "clone", "convert_element_type", "repeat"}
_MAKE_DENSE = {"cat", "constant_pad_nd", "repeat"}
_DROPOUTS = {"alpha_dropout", "dropout", "feature_alpha_dropout", "feature_dropout"}
_KEEP_ORDER = {"_unsafe_view", "alias", "detach", "expand", "reshape", "slice", "view"}
# A chain of these may end where it began.
_REARRANGE = {*_KEEP_ORDER, "permute", "select", "squeeze", "t", "transpose", "unsqueeze"}
_LONGEST_CHAIN = 4


def drop_no_ops(editor: Editor) -> int:
    count = 0
    for node in editor.calls():
        if node.target is purity.METADATA_CHECK or node.target in purity.ASSERTIONS:
            count += _cannot_fail(editor, node) and editor.erase_check(node)
        elif same := next((n for n in _equals(editor, node) if editor.can_replace(node, n)), None):
            count += editor.replace(node, same)
        elif node.target in RESHAPES:
            count += _skip_inner_view(editor, node)
    return count


def _equals(editor: Editor, node: Node) -> Iterator[Node]:
    """The nodes that have its values, provided that they also have its type and its strides."""
    name, operand = aten_name(node), node.args[0] if node.args else None
    if name in _MAKE_DENSE and not editor.goal.are_inputs_fixed:
        return
    if name == "cat" and isinstance(operand, list | tuple) and len(operand) == 1:
        yield from node.all_input_nodes[:1]
    if not isinstance(operand, Node):
        return
    if name in _COPIES:
        is_free = arguments_of(node).get("memory_format") in (None, torch.preserve_format)
        is_pinned = arguments_of(node).get("pin_memory")
        # A copy also resolves a lazy conjugate, which an input may be.
        is_free = is_free and not fakes.value_of(node).is_complex()
        if (is_free or editor.goal.are_inputs_fixed) and not is_pinned:
            yield operand
    elif name in _DROPOUTS or (name == "constant_pad_nd" and not any(arguments_of(node)["pad"])):
        yield operand  # Active dropout is impure, so it is never replaced.
    elif name in _REARRANGE:
        yield from reversed(list(_bases(editor, node)))


def _bases(editor: Editor, view: Node) -> Iterator[Node]:
    node, keeps_order = view, True
    for _ in range(_LONGEST_CHAIN):
        name = aten_name(node)
        if name not in _REARRANGE or (name == "detach" and editor.goal.keeps_gradients):
            return
        if node.target is aten.view.dtype or (name == "squeeze" and _may_squeeze_more(node)):
            return
        inner = node.all_input_nodes[0]
        repeats = name == "expand" and not layouts.has_same_type(
            *map(fakes.value_of, (node, inner))
        )
        node, keeps_order = inner, keeps_order and name in _KEEP_ORDER and not repeats
        ours, theirs = fakes.value_of(view), fakes.value_of(node)
        is_here = statically_known_true(ours.storage_offset() == theirs.storage_offset())
        if is_here and (keeps_order or _has_distinct_strides(theirs)):
            yield node


def _may_squeeze_more(squeeze: Node) -> bool:
    """A trace takes a dynamic size to be other than 1."""
    shape, axes = fakes.value_of(squeeze.all_input_nodes[0]).shape, arguments_of(squeeze).get("dim")
    axes = range(len(shape)) if axes is None else fakes.leaves(axes)
    return bool(shape) and any(type(shape[axis]) is not int for axis in axes)


def _has_distinct_strides(tensor: torch.Tensor) -> bool:
    """Only then do equal strides show that no axis has moved."""
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    strides = [fakes.likely(stride) for size, stride in axes if fakes.likely(size) != 1]
    return len({0, *strides}) > len(strides)


def _skip_inner_view(editor: Editor, node: Node) -> bool:
    inner = node.all_input_nodes[0]
    if inner.target not in RESHAPES or fakes.depends_on_data(fakes.value_of(node)):
        return False
    # Only `view` makes its result a view for autograd, so a result must not gain or lose one.
    if editor.memory.escapes(node) and inner.target is not node.target:
        return False
    return editor.replace(node, editor.add(node, node.target, inner.args[0], *node.args[1:]))


def _cannot_fail(editor: Editor, check: Node) -> bool:
    if check.target is not purity.METADATA_CHECK:
        is_one = all(layouts.has_one_element(fakes.value_of(n)) for n in check.all_input_nodes)
        return is_one and bool(uniform_value(editor, check.args[0]))
    source, wanted = check.all_input_nodes[0], arguments_of(check)
    tensor, is_fixed = fakes.value_of(source), editor.goal.are_inputs_fixed
    if not is_fixed and (source.op == "placeholder" or wanted["stride"] is not None):
        return False  # The proof for all other values rests on the check of the inputs.
    kinds = {"dtype": tensor.dtype, "device": tensor.device, "layout": tensor.layout}
    if any(wanted[name] not in (None, actual) for name, actual in kinds.items()):
        return False
    sizes = torch.fx.node.map_arg([wanted["size"], wanted["stride"]], fakes.value_of)
    return all(
        want is None or layouts.are_equal(want, have())
        for want, have in zip(sizes, (tensor.size, tensor.stride), strict=True)
    )
