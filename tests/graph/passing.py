"""Traces a function, optimises it, and compares the two."""

import collections

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from transpile.graph import Pipeline

SPECIALS = [0.0, -0.0, float("inf"), -float("inf"), float("nan"), 1.0, -1.0, 1e-40, 6e4]


def trace(function, *args):
    return make_fx(function, tracing_mode="fake", _allow_non_fake_inputs=True)(*args)


def operators(program):
    module = getattr(program, "graph_module", program)
    calls = (node.target for node in module.graph.nodes if node.op == "call_function")
    return collections.Counter(getattr(t, "overloadpacket", t).__name__ for t in calls)


def bits(tensor):
    """All NaNs count as one."""
    tensor = tensor.detach()
    if not tensor.is_floating_point():
        return tensor
    integer = {2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()]
    return tensor.masked_fill(tensor.isnan(), float("nan")).contiguous().view(integer)


def outcome(function, args):
    args = [arg.clone() for arg in args]
    torch.manual_seed(0)
    results = function(*args)
    tensors = [*args, *(results if isinstance(results, tuple | list) else [results])]
    addresses = [tensor.untyped_storage().data_ptr() for tensor in tensors]
    return tensors, [addresses.index(address) for address in addresses], torch.get_rng_state()


def assert_identical(expected, actual, args):
    """In bits, strides, writes, shared memory and random draws."""
    (ours, sharing, state), (theirs, new_sharing, new_state) = (
        outcome(function, args) for function in (expected, actual)
    )
    for index, (one, other) in enumerate(zip(ours, theirs, strict=True)):
        assert (one.dtype, one.shape, one.stride()) == (other.dtype, other.shape, other.stride())
        assert torch.equal(bits(one), bits(other)), f"value {index - len(args)}: {one} != {other}"
    assert sharing == new_sharing
    assert torch.equal(state, new_state)


def optimised(function, *args, **settings):
    """The operators that are left. The result is also checked on the negated inputs."""
    module = Pipeline(**settings).run(trace(function, *args))
    if not settings.get("fast_math"):
        assert_identical(function, module, args)
        flipped = [~arg if arg.dtype == torch.bool else -arg for arg in args]
        assert_identical(function, module, flipped)
    return operators(module)
