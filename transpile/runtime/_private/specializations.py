"""Specializations: the values and sizes that a graph holds as constants, and recompiles for."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch._dynamo import guards
from torch._dynamo.source import AttrSource, ChainedSource, TensorPropertySource
from torch.utils.weak import WeakIdKeyDictionary

from transpile.runtime._private import guard_inputs
from transpile.runtime._private.frames import RUNTIME_FOLDER
from transpile.runtime._private.trace import Trace

_SETTINGS = (bool, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format)
"""These have so few values that each is worth its graph."""
_serials, _next_serial = WeakIdKeyDictionary(), itertools.count()


class Progress(NamedTuple):
    """How far a trace has come."""

    guards: int
    shape_guards: int
    inputs: int


class Specialized(NamedTuple):
    source: str
    """Dynamo's name for it in this frame."""
    module: int | None
    """Stands for the innermost module that it is reached through."""
    path: str
    """From that module on. Without one, all of `source`."""
    value: object
    formula: str
    """What has `value`, if that is not the number itself but, say, its remainder."""
    is_size: bool
    is_argument: bool
    """Whether it came into the frame by itself or in a container, and not as an attribute."""
    is_number: bool
    """Whether it is a float, or an int that is no symbol."""
    precedes: Callable[[Progress], bool]
    is_inside_site: bool = False
    is_specialized_float: bool = False
    """Whether Dynamo has tried to make it a symbol, and something needs it as a constant."""


def progress(trace: Trace) -> Progress:
    output = trace.output
    return Progress(len(output.guards), len(output.shape_env.guards), len(output.placeholders))


def of(trace: Trace) -> list[Specialized]:
    """For a complete graph. The backend may yet specialize a symbol, but no other value."""
    reader = _Reader(trace.output)
    return [*trace.shared("pins", lambda: list(reader.values())), *reader.symbols()]


def floats_of(trace: Trace) -> list[Specialized]:
    """The dynamic floats. Only the backend finds out whether it needs them as constants."""
    return list(_Reader(trace.output).floats())


def frame_owners(trace: Trace) -> tuple[int, ...]:
    """Tells apart the layers and closures that share the frame's code."""
    closed = trace.output.root_tx.f_code.co_freevars
    return tuple(
        _serial(getattr(value, "__self__", value) if name in closed else value)
        for name, value in trace.output.local_scope.items()
        if name == "self" or _is_module(value) or (name in closed and callable(value))
    )


class _Reader:
    def __init__(self, output: Any) -> None:
        self._output = output
        self._scope = {"L": output.local_scope, "G": output.global_scope}
        self._scope.update(guards._get_closure_vars())
        self._values: dict[str, object] = {}

    def values(self) -> Iterator[Specialized]:
        for at, guard in enumerate(list(self._output.guards)):
            describe = _DESCRIBERS.get(getattr(guard.inner_create_fn(), "__name__", ""))
            # Some sources exist only inside Dynamo's guards.
            with contextlib.suppress(Exception):
                if describe and not isinstance(value := self._read(guard.name), _SETTINGS):
                    files = (frame.filename for frame in guard.user_stack or ())
                    yield self._describe(guard.originating_source, describe(value))._replace(
                        is_number=type(value) in (int, float),
                        precedes=_before("guards", at),
                        is_inside_site=any(file.startswith(RUNTIME_FOLDER) for file in files),
                    )

    def symbols(self) -> Iterator[Specialized]:
        """A dynamic number is specialized again by a use such as `table[n]`."""
        shape_env = self._output.shape_env
        for at, guard in enumerate(shape_env.guards):
            test = guard.expr
            if test.is_Equality and test.rhs.is_number and len(test.free_symbols) == 1:
                (symbol,) = test.free_symbols
                formula = "" if test.lhs is symbol else str(test.lhs).replace(str(symbol), "n")
                value = int(test.rhs) if test.rhs.is_Integer else float(test.rhs)
                sources = shape_env.var_to_sources.get(symbol, ())[:1]
                for source in (one for one in sources if not guard_inputs.is_own(one.name)):
                    with contextlib.suppress(Exception):
                        pin = self._describe(source, repr(value))
                        yield pin._replace(
                            formula=formula,
                            precedes=_before("shape_guards", at),
                            is_number=not symbol.is_integer,
                            is_specialized_float=not symbol.is_integer,
                        )

    def floats(self) -> Iterator[Specialized]:
        for symbol, sources in self._output.shape_env.var_to_sources.items():
            for source in () if symbol.is_integer else sources[:1]:
                with contextlib.suppress(Exception):
                    yield self._describe(source, repr(self._read(source.name)))

    def _describe(self, source: Any, value: object) -> Specialized:
        chain, name = [source], source.name
        while isinstance(chain[-1], ChainedSource):
            chain.append(chain[-1].base)
        holders = [link.base.name for link in chain if isinstance(link, AttrSource)]
        holder = next((holder for holder in holders if _is_module(self._read(holder))), "")
        return Specialized(
            name,
            _serial(self._read(holder)) if holder else None,
            name.replace(holder, "", 1),
            value,
            formula="",
            is_size=isinstance(source, TensorPropertySource),
            is_argument=not holders and source.guard_source.is_local(),
            is_number=False,
            precedes=lambda _: False,
        )

    def _read(self, name: str) -> object:
        if name not in self._values:
            self._values[name] = eval(name, self._scope)  # as the guards themselves do
        return self._values[name]


def _before(counter: str, at: int) -> Callable[[Progress], bool]:
    return lambda mark: bool(at < getattr(mark, counter))


def _is_module(value: object) -> bool:
    return issubclass(type(value), torch.nn.Module)


def _serial(value: object) -> int:
    """Unlike an id, it is not used again."""
    try:
        return _serials.setdefault(value, next(_next_serial))  # type: ignore[no-any-return]
    except TypeError:
        return id(value)


_DESCRIBERS: dict[str, Callable[[Any], object]] = {
    "CONSTANT_MATCH": repr,
    "DICT_KEYS_MATCH": lambda mapping: tuple(map(hash, mapping)),
    "EQUALS_MATCH": repr,
    "ID_MATCH": _serial,
    "RANGE_ITERATOR_MATCH": lambda items: repr(items.__reduce__()),
    "SEQUENCE_LENGTH": len,
    "TUPLE_ITERATOR_LEN": lambda items: items.__length_hint__(),
}
"""By the kind of guard, the part of a value that it compares."""
