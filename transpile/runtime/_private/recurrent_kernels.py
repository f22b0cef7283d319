"""torch's own kernels for `nn.LSTM`, `nn.GRU` and `nn.RNN`, as operators that stay whole.

A compiler would unroll them over time, and so lose cuDNN, oneDNN and dynamic lengths. The forward
operator records eager mode's autograd graph, and the backward operator runs it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.utils.weak import WeakIdKeyDictionary

from transpile.runtime._private.operators import NAMESPACE
from transpile.runtime._private.trace import Trace

KINDS = {getattr(torch, name): name for name in ("gru", "lstm", "rnn_relu", "rnn_tanh")}
_CALL = """Tensor[] operands, Tensor? batch_sizes, str kind, bool has_biases, int layers,
    float dropout, bool train, bool is_bidirectional, int ordinal"""
"""`operands` are the steps, the state and the weights. `ordinal` keeps CSE from merging draws."""
_RANDOM_STATE_BYTES = len(torch.default_generator.get_state())
_Key = torch._C.DispatchKey
_AUTOGRAD = _Key.AutogradFunctionality, _Key.AutogradOther, _Key.ADInplaceOrView

_recorded: Any = WeakIdKeyDictionary()
"""Leaves and results, by the storage of a token. They last while `backward` has that saved."""


def are_allowed() -> bool:
    return bool(torch._dynamo.config.allow_rnn)


def allow(trace: Trace) -> None:
    """Lets Dynamo open the modules, until this trace ends."""
    stack = contextlib.ExitStack()
    stack.enter_context(torch._dynamo.config.patch(allow_rnn=True))
    trace.output.add_cleanup_hook(stack.close)


def weights_of(layer: Any) -> list[Any]:
    return list(layer._flat_weights)


def _count(kind: str) -> int:
    """Of the results, and so of the operands ahead of the weights."""
    return 3 if kind == "lstm" else 2


def _eager(
    operands: Sequence[Tensor], batch_sizes: Tensor | None, kind: str, *options: Any
) -> tuple[Tensor, ...]:
    steps, weights = operands[0], operands[_count(kind) :]
    state = operands[1:3] if kind == "lstm" else operands[1]
    if batch_sizes is None:
        return getattr(torch, kind)(steps, state, weights, *options[:-1], False)  # type: ignore[no-any-return]
    return getattr(torch, kind)(steps, batch_sizes, state, weights, *options[:-1])  # type: ignore[no-any-return]


@contextlib.contextmanager
def _with_autograd() -> Iterator[None]:
    """An operator's kernel runs below it."""
    excluded = torch._C._dispatch_tls_local_exclude_set()
    for key in _AUTOGRAD:
        excluded = excluded.remove(key)
    included = torch._C._dispatch_tls_local_include_set()
    with torch._C._ForceDispatchKeyGuard(included, excluded), torch.enable_grad():
        yield


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def _record(needs: Sequence[bool], operands: Sequence[Tensor], *call: Any) -> Any:
    # Inductor reuses the memory of all but the weights, which are inputs of its graph.
    count = _count(call[1])
    with _with_autograd():
        own = [*map(_copy, operands[:count]), *(weight.detach() for weight in operands[count:])]
        leaves = [one.requires_grad_() for one, need in zip(own, needs, strict=True) if need]
        return leaves, _eager(own, *call)


def _forward(needs: Sequence[bool], operands: Sequence[Tensor], *call: Any) -> list[Tensor]:
    dropout = call[4]
    token = torch.get_rng_state() if dropout else operands[0].new_empty(1, dtype=torch.uint8)
    if not any(needs):
        return [*(result.contiguous() for result in _eager(operands, *call)), token]
    _, results = _recorded[token.untyped_storage()] = _record(needs, operands, *call)
    return [*map(_copy, results), token]


def _fake_forward(needs: Sequence[bool], operands: Sequence[Tensor], *call: Any) -> list[Tensor]:
    _, kind, _, _, dropout, _, is_bidirectional, _ = call
    steps, *state = operands[: _count(kind)]
    output = steps.new_empty(*steps.shape[:-1], state[0].shape[-1] * (1 + is_bidirectional))
    token = steps.new_empty(_RANDOM_STATE_BYTES if dropout else 1, dtype=torch.uint8)
    return [output, *(one.new_empty(one.shape) for one in state), token]


