"""Cycle detection among decompositions, which would otherwise overflow the stack."""

from __future__ import annotations

import contextvars
from collections.abc import Callable
from typing import Any

import torch

from transpile.graph._private.schemas import Overload
from transpile.graph._private.trees import map_tensors

# A rule may call its own operator on other arguments, as when it reduces a rank step by step.
_DEEPEST = 16

_running = contextvars.ContextVar[tuple[tuple[Overload, object], ...]]("running", default=())
"""The operators whose rules are running, each with its arguments."""


class Watched:
    """A rule that reports a cycle by name. It compares equal to the rule itself."""

    def __init__(self, operator: Overload, rule: Callable[..., Any]) -> None:
        self._operator = operator
        self.__wrapped__ = rule
        self.__name__ = getattr(rule, "__name__", str(operator))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        calls, call = _running.get(), (self._operator, (args, kwargs))
        if earlier := [at for at, (operator, _) in enumerate(calls) if operator is self._operator]:
            repeated = [at for at in earlier if _outline(calls[at][1]) == _outline(call[1])]
            if repeated or len(earlier) >= _DEEPEST:
                cycle = [*calls[(repeated or earlier)[-1] :], call]
                raise RecursionError(
                    f"decompositions form a cycle: {' -> '.join(str(op) for op, _ in cycle)}. "
                    "Remove one of these rules, or have it return NotImplemented"
                )
        token = _running.set((*calls, call))
        try:
            return self.__wrapped__(*args, **kwargs)
        finally:
            _running.reset(token)

    def __eq__(self, other: object) -> bool:
        return self.__wrapped__ == (other.__wrapped__ if isinstance(other, Watched) else other)

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)


def _outline(value: object) -> str:
    """All that a traced rule can branch on. Text, since comparing symbols would add guards."""

    def kind(tensor: torch.Tensor) -> object:
        strides = tensor.stride() if tensor.layout is torch.strided else tensor.layout
        return tensor.dtype, tensor.device, tensor.shape, strides, tensor.requires_grad

    return repr(map_tensors(kind, value))
