"""Values that one of Dynamo's guards works out, as inputs of the graph that it guards."""

from __future__ import annotations

import math
import re
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo import guards, variables
from torch._dynamo.source import AttrSource, GetItemSource, TensorProperty, TensorPropertySource
from torch._dynamo.variables.builder import GraphArg, TrackedFake
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import DimDynamic, StatefulSymbolicContext
from torch.utils._sympy.printers import PythonPrinter

from transpile.runtime._private import frame_graphs, nodes, terms
from transpile.runtime._private.trace import Trace
from transpile.runtime._private.values import Value

PLAIN_MODE = torch._C._DisableAutocast, torch._C.DisableTorchFunction
"""Under these, an operator gives the same while tracing and in a guard."""


class _Absent:
    def __getitem__(self, _: int) -> None:
        return None


ABSENT = _Absent()


class _Latest(threading.local):
    owner: Any = None
    values: Sequence[Any] | _Absent = ABSENT
    error: type[Exception] | None = None


latest = _Latest()
"""From the guard that ran last. Shape guards read it next, and then the call of the graph."""


def scope_of(trace: Trace) -> dict[str, Any]:
    """The globals in which the name of a source is evaluated, with the frame's locals as `L`."""
    return {**guards._get_closure_vars(), "G": trace.output.global_scope, "math": math}


def locals_of(trace: Trace) -> dict[str, Any]:
    return trace.output.local_scope  # type: ignore[no-any-return]


def source_of(placeholder: Node) -> str:
    return placeholder.meta["grapharg"].source.name  # type: ignore[no-any-return]


def name_of(value: Value) -> str | None:
    """The source of an object from before the trace."""
    return value.source.name if value.source else None


def is_own(source: str) -> bool:
    """Whether it names a value from a guard."""
    return ".latest.values[" in source


def is_frames_tensor(placeholder: Node) -> bool:
    """Whether an input is a plain tensor that was there before the call."""
    if not torch.is_tensor(nodes.example(placeholder)) or nodes.holds_python_number(placeholder):
        return False
    return nodes.is_plain_input(placeholder) and not is_own(source_of(placeholder))


def is_state(placeholder: Node) -> bool:
    """Whether an input is held by a module, and is not passed to the call."""
    return bool(placeholder.meta["grapharg"].source.guard_source.is_unspecialized_nn_module())


def outer_node(trace: Trace, placeholder: Node) -> Node | None:
    """What an input of a subgraph stands for. None if it is no tensor from outside."""
    lifted = (pair for tracer in trace.output.tracers for pair in tracer.lifted_freevars.items())
    return next((outer.node for outer, inner in lifted if inner.node is placeholder), None)


def runs_once(trace: Trace) -> bool:
    """Whether each subgraph around this point is for one call, on the tensors that it is given."""
    return all("checkpoint" in str(tracer.source_target) for tracer in trace.output.tracers[1:])


def formula_of(number: Any, spell: Callable[[str], str]) -> str:
    """A symbolic number as Python. `spell` is given the source of each symbol."""
    expr, sources = number.node.expr, number.node.shape_env.var_to_sources
    names = {str(symbol): spell(sources[symbol][0].name) for symbol in expr.free_symbols}
    return re.sub(r"\w+", lambda word: names.get(word[0], word[0]), PythonPrinter().doprint(expr))


def source_at(trace: Trace, position: int) -> Any:
    module = trace.output.root_tx.import_source(__name__)
    return GetItemSource(AttrSource(AttrSource(module, "latest"), "values"), position)


def new_symbol(trace: Trace, position: int, hint: int, is_size: bool) -> Value:
    """A backed SymInt. The variable has no source, which later code would read too late."""
    output, source = trace.output, source_at(trace, position)
    env, root = output.shape_env, output.root_tracer
    if is_size:
        symbol = env.create_symbol(hint, source, DimDynamic.DYNAMIC)
        number = env.create_symintnode(symbol, hint=hint, source=source)
    else:
        number = env.create_unspecified_symint_and_symbol(hint, source, DimDynamic.DYNAMIC)
    output.tracked_fakes.append(TrackedFake(number, source, None))
    proxy = root.create_graph_input(f"ahead_{position}", type(number), number, source=source)
    proxy.node.meta["grapharg"] = GraphArg(source, number, False, None, False, number)
    return variables.SymNodeVariable.create(trace.tx, proxy, number)


