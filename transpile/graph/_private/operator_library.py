"""Registers a custom operator with torch's dispatcher."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._C import DispatchKey, DispatchKeySet
from torch._library.effects import EffectType

from transpile.graph._private import operator_autograd, operator_order
from transpile.graph.operators.definition import Definition, Opaque
from transpile.graph.operators.extensions import Extension, extensions
from transpile.graph.operators.types import DataDependentSize
from transpile.runtime._private import partitions
from transpile.runtime._private.frames import never_compiled

_BACKWARD_EXTRAS = ["Tensor[] _gradients", "Tensor[] _results", "bool[] _needed", "int _generation"]
_AUTOGRAD = (
    DispatchKeySet(DispatchKey.ADInplaceOrView)
    .add(DispatchKey.AutogradFunctionality)
    .add(DispatchKey.AutogradOther)
)


class Overloads:
    """The torch operators of one signature. They run the name's current definition.

    Attributes are positional here, since as keywords `mode` or `kernel` would collide with the
    parameters of torch's own wrappers.
    """

    def __init__(
        self, module: str, name: str, definition: Opaque, history: Sequence[Definition]
    ) -> None:
        if name == "name":
            raise definition.signature.error("torch keeps this name for itself")
        self._library = torch.library.Library(f"transpile_{module}", "FRAGMENT")
        self._first, self._history = definition, history
        self._current: Opaque | None = None
        overload, schema = definition.overload, definition.signature.schema
        self._count = len(schema)
        self.forward = self._define(
            f"{name}.{overload}", [*schema, 'str _stamp=""'], self._run, self._fake
        )
        self.backward = self._define(
            f"{name}__backward.{overload}",
            [*schema, *_BACKWARD_EXTRAS],
            self._run_backward,
            self._fake_backward,
        )
        kernel = operator_autograd.of_forward(self.forward, self.backward, self._served)
        self._library.impl(self.forward, kernel, "Autograd", with_keyset=True)
        operator_autograd.refuse_second_derivative(self.backward, definition.name, self._library)
        self._record(self.backward, f"{definition.name}.backward", None)

    def serve(self, definition: Definition) -> None:
        self._current = None
        if isinstance(definition, Opaque) and definition.overload == self._first.overload:
            self._current = definition
        can_decompose = self._current and self._current.decomposition
        self._record(self.forward, definition.name, self._decompose if can_decompose else None)

    def _served(self) -> Opaque:
        if self._current is None:
            raise RuntimeError(
                f"operator {self._first.name}: it was replaced by one with another signature, "
                "style or purity since this graph was traced. Trace the model again"
            )
        return self._current

    def _define(
        self, name: str, schema: list[str], run: Callable[..., Any], fake: Callable[..., Any]
    ) -> Any:
        tags = [
            torch.Tag.pt2_compliant_tag,
            torch.Tag.cudagraph_unsafe,
            torch.Tag.needs_contiguous_strides,
        ]
        if not self._first.is_pure:  # Or else tracing would run it on constant tensors.
            tags.append(torch.Tag.nondeterministic_seeded)
        try:
            self._library.define(f"{name}({', '.join(schema)}) -> Tensor[]", tags=tags)
        except RuntimeError as error:
            reason = str(error).strip().partition("\n")[0]
            raise self._first.signature.error(f"torch rejects one of its names: {reason}") from None
        self._library.impl(name, run, "CompositeExplicitAutograd")
        full_name = f"{self._library.ns}::{name}"
        torch.library.register_fake(full_name, fake, lib=self._library)
        if not self._first.is_pure:
            torch.library._register_effectful_op(full_name, EffectType.ORDERED, lib=self._library)
        return torch._library.utils.lookup_op(full_name)

    def _record(self, target: Any, name: str, decomposition: Callable[..., Any] | None) -> None:
        is_pure, attributes = self._first.is_pure, tuple(self._first.signature.attributes)
        extensions[target] = Extension(name, is_pure, attributes, decomposition)

    def _decompose(self, *args: Any, **kwargs: Any) -> Any:
        definition = self._served()
        if not definition.decomposition:  # A table may have outlived the one that had it.
            return NotImplemented
        rest = (kwargs[name] for name in definition.signature.names[len(args) :])
        return definition.decompose(*definition.signature.split([*args, *rest]))

    @never_compiled
    def _run(self, *args: Any) -> list[torch.Tensor]:
        definition = self._served()
        stamp = args[-1] if len(args) > self._count else ""
        with _plain_torch():
            return definition.run(*definition.signature.split(args), stamp)

    @never_compiled
    def _run_backward(self, *args: Any) -> list[torch.Tensor]:
        gradients, results, needed, generation = args[self._count :]
        definition = self._history[generation]
        assert isinstance(definition, Opaque)
        tensors, attributes = definition.signature.split(args)
        with _plain_torch():
            return definition.run_backward(gradients, results, needed, tensors, attributes)

    def _fake(self, *args: Any) -> list[torch.Tensor]:
        definition = self._served()
        self._keep_order()
        return definition.promise(*definition.signature.split(args)).empty(_new_size)

    def _fake_backward(self, *args: Any) -> list[torch.Tensor]:
        self._keep_order()
        pairs = zip(args, args[-2], strict=False)
        return [tensor.new_empty(tensor.shape) for tensor, is_needed in pairs if is_needed]

    def _keep_order(self) -> None:
        if not self._first.is_pure:
            operator_order.keep_in_inductor()
            partitions.keep_out_of_cuda_graphs(self.forward)
            partitions.keep_out_of_cuda_graphs(self.backward)


@contextlib.contextmanager
def _plain_torch() -> Iterator[None]:
    """Autocast is off, as in a compiled graph, and so are gradients, but they can be turned on.

    A kernel runs with autograd excluded, where `jacobian` and its like would give zeros.
    """
    included = torch._C._dispatch_tls_local_include_set()
    excluded = torch._C._dispatch_tls_local_exclude_set()
    if not torch.is_inference_mode_enabled():
        excluded -= _AUTOGRAD
    with (
        torch._C._ForceDispatchKeyGuard(included, excluded),
        torch._C._DisableAutocast(),
        torch.no_grad(),
    ):
        yield


def _new_size(size: DataDependentSize) -> Any:
    context, bound = torch.library.get_ctx(), size.at_most
    if not isinstance(bound, torch.SymInt):
        return context.new_dynamic_size(max=bound)
    found = context.new_dynamic_size()
    torch._check(found <= bound)
    return found
