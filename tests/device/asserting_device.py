"""A device that works on the CPU's memory, and notes each kernel that would assert on a GPU."""

import contextlib

import torch
from device_guards import device_guards
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
DEVICE = torch.device("mps", 0)


class _OnDevice(torch.Tensor):
    launched, asserted = [], []
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, data):
        tensor = cls._make_wrapper_subclass(
            cls, data.shape, data.stride(), dtype=data.dtype, device=DEVICE
        )
        tensor.on_cpu = data
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), func.overloadpacket.__name__
        is_leaving = kwargs.pop("device", None) == torch.device("cpu")
        plain_args, plain_kwargs = tree_map_only(cls, lambda t: t.on_cpu, (args, kwargs))
        cls.launched.append(name)
        if name == "mm" and not args[0].is_floating_point():
            raise NotImplementedError("as on CUDA, there is no product of integers")
        try:
            result = func(*plain_args, **plain_kwargs)
        except (IndexError, RuntimeError) as error:
            if any(words in str(error) for words in ("out of", "between 0 and 1")):
                cls.asserted.append(name)
            raise
        if is_leaving:
            return result
        given = {id(t.on_cpu): t for t in tree_leaves((args, kwargs)) if isinstance(t, cls)}
        return tree_map_only(torch.Tensor, lambda t: given.get(id(t), cls(t)), result)


@torch.ops.higher_order.cond.py_impl(_OnDevice)
def _cond(predicate, then, otherwise, operands):
    return (then if predicate else otherwise)(*operands)


@contextlib.contextmanager
def asserting_device():
    """Yields an object with the names of the operators that were `launched`, and `asserted`."""

    def allocating(operator):
        return lambda *args, dtype=None, **_: _OnDevice(operator(*args, dtype=dtype))

    _OnDevice.launched, _OnDevice.asserted = [], []
    with device_guards(), torch.library._scoped_library("aten", "IMPL") as library:
        for operator in (aten.empty.memory_format, aten.empty_strided.default):
            library.impl(operator, allocating(operator), "MPS")
        yield _OnDevice
