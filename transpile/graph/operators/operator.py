"""`Operator`, which users call and may subclass."""

from __future__ import annotations

from typing import Any

import torch

from transpile.graph._private import trees
from transpile.graph.operators.definition import Inline, check_inline_result
from transpile.graph.operators.entry import Entry, entries
from transpile.runtime._private.frames import never_compiled_alone


class Operator:
    """A call that a graph holds as one node.

    A subclass defines the methods `implementation` and `kernel`, sets `pure`, and either defines
    `backward` or sets `differentiable` to False. It may define `decomposition`.
    `OperatorModule.register` then makes an instance callable.
    """

    implementation: Any = None
    kernel: Any = None
    backward: Any = None
    decomposition: Any = None
    pure: bool | None = None
    differentiable: bool = True

    _entry: Entry | None = None

    @property
    def name(self) -> str:
        """As `module.operator`."""
        return self._registered().current.name

    @property
    def overload(self) -> Any:
        """The torch operator. It takes every tensor and attribute, and gives a flat list."""
        entry = self._registered()
        if isinstance(entry.current, Inline):
            raise AttributeError(f"operator {self.name} is inline, so it has no torch operator")
        return entry.overloads.forward

    @never_compiled_alone
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        entry = self._registered()
        definition = entry.current
        if torch.compiler.is_dynamo_compiling():
            from transpile.graph._private import operator_tracing

            if not isinstance(definition, Inline):
                return operator_tracing.call(definition, entry.overloads, args, kwargs)
            tensors, attributes = operator_tracing.bind(definition, args, kwargs)
        elif not isinstance(definition, Inline):
            return entry.call(args, kwargs)
        else:
            tensors, attributes = definition.signature.bind(args, kwargs)
        result = definition.function(*tensors, **attributes)
        check_inline_result(definition.name, trees.leaves(result))
        return result

    def __repr__(self) -> str:
        return f"<operator {self.name}>" if self._entry else super().__repr__()

    def __deepcopy__(self, memo: object) -> Operator:
        """Like a function, it is shared among copies of a model."""
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self._entry is None:
            return super().__reduce_ex__(protocol)
        return _unpickled, (self._entry.current.name,)

    @never_compiled_alone
    def _registered(self) -> Entry:
        if self._entry is None:
            name = type(self).__name__
            raise TypeError(f"this {name} is not registered; pass it to OperatorModule.register")
        return self._entry


def _unpickled(name: str) -> Operator:
    if name not in entries:
        raise KeyError(f"no operator {name}; import the code that defines it first")
    return entries[name].handle  # type: ignore[no-any-return]
