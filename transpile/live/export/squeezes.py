"""Finds a `squeeze` whose rank depends on data. torch traces it as if that size were never 1."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from transpile.live._dynamo import unbacked
from transpile.live.export import model_lines
from transpile.live.sizes.assumptions import squeezed_sizes
from transpile.runtime._private import nodes, recorded_nodes, recording
from transpile.runtime._refusal import ExportRefusal

FUNCTIONS = torch.squeeze, torch.Tensor.squeeze, torch.Tensor.squeeze_

_aten = torch.ops.aten
_SQUEEZES = _aten.squeeze, _aten.squeeze_
_IGNORE_RANK = (
    *(_aten.all.default, _aten.any.default, _aten.max.default, _aten.min.default),
    *(_aten.mean.default, _aten.sum.default, _aten._assert_tensor_metadata.default),
)
_TAKE_ANY_INDEX = _aten.index_select.default, _aten.index_add.default, _aten.index_add_.default


class UnknownRank(ExportRefusal):
    """The next trace may test the sizes at its line."""


def placed(squeeze: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """torch notes only the lines of `forward` methods."""
    is_unknown, result = bool(unknown_sizes(*args, **kwargs)), squeeze(*args, **kwargs)
    if is_unknown and recording.is_recording() and (place := model_lines.running()):
        recording.last_node().meta["stack_trace"] = f'  File "{place[0]}", line {place[1]}\n'
    return result


def check(program: ExportedProgram) -> None:
    for node in nodes.of_all_graphs(program.graph_module):
        if getattr(node.target, "overloadpacket", None) not in _SQUEEZES:
            continue
        source = recorded_nodes.held_by(node.all_input_nodes[0])
        if unknown_sizes(source, *node.args[1:]) and _shows_rank(node):
            raise UnknownRank(
                *(model_lines.of_node(node) or ("the model", 0)),
                "`squeeze` drops a size that depends on data whenever that is 1",
                "name only dimensions that are always 1, as in `squeeze(1)`",
            )


def unknown_sizes(input: torch.Tensor, *dims: Any, **named: Any) -> list[Any]:
    """Those that `squeeze` looks at, and that may be 1."""
    sizes = filter(unbacked.symbols_in, squeezed_sizes(input.shape, [*dims, *named.values()]))
    return [size for size in sizes if not unbacked.is_known(size != 1)]


def _shows_rank(node: Node) -> bool:
    """Whether one more dimension of size 1 in `node` can change a result."""
    is_written = bool(recorded_nodes.written_by(node))
    return is_written or any(_shows_through(user, node) for user in node.users)


def _shows_through(user: Node, source: Node) -> bool:
    if user.target in _IGNORE_RANK:
        return False
    if user.target in _TAKE_ANY_INDEX:
        return user.args[2] is not source or user.args.count(source) > 1
    if user.target in (_aten.flatten.using_ints, _aten.reshape.default, _aten.view.default):
        return user.args[1:] not in ((), ([-1],))
    is_lookup = user.target is _aten.index.Tensor and user.args[1] == [source]
    is_pointwise = torch.Tag.pointwise in getattr(user.target, "tags", ())
    keeps_order = is_lookup or (is_pointwise and user.all_input_nodes == [source])
    return not keeps_order or _shows_rank(user)
