"""Carries the values of a message from trace time to the moment when the graph runs.

Tensors and changing numbers are computed by the graph. Everything else is fixed, and
Dynamo's guards see to it that it stays so. A thunk is not traced: the values that it reads are
carried over, and its own code then runs on them.
"""

from __future__ import annotations

import builtins
import io
import logging
import sys
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx.experimental.symbolic_shapes import guard_or_true

from transpile.runtime._devices import no_float64
from transpile.runtime._effects import free_variables, grad_fn_names
from transpile.runtime._effects.free_variables import ITSELF, Uses
from transpile.runtime._graph import traced_numbers
from transpile.runtime._operators import mutations
from transpile.runtime._private import values
from transpile.runtime._private.frames import RUNTIME_PACKAGE
from transpile.runtime._private.terms import Term
from transpile.runtime._private.trace import Trace
from transpile.runtime._private.values import ABSENT, Value
from transpile.runtime._refusal import Refusal
from transpile.runtime._stand_ins import Number, carried_in

# Functions from these packages compute from their arguments alone.
_TRUSTED = {"_warnings", "builtins", "logging", "math", "numpy", "torch", "transpile", "warnings"}
_METADATA = {"device", "dim", "dtype", "ndim", "numel", "shape", "size"}
# A message is handed detached copies, for which these would give other answers.
_LOST_ON_COPY = {
    *("_version", "data_ptr", "grad", "grad_fn", "id", "is_contiguous", "is_leaf", "requires_grad"),
    *("storage_offset", "stride", "untyped_storage"),
}


class Inputs(NamedTuple):
    tensors: Sequence[torch.Tensor]
    sizes: Sequence[int]
    numbers: Sequence[Any]


Recipe = Callable[[Inputs], Any]


class CannotCarry(Refusal):
    pass


