"""The observers and fake quantisation of `torch.ao`, which Dynamo skips by their file's name."""

from __future__ import annotations

import torch

from transpile.runtime._private import hooks, nodes, skipped_code, values
from transpile.runtime._private.trace import Trace
from transpile.runtime._private.values import Value
from transpile.runtime._unsupported import substitution

_BASES = {"torch.ao.quantization.fake_quantize", "torch.ao.quantization.observer"}
_FILES = tuple(f"{name.replace('.', '/')}.py" for name in (*_BASES, "torch.ao.quantization.utils"))


def begin(trace: Trace) -> None:
    hooks.replace_calls(trace, _call)


def _call(
    trace: Trace, function: Value, args: list[Value], kwargs: dict[str, Value]
) -> Value | None:
    owner, _ = values.bound_method(function) or (function, "")
    kind = values.class_of_instance(owner)
    if any(base.__module__ in _BASES for base in kind.__mro__):
        module = values.as_object(owner)
        # The first call gives those for each channel their sizes, at times inside an operator.
        if not isinstance(module, torch.nn.Module) or not all(map(torch.numel, module.buffers())):
            return None
        with skipped_code.traced(_FILES):
            return trace.call(function, *args, **kwargs)
    tensor = skipped_code.resized_by(trace, function)
    if tensor is None or len(args) != 1 or kwargs or values.type_of(args[0]) is not torch.Size:
        return None
    sizes, old = [trace.term(size) for size in trace.items(args[0])], values.example(tensor)
    new = [getattr(size, "example", size) for size in sizes]
    is_same = len(new) == old.dim() and all(map(nodes.is_same_size, new, old.shape))
    # They resize their statistics on every call, which does something only on the first.
    return (
        substitution.attempt(trace, lambda _: tensor) if is_same and not old.requires_grad else None
    )
