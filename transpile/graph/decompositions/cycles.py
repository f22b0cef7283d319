"""Cycle detection among decompositions, which would otherwise overflow the stack."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from transpile.graph._private.overloads import Overload

# A rule may call its own operator on other arguments, as when it reduces a rank step by step.
_DEEPEST = 16


class _Call(NamedTuple):
    operator: Overload
    arguments: object


class _Running(threading.local):
    def __init__(self) -> None:
        self.calls: list[_Call] = []


_running = _Running()


class Watched:
    """A rule that reports a cycle by name. It compares equal to the rule itself."""

    def __init__(self, operator: Overload, rule: Callable[..., Any]) -> None:
        self._operator = operator
        self.__wrapped__ = rule
        self.__name__ = getattr(rule, "__name__", str(operator))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        calls = _running.calls
        call = _Call(self._operator, (args, kwargs))
        earlier = [at for at, other in enumerate(calls) if other.operator is call.operator]
        if earlier:
            outline = _outline(call.arguments)
            repeated = [at for at in earlier if _outline(calls[at].arguments) == outline]
            if repeated or len(earlier) >= _DEEPEST:
                cycle = [*calls[(repeated or earlier)[-1] :], call]
                raise RecursionError(
                    "decompositions form a cycle: "
                    + " -> ".join(str(step.operator) for step in cycle)
                    + ". Remove one of these rules, or have it return NotImplemented"
                )
        calls.append(call)
        try:
            return self.__wrapped__(*args, **kwargs)
        finally:
            calls.pop()

    def __eq__(self, other: object) -> bool:
        return self.__wrapped__ == (other.__wrapped__ if isinstance(other, Watched) else other)

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)


def _outline(value: object) -> object:
    """All that a traced rule can branch on. Text, since comparing symbols would add guards."""
    if isinstance(value, torch.Tensor):
        strides = value.stride() if value.layout is torch.strided else value.layout
        return repr((value.dtype, value.device, value.shape, strides, value.requires_grad))
    if isinstance(value, list | tuple):
        return [_outline(item) for item in value]
    if isinstance(value, dict):
        return {name: _outline(item) for name, item in value.items()}
    return repr(value)
