"""Inspects Dynamo's `VariableTracker` objects."""

from __future__ import annotations

import enum
import re
import types
from typing import Any

import torch
from torch._dynamo import variables
from torch._dynamo.current_scope_id import current_scope_id
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource
from torch._dynamo.variables.base import AttributeMutationNew
from torch._dynamo.variables.misc import LoggingLoggerVariable, StringFormatVariable

from transpile.runtime._private import releases
from transpile.runtime._private.releases import NO_OBJECT

Value = Any
"""A `VariableTracker`."""

changing_sources: set[str] = set()
"""The numbers that `dynamic_numbers` takes over, in the one compilation that is under way."""

ABSENT: Any = object()
_IMMUTABLE = (
    *(type(None), type(...), bool, int, float, complex, str, bytes, range),
    *(torch.device, torch.dtype, torch.layout, torch.memory_format),
)
_PYTHON_FUNCTIONS = (
    variables.NestedUserFunctionVariable,
    variables.UserFunctionVariable,
    variables.UserMethodVariable,
)
_SPELLINGS = {
    r"L\['self'\](\._modules\['_export_root'\]|\._export_root)": "self",
    r"\.__dict__\['(\w+)'\]": r".\1",
    r"\._(buffers|modules|parameters)\['(\w+)'\]": r".\2",
    r"^G\['__import_\w+'\]\.": "",
    r"\b[GL]\['(\w+)'\]": r"\1",
}


def constant(python_value: object) -> Value:
    return variables.ConstantVariable.create(python_value)


def tuple_of(items: list[Value]) -> Value:
    return variables.TupleVariable(items)


def type_of(value: Value) -> type | None:
    try:
        return value.python_type()  # type: ignore[no-any-return]
    except NotImplementedError:
        return None


def class_of_instance(value: Value) -> type:
    """Of a module or the like; else `object`. `type_of` may go through all of a method's owner."""
    kinds = variables.UserDefinedObjectVariable, variables.NNModuleVariable
    return (type_of(value) if isinstance(value := value.realize(), kinds) else None) or object


def is_tensor(value: Value) -> bool:
    return bool(value.is_tensor())


def builtin_among(value: Value, functions: tuple[Any, ...]) -> Any:
    """The one of Python's or torch's own `functions` that `value` is; else None."""
    value = value.realize()
    is_builtin = type(value).__name__.endswith("BuiltinVariable")  # newer releases have several
    real = value.as_python_constant() if is_builtin else vars(value).get("value")
    return next((function for function in functions if function is real), None)


def is_array(value: Value) -> bool:
    """Of NumPy, which Dynamo traces as a tensor."""
    return type(value) is variables.NumpyNdarrayVariable


def is_plain_tensor(value: Value) -> bool:
    return type_of(value) in (torch.Tensor, torch.nn.Parameter, torch.nn.Buffer)


def holds_node(value: Value) -> bool:
    """Whether `value` is a tensor or a changing number, or a tuple or list with one in it."""
    value = value.realize()
    if type_of(value) in (list, tuple):
        return any(map(holds_node, value.items))
    return is_tensor(value) or is_symbol(value)


def is_symbol(value: Value) -> bool:
    """Whether `value` is a number that may differ from call to call."""
    return isinstance(value.realize(), variables.SymNodeVariable)


def is_made_symbol(value: Value) -> bool:
    """Like `is_symbol`, but leaves an input that nothing has looked at yet unguarded."""
    if isinstance(value, variables.LazyVariableTracker):
        is_due = changing_sources and getattr(value.source, "name", None) in changing_sources
        return bool(is_due or value.is_realized()) and is_symbol(value)
    return type(value) is variables.SymNodeVariable


def is_made_tensor(value: Value) -> bool:
    """The same for a tensor."""
    return type(value) is variables.TensorVariable


def example(value: Value) -> Any:
    """The fake tensor, or the symbolic number."""
    return value.sym_num if is_symbol(value) else value.as_proxy().node.meta["example_value"]


def node_of(value: Value) -> torch.fx.Node:
    return value.as_proxy().node  # type: ignore[no-any-return]


def as_immutable(value: Value) -> Any:
    """The number, string or the like that `value` is known to be; else ABSENT."""
    kind = type_of(value) or object
    if (kind in _IMMUTABLE or issubclass(kind, enum.Enum)) and value.is_python_constant():
        return value.as_python_constant()
    return ABSENT


