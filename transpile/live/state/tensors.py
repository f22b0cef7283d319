"""Copies of tensors: for a rollback, or to stand in for an argument."""

from __future__ import annotations

import collections
from collections.abc import Sequence

import torch

from transpile.live._dynamo import measuring
from transpile.runtime._private import nodes

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class SavedTensor:
    """A tensor's data, layout and autograd state. It shares unchanged data with `earlier`."""

    def __init__(self, tensor: torch.Tensor, earlier: SavedTensor | None) -> None:
        self._tensor = tensor
        with measuring.as_plain_tensors():
            self._alias = tensor.data
            self.version = measuring.version(tensor)
            self.requires_grad, self.is_leaf = tensor.requires_grad, tensor.is_leaf
            self._gradient = gradient_of(tensor)
        is_same = earlier is not None and earlier.holds(self._alias)
        self.data: torch.Tensor = earlier.data if earlier and is_same else frozen(self._alias)

    def holds(self, tensor: torch.Tensor) -> bool:
        """Whether `tensor` has, bit for bit, the saved data."""
        saved = self.data
        if not is_ordinary(tensor) or not is_ordinary(saved):
            return False
        if (tensor.shape, tensor.dtype) != (saved.shape, saved.dtype):
            return False
        pair = [tensor.detach().cpu(), saved]
        if tensor.is_floating_point():  # NaN is not equal to itself, and 0.0 is to -0.0.
            pair = [side.resolve_neg().view(_BITS[side.element_size()]) for side in pair]
        return torch.equal(*pair)

    def restore(self) -> None:
        tensor, alias = self._tensor, self._alias
        with measuring.as_plain_tensors(), torch.inference_mode(alias.is_inference()):
            if self.is_leaf and not tensor.is_leaf and not nodes.is_view(tensor):
                tensor.detach_()  # It was written with a value that has a history.
            if is_ordinary(alias):
                if _layout(tensor.data) != _layout(alias):  # A lazy parameter has no shape.
                    tensor.data = alias
                if not self.holds(alias):
                    _without_repeats(alias, alias).copy_(_without_repeats(self.data, alias))
            elif measuring.version(tensor) != self.version:
                with torch.no_grad():
                    tensor.copy_(self.data)
            if self.version is not None and measuring.version(tensor) != self.version:
                measuring.set_version(tensor, self.version)
            if tensor.is_leaf and tensor.requires_grad != self.requires_grad:
                tensor.requires_grad_(self.requires_grad)
            if gradient_of(tensor) is not self._gradient:
                tensor.grad = self._gradient


def gradient_of(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor.grad if tensor.is_leaf or tensor.retains_grad else None


def frozen(tensor: torch.Tensor) -> torch.Tensor:
    """A copy that takes no room on an accelerator."""
    with measuring.as_plain_tensors():
        tensor = tensor.detach()
        return tensor.to("cpu", copy=True) if is_ordinary(tensor) else tensor.clone()


def is_ordinary(tensor: torch.Tensor) -> bool:
    """Whether its elements lie in its own storage, where strides find them."""
    with measuring.as_plain_tensors():
        return (
            tensor.layout == torch.strided
            and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized)
            and type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        )


def storage_of(tensor: torch.Tensor) -> int | None:
    """The same for tensors that share memory."""
    with measuring.as_plain_tensors():
        return (tensor.untyped_storage().data_ptr() or None) if is_ordinary(tensor) else None


def stand_ins(tensors: Sequence[torch.Tensor]) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """For each, a copy with its strides and its shared memory, and the leaf behind that copy."""
    users = collections.Counter(map(storage_of, tensors))
    storages: dict[int, torch.UntypedStorage] = {}
    pairs = []
    for tensor in tensors:
        key = storage_of(tensor)
        with torch.inference_mode(tensor.is_inference()):
            plain = tensor.detach()
            if key is None or type(tensor) is not torch.Tensor or tensor.is_conj():
                leaf = plain.clone()
            elif users[key] > 1:
                if key not in storages:
                    storages[key] = plain.untyped_storage().clone()
                layout = plain.storage_offset(), plain.shape, plain.stride()
                leaf = plain.new_empty(0).set_(storages[key], *layout)
            else:  # The storage of a batch may be that of the whole data set.
                leaf = plain.new_empty_strided(plain.shape, plain.stride())
                _without_repeats(leaf, plain).copy_(_without_repeats(plain, plain))
            leaf.requires_grad_(tensor.requires_grad)
            with torch.enable_grad():  # A leaf that needs a gradient may not be written.
                copy = leaf if tensor.is_leaf else leaf.clone()
        vars(copy).update(vars(tensor))  # such as the marks of `mark_dynamic`
        pairs.append((copy, leaf))
    return pairs


def _layout(tensor: torch.Tensor) -> object:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.device


def _without_repeats(tensor: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """An expanded tensor cannot be written as a whole."""
    return tensor[tuple(slice(None) if stride else slice(1) for stride in like.stride())]
