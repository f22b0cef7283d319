"""Which arms can run for every size that an export allows.

torch traces as if a dynamic size were at least 2, and compiles again when it is not. An exported
program has no second graph, so what passed the audit may still fail on a size of 0 or 1.
"""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import has_free_symbols

from transpile.runtime._operators import audit
from transpile.runtime._private import nodes
from transpile.runtime._private.replays import Call

_TAKE_ANY_SIZE = audit.names("""
    _log_softmax _safe_softmax _softmax _to_copy addmm alias all any bmm cat clone copy cumsum
    detach empty empty_like expand fill full full_like gelu masked_fill mean mm new_empty new_full
    new_ones new_zeros ones ones_like permute prod repeat scalar_tensor stack sum t transpose tril
    triu unsqueeze zero zeros zeros_like
""")
_ALONG_DIM = audit.names("""
    amax amin argmax argmin linalg_vector_norm logsumexp max min select slice sort split
    split_with_sizes squeeze std topk unbind var
""")
_TAKE_ANY_BATCH = audit.names("_native_batch_norm_legit_no_training convolution")
_SIZE_ARITHMETIC = audit.names("add eq ge getitem gt le lt mul ne numel size stride sym_size")


def may_fail(arm: list[Node]) -> bool:
    return not all(map(_is_safe, filter(nodes.is_call, arm)))


def _is_safe(node: Node) -> bool:
    if isinstance(nodes.example(node), torch.SymInt | torch.SymFloat | torch.SymBool):
        return nodes.name_of(node) in _SIZE_ARITHMETIC and not any(
            isinstance(operand, int) and operand < 0 and nodes.name_of(node) in ("add", "mul")
            for operand in node.args
        )
    used = [*map(nodes.example, node.all_input_nodes)]
    return not _is_dynamic(used) or all(map(_takes_any_size, audit.calls_of(node) or ()))


def _is_dynamic(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_is_dynamic, value))
    if torch.is_tensor(value):
        return _is_dynamic(value.shape)
    return isinstance(value, torch.SymInt) and has_free_symbols(value)


def _takes_any_size(call: Call) -> bool:
    name, given = call.name.removesuffix("_"), call.arguments
    first, *rest = list[Any](given.values() or [None])
    if call.namespace == "prim" or name.startswith("sym_") or not _is_dynamic([first, *rest]):
        return True
    if torch.Tag.pointwise in call.tags or name in _TAKE_ANY_SIZE:
        return True
    if name in ("view", "_unsafe_view"):  # -1 is ambiguous beside a size of 0
        return not (_is_dynamic(rest) and any(type(n) is int and n == -1 for n in rest[0]))
    if name == "slice" and not _is_dynamic(rest) and rest[1:3] == [0, sys.maxsize]:
        return True
    if name in _ALONG_DIM:
        given_dims = given.get("dim", 0 if call.is_view and name != "squeeze" else None)
        dims = [given_dims] if isinstance(given_dims, int) else given_dims or []
        return bool(dims) and not _is_dynamic([rest, [first.shape[dim] for dim in dims]])
    if name in _TAKE_ANY_BATCH:
        return not _is_dynamic([first.shape[1:], rest])
    if name == "embedding":
        return not _is_dynamic(first)
    return name == "native_layer_norm" and not _is_dynamic(rest)
