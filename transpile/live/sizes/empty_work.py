"""Finds the part of an arm that does nothing when the arm has no rows.

That part needs no select, no safe operands and no copy of what it writes, and it may draw.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import Node

from transpile.live._dynamo import capture_flags, unbacked
from transpile.live.sizes.selections import POSITIONS_IF
from transpile.runtime._operators import audit, costs
from transpile.runtime._private import nodes, replays
from transpile.runtime._private.replays import Call
from transpile.runtime._refusal import Refusal

_SCATTERS = audit.names("""
    index_add index_copy index_fill index_put index_reduce scatter scatter_add scatter_reduce
""")
# These give NaN or their identity for no elements, where `max` raises.
_REDUCTIONS = audit.names("""
    addmm all any binary_cross_entropy binary_cross_entropy_with_logits bmm cat count_nonzero dot
    huber_loss linalg_vector_norm mean mm mse_loss nansum new_empty new_full new_ones new_zeros
    nll_loss_forward prod smooth_l1_loss sum
""")
# No eager run can follow a failure in backward, where `pdist` even ends the process.
DIFFERENTIABLE_WITHOUT_ROWS = audit.names("""
    _adaptive_avg_pool2d _cdist_forward _log_softmax _prelu_kernel _softmax avg_pool2d baddbmm celu
    convolution cumprod cumsum elu flip gather gelu glu grid_sampler_2d hardsigmoid hardswish
    hardtanh index index_select leaky_relu linalg_cross log_sigmoid_forward logsumexp masked_select
    max max_pool2d_with_indices min mish mv native_group_norm native_layer_norm roll softplus sort
    threshold topk tril triu upsample_bilinear2d upsample_nearest2d
""")
_NUMBERS = torch.SymInt | torch.SymBool | torch.SymFloat | torch.Size
_DIVISIONS = operator.floordiv, operator.mod, operator.truediv


class EmptyWork:
    def __init__(self, arm: list[Node], zeros: Iterable[unbacked.Symbol]) -> None:
        """`zeros` are the sizes that are 0 when the arm is not taken."""
        self.zeros = set(zeros)
        self.on_rows: list[Node] = []
        """The nodes that then give an empty tensor."""
        self.writes: list[Node] = []
        """Those that then write nothing to their first argument."""
        self.others: list[Node] = []
        """Those that have nothing to do with rows, and run in vain."""
        self._outer = audit.storages_of(audit.inputs_of(arm))
        for node in arm:
            self._add(node)

    def is_empty(self, tensor: torch.Tensor) -> bool:
        return any(unbacked.given(self.zeros, size) == 0 for size in tensor.shape)

    def _add(self, node: Node) -> None:
        results, name = nodes.tensors_in(nodes.example(node)), nodes.name_of(node)
        operands = nodes.tensors_of(node.all_input_nodes)
        if node.target is POSITIONS_IF:
            self.zeros |= unbacked.symbols_in(results)
            return
        if capture_flags.is_capture(node) and operands and self.is_empty(operands[0]):
            self.zeros |= unbacked.symbols_in(results)  # a part of nothing
        if self._computes_size(node) or node.target is torch.scalar_tensor:
            return
        is_empty = bool(results) and all(map(self.is_empty, results))
        if not (is_empty or any(map(self.is_empty, operands))):
            if unbacked.symbols_in(results) and costs.flops(replays.replay_of(node)):
                raise Refusal(f"an arm would run `{name}` on rows that it was not given")
            self.others.append(node)
            return
        replay = replays.replay_of(node)
        made = dict(enumerate(replay.results))
        if replay.calls is None or any(c.namespace not in ("aten", "prim") for c in replay.calls):
            raise Refusal(f"an arm runs `{name}`, whose operators cannot be seen")
        for at, call in enumerate(replay.calls):
            if not self._does_nothing(call, made.get(at, results)):
                raise Refusal(f"`{name}` would have an effect, or fail, with no rows")
            if nodes.needs_gradient(node) and not self._has_backward(call):
                raise Refusal(f"the backward of `{name}` may fail with no rows")
        written = [tensor for call in replay.calls for tensor in call.written]
        writes_rows = not all(map(self.is_empty, written))
        if writes_rows or self._outer & nodes.storages_in(written):
            self.writes.append(node)
        if is_empty and not writes_rows:
            self.on_rows.append(node)

    def _has_backward(self, call: Call) -> bool:
        name = call.name.removesuffix("_")
        return (
            not any(self.is_empty(one) and nodes.is_inexact(one) for one in call.operands)
            or audit.takes_empty_tensors(call)
            or torch.Tag.reduction in call.tags
            or audit.is_random(call)
            or name in DIFFERENTIABLE_WITHOUT_ROWS | _SCATTERS | _REDUCTIONS
        )

    def _computes_size(self, node: Node) -> bool:
        if node.target in _DIVISIONS and isinstance(nodes.example(node), _NUMBERS):
            divisor = torch.fx.map_arg(node.args[1], nodes.example)
            if not isinstance(divisor, torch.SymFloat) and unbacked.given(self.zeros, divisor) == 0:
                raise Refusal("an arm divides a number by its count of rows")
        is_number = isinstance(nodes.example(node), _NUMBERS | int)
        return is_number and not (capture_flags.is_capture(node) and node.target != "item")

    def _does_nothing(self, call: Call, result: Any) -> bool:
        name, results = call.name.removesuffix("_"), nodes.tensors_in(result)
        if name in _SCATTERS:
            index = nodes.tensors_in([call.arguments.get(one) for one in ("index", "indices")])
            return any(map(self.is_empty, index))
        if not all(map(self.is_empty, call.written)):
            return False
        if results and self.is_empty(results[0]):
            return True
        if any(map(self.is_empty, call.operands)):
            return name in _REDUCTIONS or not results
        return not (audit.is_random(call) or audit.failing_calls(name, [call]))
