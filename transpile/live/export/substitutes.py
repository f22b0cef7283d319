"""Calls that non-strict export fails on, although it could record what they do."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F

from transpile.live._dynamo import export_patches, export_symbols, unbacked
from transpile.live.export import ctc_loss, model_lines, packed_sequences, squeezes
from transpile.runtime._private import exports, nodes, recording


@contextlib.contextmanager
def applied() -> Iterator[None]:
    table: dict[Any, Callable[..., Any]] = {
        **dict.fromkeys((torch.as_tensor, torch.tensor), _from_tensors),
        **dict.fromkeys((F.cross_entropy, F.nll_loss), _with_ignored_row),
        **dict.fromkeys(squeezes.FUNCTIONS, squeezes.placed),
        F.ctc_loss: ctc_loss.loss,
        F.one_hot: _one_hot,
        torch.Tensor.new_tensor: _new_from_tensors,
        **packed_sequences.SUBSTITUTES,
    }
    with (
        export_patches.substituting(table),
        export_patches.without_checks_of_packed_sequences(),
        export_patches.around_conversions(_unconverted),
    ):
        yield


def _from_tensors(build: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> torch.Tensor:
    """`torch.tensor([a.max(), b.max()])` would read each item's memory."""
    is_listed = len(args) == 1 and isinstance(args[0], list | tuple)
    tensors = nodes.tensors_in(args[0]) if is_listed else []
    if not any(map(exports.is_fake, tensors)) or kwargs.keys() - {"device", "dtype"}:
        return build(*args, **kwargs)
    dtypes = (torch.result_type(leaf, leaf) for leaf in nodes.leaves(args[0]))
    dtype = kwargs.get("dtype") or functools.reduce(torch.promote_types, dtypes)
    device = torch.get_default_device() if kwargs.get("device") is None else kwargs["device"]

    def stacked(item: Any) -> torch.Tensor:
        if isinstance(item, list | tuple):
            return torch.stack(list(map(stacked, item)))
        if torch.is_tensor(item):
            return item.detach().reshape(()).to(device, dtype)
        return torch.scalar_tensor(item, dtype=dtype, device=device)

    return stacked(args[0])


def _new_from_tensors(build: Callable[..., Any], like: Any, *args: Any, **kwargs: Any) -> Any:
    defaults = {"dtype": like.dtype, "device": like.device}
    given = {name: value for name, value in kwargs.items() if value is not None}
    return _from_tensors(functools.partial(build, like), *args, **defaults | given)


def _one_hot(encode: Callable[..., Any], input: torch.Tensor, num_classes: Any = -1) -> Any:
    """By default the largest label gives the count of classes."""
    if type(num_classes) is not int or num_classes != -1 or input.dtype != torch.int64:
        return encode(input, num_classes)
    nodes.ASSERT_ASYNC((input >= 0).all(), "Class values must be non-negative.")
    count = input.max().item() + 1
    export_symbols.check(count > 0)
    return (input[..., None] == torch.arange(count, device=input.device)).long()


def _with_ignored_row(
    loss: Callable[..., torch.Tensor], scores: torch.Tensor, labels: torch.Tensor, **options: Any
) -> torch.Tensor:
    """torch cannot decompose a loss over a selection, since that may have no rows."""
    is_selection = scores.dim() > 1 and unbacked.symbols_in(scores.shape[0])
    if not is_selection or labels.dtype != torch.int64:
        return loss(scores, labels, **options)
    ignored = labels.new_full((1, *labels.shape[1:]), options["ignore_index"])
    padded = torch.cat([scores, scores.new_zeros(1, *scores.shape[1:])])
    result = loss(padded, torch.cat([labels, ignored]), **options)
    if not result.dim():
        return result
    return result.index_select(0, torch.arange(scores.shape[0], device=result.device))


def _unconverted(module: torch.nn.Module, convert: Callable[[Any], Any]) -> torch.nn.Module:
    """`module.to(...)` in `forward` changes nothing from the second call on."""
    with recording.unrecorded():
        if all(convert(one) is one for one in (*module.parameters(), *module.buffers())):
            return module
    raise model_lines.refusal(
        "it converts a module's weights, which an exported program would not keep",
        "call the model once before exporting, or convert the module outside `forward`",
    )
