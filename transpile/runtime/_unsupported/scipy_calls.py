"""A call of SciPy on activations, as one opaque node.

Trial calls on made-up values show the sizes of its results. The node checks them. If they are
others, that call of the frame runs as Python, and the break comes back.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import importlib
import itertools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from transpile.runtime._ahead import host_libraries, host_values, whole_calls
from transpile.runtime._effects import eager_fallback
from transpile.runtime._private import (
    backend_chain,
    frame_graphs,
    hooks,
    host_operator,
    host_variables,
    nodes,
    surroundings,
    values,
)
from transpile.runtime._private.backend_chain import Compiled, Stage
from transpile.runtime._private.trace import Trace
from transpile.runtime._private.values import Value
from transpile.runtime._refusal import Refusal
from transpile.runtime._stand_ins import carried_in
from transpile.runtime._unsupported import substitution

_BY_VALUES = "the sizes of what SciPy gives depend on the values"
_Shapes = list[list[int]]


def begin(trace: Trace) -> None:
    hooks.replace_calls(trace, _call)


def _call(
    trace: Trace, function: Value, args: list[Value], kwargs: dict[str, Value]
) -> Value | None:
    real = whole_calls.library_function(trace, function)
    if not (real and host_libraries.is_scipys(real)) or surroundings.is_exporting(trace):
        return None
    ahead = whole_calls.library_call(trace, function, real, args, kwargs)
    return ahead or substitution.attempt(trace, functools.partial(_node, real, args, kwargs))


def _node(function: Any, args: list[Value], kwargs: dict[str, Value], site: Trace) -> Value:
    operands: list[Value] = []
    given = [
        (name, _spelled(site, one, operands)) for name, one in (*enumerate(args), *kwargs.items())
    ]
    text = repr(
        (getattr(function, "__module__", None) or "scipy.special", function.__name__, given)
    )
    place, misfits = surroundings.site(site)[:2], frame_graphs.state(site).setdefault(
        "misfits", set()
    )
    if place in misfits:
        raise Refusal(_BY_VALUES)
    if surroundings.is_in_transform(site) or not operands or _parsed(text)[0] is not function:
        raise Refusal("a graph cannot hold this call of SciPy")
    examples = list(map(values.example, operands))
    with nodes.with_real_tensors(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        trials = list(_trials(text, examples))
    first = trials[0][1]
    results = _tensors(first)
    found = [(shapes, [list(one.shape) for one in _tensors(result)]) for shapes, result in trials]
    if any(list(map(len, made)) != [one.dim() for one in results] for _, made in found):
        raise Refusal(_BY_VALUES)
    dims = [(at, dim) for at, result in enumerate(results) for dim in range(result.dim())]
    sizes = [_size(site, operands, [(s, made[at][dim]) for s, made in found]) for at, dim in dims]
    ranks, dtypes = [one.dim() for one in results], " ".join(str(one.dtype) for one in results)
    made = site.items(site.emit(_HOST, text, operands, sizes, ranks, dtypes))
    eager_fallback.require(site)
    discard = frame_graphs.discarder(site)
    watch = functools.partial(_watching, lambda: (misfits.add(place), discard()))
    backend_chain.wrap(site, Stage.GRAPH_WRAPPER, watch)
    arrays = [host_variables.array_of(site, one) for one in made]
    return values.tuple_of(arrays) if type(first) is tuple else arrays[0]


def _spelled(trace: Trace, value: Value, operands: list[Value]) -> Any:
    """A literal. A dict in it stands for the next of `operands`."""
    value = value.realize()
    if values.is_array(value) or (values.is_plain_tensor(value) and not carried_in(value)):
        if values.example(value).requires_grad or not values.example(value).is_cpu:
            raise Refusal("NumPy cannot read this tensor")
        operands.append(value)
        return {"at": len(operands) - 1, "is_array": values.is_array(value)}
    if (kind := values.type_of(value)) in (list, tuple):
        return kind(_spelled(trace, item, operands) for item in trace.items(value))
    if type(constant := values.as_immutable(value)) not in (bool, float, int, str, type(None)):
        raise Refusal("SciPy is given a value that is neither an array nor a constant")
    return constant


@functools.cache
def _parsed(text: str) -> tuple[Any, list[tuple[int | str, Any]]]:
    module, name, given = ast.literal_eval(text)
    return getattr(importlib.import_module(module), name, None), given


def _result(text: str, tensors: Sequence[Tensor]) -> Any:
    def filled(value: Any) -> Any:
        if isinstance(value, dict):
            tensor = tensors[value["at"]]
            return host_values.as_array(tensor) if value["is_array"] else tensor
        return type(value)(map(filled, value)) if isinstance(value, list | tuple) else value

    function, given = _parsed(text)
    args = [filled(one) for name, one in given if isinstance(name, int)]
    kwargs = {name: filled(one) for name, one in given if isinstance(name, str)}
    return host_values.call(None, function, *args, **kwargs)


def _tensors(result: Any) -> list[Tensor]:
    parts = list(result) if type(result) is tuple else [result]
    if not all(map(host_libraries.is_array, parts)):
        raise Refusal("SciPy gives a value that is no array")
    return [host_values.as_tensors(part, False) for part in parts]


_HOST = host_operator.define(lambda text, tensors: _tensors(_result(text, tensors)))


def _trials(text: str, examples: list[Tensor]) -> Iterator[tuple[_Shapes, Any]]:
    """With the present sizes, and then with each dynamic one as the smallest and as the largest."""
    generator = torch.Generator().manual_seed(0)

    def trial(shapes: _Shapes, scale: int) -> tuple[_Shapes, Any]:
        drawn = (torch.rand(one, generator=generator, device="cpu") * scale for one in shapes)
        pairs = zip(drawn, examples, strict=True)
        tensors = [(t if nodes.is_inexact(like) else t.floor()).to(like.dtype) for t, like in pairs]
        return shapes, _result(text, tensors)

    present = [list(map(nodes.likely_size, one.shape)) for one in examples]
    try:
        yield from (trial(present, scale) for scale in (2, 5))
    except Exception as error:
        raise Refusal(f"a trial call of SciPy raises {type(error).__name__}") from None
    dynamic = list(
        dict.fromkeys(str(n) for one in examples for n in one.shape if type(n) is not int)
    )
    most = max(itertools.chain([0], *present)) + len(dynamic)
    for sizes in (itertools.count(2), itertools.count(most, -1)) if dynamic else ():
        chosen = dict(zip(dynamic, sizes, strict=False))
        with contextlib.suppress(Exception):
            yield trial([[chosen.get(str(n), n) for n in one.shape] for one in examples], 2)


def _size(trace: Trace, operands: list[Value], seen: list[tuple[_Shapes, int]]) -> Any:
    """A constant, a size of an operand, or the smaller of two."""
    if len({size for _, size in seen}) == 1:
        return seen[0][1]
    dims = [(at, dim) for at, shape in enumerate(seen[0][0]) for dim in range(len(shape))]
    for choice in (*itertools.combinations(dims, 1), *itertools.combinations(dims, 2)):
        if all(min(shapes[at][dim] for at, dim in choice) == size for shapes, size in seen):
            at, dim = min(choice, key=lambda one: values.example(operands[one[0]]).shape[one[1]])
            size = values.example(operands[at]).shape[dim]
            return size if type(size) is int else trace.emit("size", operands[at], dim)
    raise Refusal(_BY_VALUES)


def _watching(give_up: Any, _: GraphModule, compiled: Compiled) -> Compiled:
    def run(*inputs: Any) -> Any:
        try:
            return compiled(*inputs)
        except host_operator.Misfit:
            give_up()
            raise

    return run