class Snapshot:
    def __init__(self, trace: Trace, may_run_any_code: bool, is_always_shown: bool = False) -> None:
        self._is_always_shown = is_always_shown
        self._trace, self._may_run_any_code = trace, may_run_any_code
        self.tensors: list[Value] = []
        self.sizes: list[Value] = []
        self.numbers: list[Term] = []
        """0-d tensors, which a recipe gets as Python numbers."""
        self.description: list[object] = []
        """Differs if the recipes differ, and is the same in another process."""
        self.identities: list[int] = []
        self.runs_code = False

    def of(self, value: Value, uses: Uses | None = None) -> Recipe:
        """A recipe for `value`, or for as much of it as `uses` needs."""
        trace, kind = self._trace, values.type_of(value) or object
        self.description.append(kind.__qualname__)
        if isinstance(carried := carried_in(value), Number):
            return self._traced_number(carried)
        if carried:
            rows, chosen = (
                self._tensor(trace.value(t)) for t in (carried.carrier, carried.mask.flat)
            )
            leading = [slice(None)] * carried.axis
            return torch.enable_grad()(lambda inputs: rows(inputs)[(*leading, chosen(inputs))])
        if values.is_tensor(value):
            names = list(uses or ()) if values.is_plain_tensor(value) else []
            if names and _METADATA.issuperset(names):
                return self._metadata(value, names)
            is_read = self._is_always_shown and names == ["item"]
            if is_read and traced_numbers.is_one_number(values.example(value)):
                return self._item(value)
            return self._tensor(value)
        if values.is_symbol(value):
            return self._number(value, kind)
        if (constant := values.as_immutable(value)) is not ABSENT:
            self.description.append(constant)
            self.identities.append(id(kind))
            return lambda _: constant
        if kind in (tuple, list, set, frozenset, torch.Size):
            return self._built(lambda *items: kind(items), trace.items(value))
        if issubclass(kind, tuple) and hasattr(kind, "_fields"):
            self.identities.append(id(kind))
            return self._built(kind, trace.items(value))
        if kind is dict:
            pairs = [values.tuple_of(list(pair)) for pair in trace.entries(value)]
            return self._built(lambda *items: dict(items), pairs)
        if pending := values.pending_format(value):
            return self._formatted(*pending)
        if (arguments := values.exception_arguments(value)) is not None:
            return self._built(kind, arguments)
        if method := values.bound_method(value):
            receiver, name = self._live(method[0], is_called=True), method[1]
            self.description.append(name)
            return lambda inputs: getattr(receiver(inputs), name)
        if uses and ITSELF not in uses and not is_trusted(values.as_object(value)):
            self.description.append(list(uses))
            parts = {name: self.of(trace.attribute(value, name), uses[name]) for name in uses}
            return lambda inputs: _StandIn({name: part(inputs) for name, part in parts.items()})
        return self._live(value, is_called=len(uses or ()) > 1)

    def result_of(self, thunk: Value) -> Recipe:
        """A recipe for `thunk()`."""
        self.runs_code, closure = True, values.closure_of(thunk)
        if closure is None:
            function = self._live(thunk, is_called=True)
            return lambda inputs: function(inputs)()
        code, scope, cells = closure
        reads = free_variables.reads_of(code)
        reads_class = any("__class__" in uses for uses in reads.values())
        if lost := _LOST_ON_COPY.intersection(free_variables.names_in(code)):
            raise CannotCarry(f"the message reads `{min(lost)}`")
        self.description += [free_variables.describe(code), list(reads)]
        contents = map(self._trace.cell_contents, cells)
        free = [
            self.of(v, reads.pop(n, None)) for n, v in zip(code.co_freevars, contents, strict=True)
        ]
        named = {
            name: self.of(self._trace.global_variable(scope, name), uses)
            for name, uses in reads.items()
        }

        def run(inputs: Inputs) -> object:
            # An import that C code makes looks for `__builtins__` in its caller's globals.
            names = {"__name__": scope.get("__name__"), "__builtins__": builtins}
            names |= {name: recipe(inputs) for name, recipe in named.items()}
            if names.get("type") is type and reads_class:
                names["type"] = lambda value: value.__class__  # a stand-in answers for its object
            closure = tuple(types.CellType(recipe(inputs)) for recipe in free)
            return types.FunctionType(code, names, closure=closure)()

        return run

    def _read(self, carrier: Term) -> Recipe:
        index = len(self.numbers)
        self.numbers.append(carrier)
        return lambda inputs: inputs.numbers[index]

    def _item(self, value: Value) -> Recipe:
        """So that `loss.item()` in a message is read with the graph's flags."""
        self.description.append("item")
        number = self._read(traced_numbers.carrier_of(self._trace.term(value)))
        return lambda inputs: _StandIn({"item": lambda: number(inputs)})

    def _metadata(self, value: Value, names: list[str]) -> Recipe:
        """So that a message which shows a tensor's shape does not keep the tensor."""
        dtype, device = values.example(value).dtype, values.example(value).device
        self.description += [names, dtype, device]
        shape = self.of(self._trace.attribute(value, "shape"))

        def stand_in(inputs: Inputs) -> object:
            empty = torch.empty(shape(inputs), dtype=dtype, device="meta")
            return _StandIn({n: device if n == "device" else getattr(empty, n) for n in names})

        return stand_in

    def _tensor(self, value: Value) -> Recipe:
        kind, index = values.type_of(value), len(self.tensors)
        if not values.is_plain_tensor(value):
            raise CannotCarry("the message holds a tensor subclass")
        example = values.example(value)
        shows_flag = example.requires_grad
        self.tensors.append(self._trace.emit("detach", value) if shows_flag else value)
        if shows_flag and kind is not torch.nn.Parameter:
            step, name = grad_fn_names.name_of_step(self._trace, values.node_of(value))
            self.description.append(step)
            return lambda inputs: grad_fn_names.copy(inputs.tensors[index], name())
        self.description.append(shows_flag)

        def copy(inputs: Inputs) -> torch.Tensor:
            # A log record may keep the tensor, and the compiler reuses its memory.
            tensor = inputs.tensors[index].detach().clone()
            return torch.nn.Parameter(tensor, shows_flag) if kind is torch.nn.Parameter else tensor

        return copy

    def _traced_number(self, number: Number) -> Recipe:
        if not number.has_one_type or number.bits > traced_numbers.MOST_EXACT_BITS:
            raise CannotCarry("the message holds a number that may be huge, or of another type")
        if number.is_rounded:
            raise CannotCarry(str(no_float64.refusal(number.carrier.example.device)))
        self.description.append(number.estimate is None)
        carrier = self._read(number.carrier)
        if number.estimate is None:
            return carrier
        estimate = self._read(number.estimate)
        return lambda inputs: traced_numbers.unwrapped(carrier(inputs), estimate(inputs))

    def _number(self, value: Value, kind: type) -> Recipe:
        if kind is int:
            number = values.example(value)
            if not (guard_or_true(number < 2**63) and guard_or_true(number >= -(2**63))):
                raise CannotCarry("the message holds an integer of more than 64 bits")
            index = len(self.sizes)
            self.sizes.append(value)
            return lambda inputs: inputs.sizes[index]
        one = self._trace.emit(torch.ones, (), dtype=torch.float64, device="cpu")
        number = self._read(self._trace.term(self._trace.emit(torch.mul, one, value)))
        return lambda inputs: kind(number(inputs))

    def _built(self, make: Callable[..., object], items: list[Value]) -> Recipe:
        self.description.append(len(items))
        recipes = [self.of(item) for item in items]
        return lambda inputs: make(*(recipe(inputs) for recipe in recipes))

    def _formatted(self, template: str, args: list[Value], kwargs: dict[str, Value]) -> Recipe:
        self.description += [template, list(kwargs)]
        count, names = len(args), list(kwargs)  # the recipe outlives the trace and its values

        def format_with(*items: object) -> str:
            return template.format(*items[:count], **dict(zip(names, items[count:], strict=True)))

        return self._built(format_with, [*args, *kwargs.values()])

    def _live(self, value: Value, is_called: bool) -> Recipe:
        """The object itself. It will be in the state that it had before the graph began."""
        real = values.as_object(value)
        if real is ABSENT:
            kind = getattr(values.type_of(value), "__name__", "value")
            raise CannotCarry(f"the message holds a {kind} that was made inside the graph")
        stream = values.attribute_name(value) or ""
        if stream in ("stdout", "stderr") and real is getattr(sys, stream):
            self.description.append(stream)  # programs swap these from call to call
            return lambda _: getattr(sys, stream)
        if not is_trusted(real):
            is_code = is_called or isinstance(real, types.FunctionType | types.ModuleType)
            if is_code and not self._may_run_any_code:
                raise CannotCarry("the message calls code that may have side effects")
            if mutations.has_changed_state(self._trace):
                raise CannotCarry("the message shows an object that the graph may have changed")
        values.pin(value)
        self.description.append(getattr(real, "name" if _is_logger(real) else "__name__", None))
        self.identities.append(id(real))
        if callable(real) and not isinstance(real, torch.nn.Module) or is_trusted(real):
            return lambda _: real
        try:
            reference = weakref.ref(real)  # the registry must not keep a model alive
        except TypeError:
            raise CannotCarry(f"the message holds a {type(real).__name__}") from None
        return lambda _: reference()


class _StandIn:
    """Has the attributes that a thunk reads off an object, with their values at that point."""

    def __init__(self, attributes: dict[str, object]) -> None:
        self.__dict__.update(attributes)

    def __getattribute__(self, name: str) -> Any:
        attributes = object.__getattribute__(self, "__dict__")
        return attributes if name == "__dict__" and name not in attributes else attributes[name]


def _is_logger(real: object) -> bool:
    return isinstance(real, logging.Logger | logging.LoggerAdapter)


def is_trusted(real: object) -> bool:
    if _is_logger(real) or isinstance(real, io.IOBase):
        return True
    if isinstance(real, type) and issubclass(real, BaseException):
        return True
    if isinstance(real, types.ModuleType):
        return _is_trusted_module(real.__name__)
    is_code = isinstance(real, type | types.FunctionType | types.BuiltinFunctionType)
    return is_code and _is_trusted_module(real.__module__ or "")


def _is_trusted_module(name: str) -> bool:
    return name.partition(".")[0] in _TRUSTED or f"{name}.".startswith(f"{RUNTIME_PACKAGE}.")