def _backward(
    token: Tensor, given: Sequence[Tensor | None], needs: Sequence[bool], *call: Any
) -> list[Tensor]:
    keeps = torch._C._autograd._get_current_graph_task_keep_graph()
    recorded = (_recorded.get if keeps else _recorded.pop)(token.untyped_storage(), None)
    if recorded is None:  # A hook for saved tensors has copied the token.
        with torch.random.fork_rng([], enabled=token.numel() > 1):
            if token.numel() > 1:
                torch.set_rng_state(_copy(token))
            recorded = _record(needs, *call)
    leaves, results = recorded
    pairs = [
        (r, g) for r, g in zip(results, given, strict=True) if g is not None and r.requires_grad
    ]
    with _with_autograd():
        outputs, gradients = [r for r, _ in pairs], [g.detach() for _, g in pairs]
        found = torch.autograd.grad(outputs, leaves, gradients, keeps, allow_unused=True)
    # Each must be a buffer of its own, and cuDNN gives views of one.
    taken, own = {one.untyped_storage().data_ptr() for one in gradients}, []
    for leaf, gradient in zip(leaves, found, strict=True):
        gradient = leaf.new_zeros(leaf.shape) if gradient is None else gradient
        memory = gradient.untyped_storage()
        is_whole = gradient.is_contiguous() and memory.nbytes() == gradient.nbytes
        own.append(gradient if is_whole and memory.data_ptr() not in taken else _copy(gradient))
        taken.add(memory.data_ptr())
    return own


def _fake_backward(
    token: Tensor, given: object, needs: Sequence[bool], operands: Sequence[Tensor], *_: Any
) -> list[Tensor]:
    return [one.new_empty(one.shape) for one, need in zip(operands, needs, strict=True) if need]


class _Traced(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, needs: list[bool], options: Any, batch_sizes: Tensor | None, *operands: Tensor
    ) -> tuple[Tensor, ...]:
        operator = _operators.recurrent_dropout if options[3] else _operators.recurrent_forward
        *results, token = operator.default(needs, operands, batch_sizes, *options)
        ctx.save_for_backward(token, batch_sizes, *operands)
        ctx.set_materialize_grads(False)
        ctx.needs, ctx.options = needs, options
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *given: Any) -> Any:
        token, batch_sizes, *operands = ctx.saved_tensors
        call = operands, batch_sizes, *ctx.options
        found = iter(_operators.recurrent_backward.default(token, given, ctx.needs, *call))
        return None, None, None, *(next(found) if need else None for need in ctx.needs)


def _recurrent(operands: list[Tensor], batch_sizes: Tensor | None, *options: Any) -> list[Tensor]:
    """On real tensors it is the original call, which can be differentiated twice."""
    if not is_fake(operands[0]):
        return [result.contiguous() for result in _eager(operands, batch_sizes, *options)]
    needs = [torch.is_grad_enabled() and one.requires_grad for one in operands]
    return list(_Traced.apply(needs, options, batch_sizes, *operands))  # type: ignore[no-untyped-call]


def _define(name: str, schema: str, kernel: Any, fake: Any, *tags: torch.Tag) -> None:
    tags = *tags, torch.Tag.cudagraph_unsafe, torch.Tag.pt2_compliant_tag
    _library.define(f"{name}({schema}bool[] needs, {_CALL}) -> Tensor[]", tags=tags)
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"{NAMESPACE}::{name}", fake, lib=_library)


_library = torch.library.Library(NAMESPACE, "FRAGMENT")
_define("recurrent_forward", "", _forward, _fake_forward)
_define("recurrent_dropout", "", _forward, _fake_forward, torch.Tag.nondeterministic_seeded)
_define("recurrent_backward", "Tensor token, Tensor?[] given, ", _backward, _fake_backward)
_library.define(f"recurrent({_CALL}) -> Tensor[]", tags=torch.Tag.pt2_compliant_tag)
_library.impl("recurrent", _recurrent, "CompositeImplicitAutograd")
_operators = getattr(torch.ops, NAMESPACE)

RECURRENT = _operators.recurrent.default
"""Gives the output and the final state. Time comes first."""
