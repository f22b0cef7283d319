"""Optional tensors: values that are a tensor on some calls, and 0, None or unbound on others.

Dynamo is shown an alias of the select, and each operation on that is made on the select itself. So
an alias that still has a user in the finished graph has gone where nothing has checked it.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule, Node

from transpile.runtime._effects import eager_fallback
from transpile.runtime._graph import node_tags, traced_numbers
from transpile.runtime._operators.mutations import AUGMENTED
from transpile.runtime._private import (
    backend_chain,
    breaks,
    hooks,
    nodes,
    operand_hooks,
    surroundings,
    terms,
    values,
)
from transpile.runtime._private.backend_chain import Compiled, Stage
from transpile.runtime._private.terms import Operation
from transpile.runtime._private.trace import Trace
from transpile.runtime._private.values import Value
from transpile.runtime._refusal import Refusal
from transpile.runtime._stand_ins import (
    DTYPES,
    Number,
    OptionalTensor,
    carried_by,
    carried_in,
    example_of,
    optional_at,
    optional_in,
)
from transpile.runtime._symbolic import arithmetic, type_promotion

_ASK_FOR_TYPE = (isinstance, torch.is_tensor)
_TAKE_ANY_OBJECT = (type, id, hasattr, getattr, repr, str, format)
_CONVERT = (bool, float, int, len, iter, list, tuple)
_ONE_SIDED = "a value is a tensor on some calls only"
_UNBOUND = type("Unbound", (), {"__repr__": lambda _: "unbound"})()


def is_possible(trace: Trace) -> bool:
    """Only a graph with a wrapper can fall back to Python."""
    return not (surroundings.is_exporting(trace) or surroundings.is_in_transform(trace))


def can_merge(trace: Trace, pair: tuple[Value, Value]) -> bool:
    """What tests for None is mostly better decided ahead: a mask that is dropped saves work."""
    others = [values.as_immutable(one) for one in pair if not values.is_plain_tensor(one)]
    if not is_possible(trace) or len(others) > 1 or any(map(carried_in, pair)):
        return False
    if not others or any(map(optional_in, pair)):
        return any(map(optional_in, pair)) and all(map(_is_default, others))
    return _is_default(others[0]) and not (others[0] is None and trace.has_prologue)


def _is_default(constant: object) -> bool:
    return constant is None or repr(constant) in ("0", "0.0")


def merge(
    trace: Trace,
    taken: tuple[Value, Value],
    pair: tuple[Value, Value],
    select: Callable[[Value, Value], Value],
    written: list[Node],
) -> Value:
    """`written` are the outer tensors that the arms write to."""
    like = next(trace.term(one) for one in pair if values.is_tensor(one))
    like = getattr(optional_at(like), "carrier", like)
    when, sides = trace.term(taken[0]), []
    for value in pair:
        if side := optional_in(value):
            if side in _written(trace) and side.carrier.node not in written:
                raise Refusal(f"{_ONE_SIDED}, and is used after a write to it")
        elif values.is_tensor(value):
            side = OptionalTensor(trace.term(value), True, values.ABSENT)
        else:
            side = OptionalTensor(torch.zeros_like(like), False, values.as_immutable(value))
        sides.append(side)
    first, second = sides
    default = first.default if second.is_tensor is True else second.default
    if first.is_tensor is not True and repr(first.default) != repr(default):
        raise Refusal(f"{_ONE_SIDED}, and {first.default} or {default} on the others")
    chosen = select(trace.value(first.carrier), trace.value(second.carrier))
    flags = [Number(f) if terms.is_term(f) else f for f in (first.is_tensor, second.is_tensor)]
    lead = traced_numbers.leading([when, *(f.carrier for f in flags if isinstance(f, Number))])
    device = lead.example.device
    flags = [
        (traced_numbers.of(f, lead) if type(f) is bool else traced_numbers.on_device(f, device))
        for f in flags
    ]
    is_tensor = torch.where(when.to(device), flags[0].carrier, flags[1].carrier)
    sites = first.sites | second.sites | {breaks.site_of(trace)}
    return stand_for(trace, OptionalTensor(trace.term(chosen), is_tensor, default, sites))


def unbound(trace: Trace, other: Value) -> Value:
    """What a variable holds on the path that does not bind it to `other`; else ABSENT."""
    if not (is_possible(trace) and values.is_plain_tensor(other)) or carried_in(other):
        return values.ABSENT
    like = getattr(optional_in(other), "carrier", trace.term(other))
    never = torch.zeros_like(like).new_zeros((), dtype=torch.bool)
    return stand_for(trace, OptionalTensor(torch.zeros_like(like), never, _UNBOUND))


def stand_for(trace: Trace, optional: OptionalTensor) -> Value:
    if trace.is_first("optional tensors"):
        hooks.rewrite_operations(trace, _rewrite)
        hooks.replace_calls(trace, _replace_call)
        operand_hooks.replace_owners(trace, _as_owner)
        operand_hooks.replace_variables(trace, _as_bound)
        operand_hooks.replace_tests_for_none(trace, _is_none)
        breaks.when_complete(trace, functools.partial(_finish, trace), is_first=True)
    return trace.value(optional.stand_in().add())


def _written(trace: Trace) -> set[OptionalTensor]:
    """Their carriers may no longer hold the default."""
    return trace.shared("written optionals", set[OptionalTensor])


def _require_tensor(trace: Trace, optional: OptionalTensor) -> None:
    """On the other calls, Python raises its own error."""
    if not is_possible(trace):
        raise Refusal(f"{_ONE_SIDED}, and goes into a higher-order operator")
    eager_fallback.run_eagerly_if(trace, ~optional.is_tensor)


def _rewrite(trace: Trace, operation: Operation) -> Operation:
    given = list(dict.fromkeys(filter(None, map(optional_at, operation.terms))))
    if not given:
        return operation
    try:
        return _on_carriers(trace, operation, given)
    except breaks.RESTART:
        raise
    except Exception as error:
        breaks.take_back(trace, frozenset().union(*(one.sites for one in given)), error)


def _on_carriers(trace: Trace, operation: Operation, given: list[OptionalTensor]) -> Operation:
    def result_without(*absent: OptionalTensor) -> Any:
        """ABSENT if that raises."""
        replay = operation.replay(
            lambda term: one.default if (one := optional_at(term)) in absent else example_of(term)
        )
        return values.ABSENT if replay.calls is None else replay.result

    refusal = Refusal(f"{_ONE_SIDED}, and goes into `{operation.name}`")
    if _written(trace).intersection(given) or (expected := result_without()) is values.ABSENT:
        raise refusal
    accepted = [one for one in given if result_without(one) is not values.ABSENT]
    for optional in given:
        if optional not in accepted:
            _require_tensor(trace, optional)
    dense = operation.with_terms(lambda term: getattr(optional_at(term), "carrier", term))
    if not accepted:
        return dense
    name = arithmetic.plain_name(operation)
    if len(accepted) > 2 or name not in type_promotion.TAKE_NUMBERS_AS_TENSORS:
        raise refusal
    *some, all_absent = (
        result_without(*absent)
        for count in range(len(accepted))
        for absent in itertools.combinations(accepted, count + 1)
    )
    is_number = type(all_absent) in DTYPES
    results = some if is_number else [*some, all_absent]
    has_none = any(one.default is None for one in accepted)
    if has_none or not all(_is_alike(result, expected) for result in results):
        raise refusal
    if operation.target in AUGMENTED or operation.name.endswith("_"):
        _written(trace).update(filter(None, [optional_at(operation.args[0])]))
    if not is_number:
        return dense
    is_tensor = functools.reduce(torch.logical_or, (one.is_tensor for one in accepted))
    is_exact = all_absent in (0, 1) or expected.dtype in (torch.float32, torch.float64)
    sites = frozenset().union(*(one.sites for one in accepted))
    for number in filter(None, map(carried_by, operation.terms)):
        # 0 over a count is 0 whatever the count, and other results would be traced numbers.
        is_scaled = name in ("mul", "truediv") and all_absent == 0 and number.has_one_type
        size = traced_numbers.as_float(number) if is_scaled else None
        is_known = is_tensor if size is None else is_tensor | ((size > 0) & size.isfinite())
        eager_fallback.run_eagerly_if(trace, ~is_known)
    is_symbol = (not (carried_by(term) or terms.is_tensor(term)) for term in operation.terms)
    if not is_exact or any(is_symbol):
        eager_fallback.run_eagerly_if(trace, ~is_tensor)
        return dense
    return OptionalTensor(trace.term(trace.run(dense)), is_tensor, all_absent, sites).stand_in()


def _is_alike(result: object, expected: torch.Tensor) -> bool:
    return (
        torch.is_tensor(result)
        and (result.dtype, result.device) == (expected.dtype, expected.device)
        and result.dim() == expected.dim()
        and all(map(nodes.is_same_size, result.shape, expected.shape))
    )


def _as_owner(trace: Trace, value: Value) -> Value | None:
    """Neither a number nor None has the attributes of a tensor."""
    if not (optional := optional_in(value)):
        return None
    with breaks.refusing(trace, optional.sites):
        _require_tensor(trace, optional)
    return trace.value(optional.carrier)


def _as_bound(trace: Trace, value: Value) -> Value | None:
    is_unbound = getattr(optional_in(value), "default", None) is _UNBOUND
    return _as_owner(trace, value) if is_unbound else None


def _is_none(trace: Trace, value: Value) -> Value | None:
    optional = optional_in(value)
    if not optional or optional.default is not None:
        return None
    return trace.run(Number(~optional.is_tensor, optional.sites).stand_in())


def _replace_call(
    trace: Trace, function: Value, args: list[Value], kwargs: dict[str, Value]
) -> Value | None:
    """For the calls that Dynamo answers without an operation."""
    if not args or not (optional := optional_in(args[0])):
        return None
    with breaks.refusing(trace, optional.sites):
        if asks := values.builtin_among(function, _ASK_FOR_TYPE):
            cases = trace.value(optional.carrier), values.constant(optional.default)
            answers = [trace.call(function, one, *args[1:], **kwargs) for one in cases]
            if len({values.as_immutable(answer) for answer in answers}) == 1:
                return answers[0]
            flag = optional.is_tensor if values.as_immutable(answers[0]) else ~optional.is_tensor
            return trace.run(Number(flag, optional.sites).stand_in())
        if asks := values.builtin_among(function, _TAKE_ANY_OBJECT):
            raise Refusal(f"{_ONE_SIDED}, and goes into `{asks.__name__}`")
    is_lifted = operand_hooks.runtime_function(function) == "lift"
    if is_lifted or values.builtin_among(function, _CONVERT):
        args[0] = _as_owner(trace, args[0])
    return None


def _finish(trace: Trace, module: GraphModule) -> None:
    graph, defaults = module.graph, dict[int, object]()
    output = graph.output_node()
    for node in reversed(list(filter(optional_at, graph.nodes))):
        optional, results = optional_at(node), nodes.results_of(graph)
        carrier = optional.carrier.node
        can_leave = carrier not in results and optional.default is not _UNBOUND
        if node.users and not (can_leave and list(node.users) == [output]):
            breaks.take_back(trace, optional.sites, Refusal(f"{_ONE_SIDED}, and is passed on"))
        if node.users:
            with graph.inserting_before(output):
                flag = node_tags.mark_as_read(optional.is_tensor.clone().node)
            defaults[results.index(node)] = optional.default
            output.args = ((*(carrier if one is node else one for one in results), flag),)
        graph.erase_node(node)
    module.recompile()
    if defaults:
        backend_chain.wrap(trace, Stage.ROLLBACK, functools.partial(_with_defaults, defaults))


def _with_defaults(defaults: dict[int, object], _: GraphModule, compiled: Compiled) -> Compiled:
    """The graph's last results say, for each of those positions, whether it has a tensor."""

    def run(*inputs: Any) -> list[Any]:
        results = list(compiled(*inputs))
        for position, default in reversed(defaults.items()):
            if not results.pop():
                results[position] = default
        return results

    return run
