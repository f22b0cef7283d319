"""A FakeTensorMode that answers reads with a constant, and notes the waits for a device."""

import contextlib
from unittest import mock

import torch
from torch._guards import CompileContext
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
_READS = {aten._local_scalar_dense: "item", aten.equal: "equal", aten.allclose: "allclose"}


class WaitCountingMode(FakeTensorMode):
    def __init__(self, answer):
        super().__init__(allow_non_fake_inputs=True)
        self._answer = answer
        self.waits = []
        self.host_operators = []
        """Calls of the runtime's own operators, whose kernels are Python."""
        self._depth = 0

    @torch.compiler.disable
    def dispatch(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if self._depth or func.namespace == "prim" or CompileContext.try_get():
            return super().dispatch(func, types, args, kwargs)
        self._depth += 1
        try:
            return self._counted(func, types, args, kwargs)
        finally:
            self._depth -= 1

    def _counted(self, func, types, args, kwargs):
        tensors = list(filter(torch.is_tensor, tree_leaves((args, kwargs))))
        name = getattr(func, "overloadpacket", None)
        if name in _READS:
            self._note(_READS[name], tensors)
            with unset_fake_temporarily():
                is_number = name is aten._local_scalar_dense
                return self._filled(args[0]).item() if is_number else bool(self._answer)
        if _has_data_dependent_size(func, args):
            self._note(name.__name__, tensors)
            with unset_fake_temporarily():
                real_args, real_kwargs = tree_map_only(torch.Tensor, self._filled, (args, kwargs))
                real = func(*real_args, **real_kwargs)
            return tree_map_only(torch.Tensor, lambda t: self._like(t, tensors[0].device), real)
        result = super().dispatch(func, types, args, kwargs)
        if name is aten._to_copy:
            self._note_copy(args[0], result, kwargs.get("non_blocking"))
        elif name is aten.copy_:
            self._note_copy(args[1], args[0], kwargs.get("non_blocking") or any(args[2:]))
        elif func.namespace == "transpile" and torch.Tag.cudagraph_unsafe in func.tags:
            self.host_operators.append(func.name())
            if name.__name__ == "effect":
                self._note(func.name(), tensors)
        return result

    def _like(self, real, device):
        with self:
            return torch.empty(real.shape, dtype=real.dtype, device=device)

    def _note(self, what, tensors):
        if any(tensor.device.type != "cpu" for tensor in tensors):
            self.waits.append(what)

    def _note_copy(self, source, target, non_blocking):
        if source.device.type != target.device.type and not non_blocking:
            self.waits.append(f"copy to {target.device.type}")

    @contextlib.contextmanager
    def counting_python_reads(self):
        """These reach no operator on a fake tensor, or one for each element."""

        def counting(name):
            original = getattr(FakeTensor, name)

            def read(tensor, *args, **kwargs):
                if tensor.fake_mode is not self or self._depth or CompileContext.try_get():
                    return original(tensor, *args, **kwargs)
                self._note(name.strip("_"), [tensor])
                with unset_fake_temporarily():
                    return getattr(self._filled(tensor), name)(*args, **kwargs)

            return mock.patch.object(FakeTensor, name, torch.compiler.disable(read))

        with counting("tolist"), counting("numpy"), counting("__repr__"), counting("__format__"):
            yield

    def _filled(self, tensor):
        return torch.full(tensor.shape, self._answer, dtype=tensor.dtype)


def _has_data_dependent_size(func, args):
    if func is aten.index.Tensor:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return torch.Tag.dynamic_output_shape in getattr(func, "tags", ())
