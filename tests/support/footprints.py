"""What a call does beyond values: aliases, rebinding, writes and which tensors track gradients.

A footprint is the set of statements that hold, such as "result[0] is argument[1]".
"""

import itertools

import torch
from torch.utils._pytree import keystr, tree_flatten_with_path

_STOCK = frozenset(vars(torch.nn.Module()))
# torch.compile leaves these on the modules that it meets.
_TORCHS = ("_dynamo", "_torchdynamo", "_is_torch_compile")


def members(subject):
    """The parameters, buffers and attributes of a module and its submodules, by name."""
    found = {}
    if isinstance(subject, torch.nn.Module):
        for path, module in subject.named_modules(remove_duplicate=False):
            for name, value in (vars(module) | module._parameters | module._buffers).items():
                if name not in _STOCK and not name.startswith(_TORCHS):
                    found[f"{path}.{name}".lstrip(".")] = value
    return found


def tensors_in(label, value):
    leaves = tree_flatten_with_path(value)[0]
    return {label + keystr(path): leaf for path, leaf in leaves if torch.is_tensor(leaf)}


def _held(attributes):
    return {
        path: tensor
        for name, value in attributes.items()
        for path, tensor in tensors_in(f"self.{name}", value).items()
    }


def _memory(tensor):
    if tensor.layout != torch.strided or torch.nn.parameter.is_lazy(tensor) or not tensor.numel():
        return id(tensor)
    return tensor.untyped_storage()._cdata


def _version(tensor):
    return None if torch.nn.parameter.is_lazy(tensor) or tensor.is_inference() else tensor._version


class Before:
    """Taken just ahead of a call."""

    def __init__(self, subject, args):
        self._subject, self._members = subject, members(subject)
        self._tensors = tensors_in("argument", args) | _held(self._members)
        self._versions = {name: _version(tensor) for name, tensor in self._tensors.items()}

    def footprint(self, result):
        after = members(self._subject)
        made = tensors_in("result", result) | {
            f"new {name}": tensor
            for name, tensor in _held(after).items()
            if tensor is not self._tensors.get(name)
        }
        found = {f"{name} requires gradients" for name, t in made.items() if t.requires_grad}
        pairs = itertools.chain(
            itertools.combinations(made.items(), 2),
            itertools.product(made.items(), self._tensors.items()),
        )
        for (name, one), (other_name, other) in pairs:
            if one is other:
                found.add(f"{name} is {other_name}")
            if _memory(one) == _memory(other):
                found.add(f"{name} shares memory with {other_name}")
        for name, value in self._members.items():
            # Equal numbers and texts cannot be told apart.
            if isinstance(value, torch.Tensor | list | dict) and after.get(name) is not value:
                found.add(f"self.{name} is rebound")
        for name, tensor in self._tensors.items():
            if _version(tensor) != self._versions[name]:
                found.add(f"{name} is written")
        return found