def new_tensor(trace: Trace, position: int, real: torch.Tensor, sizes: list[Any]) -> Value:
    """A contiguous input. It has no guard but those on its sizes."""
    return trace.value(
        new_input(trace, source_at(trace, position), f"ahead_{position}", real, sizes)
    )


def new_input(trace: Trace, source: Any, name: str, real: torch.Tensor, sizes: list[Any]) -> Any:
    with nodes.faking():
        fake: Any = torch.empty(sizes, dtype=real.dtype, device=real.device)
    # A backend makes its own fake of the real tensor, and must give it the same symbols.
    with nodes.with_real_tensors():
        real = real.clone(memory_format=torch.contiguous_format)
    symbols = {
        TensorPropertySource(source, TensorProperty.SIZE, dim).name: size.node.expr
        for dim, size in enumerate(sizes)
        if isinstance(size, torch.SymInt)
    }
    trace.output.tracing_context.tensor_to_context[real] = StatefulSymbolicContext(
        dynamic_sizes=[
            DimDynamic.STATIC if type(size) is int else DimDynamic.DYNAMIC for size in sizes
        ],
        tensor_source=source,
        shape_env_to_source_to_symbol_cache={id(trace.output.shape_env): symbols},
    )
    proxy = trace.output.root_tracer.create_graph_input(name, torch.Tensor, fake, source=source)
    proxy.node.meta["grapharg"] = GraphArg(source, real, False, fake, True, real)
    return terms.of(proxy.node)


def conditions_on(trace: Trace, number: Any) -> frozenset[str]:
    """The shape guards on a symbol so far, in words that are the same in each trace."""
    symbol = number.node._expr
    found = (guard.expr for guard in trace.output.shape_env.guards)
    own = (str(test).replace(str(symbol), "n") for test in found if symbol in test.free_symbols)
    return frozenset(re.sub(r"\bs\d+", "s", test) for test in own)


def is_specialized(number: Any) -> bool:
    return bool(number.node.expr.is_number)


def breaks_marked_size(trace: Trace) -> bool:
    """Whether Dynamo may raise, since the graph does not keep to what `mark_dynamic` asked for."""
    for tracked in trace.output.tracked_fakes:
        constraints = getattr(tracked.symbolic_context, "constraint_sizes", None) or ()
        for size, constraint in zip(getattr(tracked.fake, "shape", ()), constraints, strict=False):
            is_static = isinstance(size, int) or is_specialized(size)
            if constraint and not constraint.warn_only and (is_static or hasattr(constraint, "vr")):
                return True
    return False


def counts_towards_limit(trace: Trace) -> bool:
    return not any(trace.shared("exempt", list[bool]))


def add_guard(
    trace: Trace, make: Callable[[], tuple[Callable[[Any], bool], str]], is_exempt: bool
) -> None:
    """`make` is called once the graph is compiled.

    It gives a test of the frame's locals, and the words for its failure. The test runs after the
    guards on types and static sizes. `is_exempt` keeps the graph out of Dynamo's recompile limit.
    """
    exempt, compile_id = frame_graphs.uncounted(trace), trace.output.dynamo_compile_id
    trace.shared("exempt", list[bool]).append(is_exempt)

    def PROLOGUE(builder: Any, _: object) -> None:  # noqa: N802 - Dynamo's logs show this name
        test, words = make()
        builder.guard_manager.root.add_epilogue_lambda_guard(test, [words], None)
        if is_exempt:
            builder.id_matched_objs.update(frame_graphs.UNCOUNTED)
            exempt.add(compile_id)

    guards.install_guard(source_at(trace, 0).base.base.base.make_guard(PROLOGUE))