def as_object(value: Value) -> Any:
    """The object from before the trace that `value` stands for; else ABSENT."""
    value = value.realize()
    if is_new_object(value) or bound_method(value):
        return ABSENT
    real = releases.real_object(value) if value.source else NO_OBJECT
    if real is NO_OBJECT and value.is_python_constant():
        real = value.as_python_constant()
        return real if callable(real) or isinstance(real, types.ModuleType) else ABSENT
    return ABSENT if real is NO_OBJECT else real


def is_new_object(value: Value) -> bool:
    return isinstance(value.mutation_type, AttributeMutationNew)


def is_known_to_be(value: Value, real: object) -> bool:
    constant = as_immutable(value.realize())
    if constant is ABSENT:
        return as_object(value) is real
    return type(constant) is type(real) and repr(constant) == repr(real)


def is_same_object(first: Value, second: Value) -> bool:
    if first is second:
        return True
    first, second = first.realize(), second.realize()
    return first is second or (
        is_tensor(first) and is_tensor(second) and example(first) is example(second)
    )


def entries_before_and_after(mapping: Value) -> list[dict[Any, Value]]:
    """Of a dict or a set: before the trace, and now. A key that is not a constant is ABSENT."""
    return [
        {as_immutable(getattr(key, "vt", key).realize()): item for key, item in items.items()}
        for items in (mapping.original_items, mapping.items)
    ]


def spelled(source: str) -> str:
    """Dynamo's name for where a value comes from, as the program writes it, in backticks."""
    for pattern, replacement in _SPELLINGS.items():
        source = re.sub(pattern, replacement, source)
    return f"`{source}`"


def pin(value: Value) -> None:
    """Makes the compiled code check that it is given this very object."""
    if value.source:
        install_guard(value.source.make_guard(GuardBuilder.ID_MATCH))


def attribute_name(value: Value) -> str | None:
    """The attribute from which `value` was read, as `stderr` for `sys.stderr`."""
    return value.source.member if isinstance(value.source, AttrSource) else None


def have_one_source(first: Value, second: Value) -> bool:
    return first is second or (first.source is not None and first.source == second.source)


def is_from_arm(value: Value) -> bool:
    """Whether `value` was made inside an arm that has just ended, so that nothing else holds it."""
    return value.mutation_type is not None and value.mutation_type.scope > current_scope_id()


def is_generator(value: Value) -> bool:
    return isinstance(value, variables.LocalGeneratorObjectVariable)


def bound_method(value: Value) -> tuple[Value, str] | None:
    """The receiver and the method's name."""
    value = value.realize()
    if isinstance(value, variables.UserMethodVariable):
        return releases.receiver_of(value), attribute_name(value) or value.fn.__name__
    lookup = releases.lookup_of(value)
    return lookup if lookup and isinstance(lookup[0].realize(), LoggingLoggerVariable) else None


def is_handled_by_dynamo(function: Any) -> bool:
    """Whether the user has told Dynamo to drop or to move calls of `function`."""
    config = torch._dynamo.config
    listed = config.ignore_logging_functions | config.reorderable_logging_functions
    return function in listed or getattr(function, "__func__", None) in listed


def pending_format(value: Value) -> tuple[str, list[Value], dict[str, Value]] | None:
    """The parts of a string that Dynamo has not formatted, since it holds a tensor."""
    value = value.realize()
    if isinstance(value, StringFormatVariable):
        return value.format_string, value.sym_args, value.sym_kwargs
    return None


def exception_arguments(value: Value) -> list[Value] | None:
    """The arguments of a built-in exception that was made during the trace."""
    value = value.realize()
    return list(value.args) if isinstance(value, variables.ExceptionVariable) else None


def code_of(function: Value) -> types.CodeType | None:
    function = function.realize()
    return function.get_code() if isinstance(function, _PYTHON_FUNCTIONS) else None


def python_function(function: Value) -> Any:
    """What a function or a method from before the trace calls; else None."""
    function = function.realize()
    is_older = type(function) in (variables.UserFunctionVariable, variables.UserMethodVariable)
    return function.fn if is_older else None


def closure_of(value: Value) -> tuple[types.CodeType, dict[str, Any], list[Value]] | None:
    """The code, globals and cells of a function that was defined during the trace."""
    value = value.realize()
    if not isinstance(value, variables.NestedUserFunctionVariable) or value.defaults:
        return None
    return value.get_code(), value.f_globals, list(getattr(value.closure, "items", ()))
