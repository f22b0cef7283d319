"""Takes over chosen Python numbers as Dynamo first reads them, ahead of its guard on their value.

That may be anywhere in a trace, so the frame is traced again for it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, NoReturn

import torch
from torch._dynamo import exc
from torch._dynamo.bytecode_transformation import create_call_function
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import FloatTensorSource, GetItemSource
from torch.fx.experimental.symbolic_shapes import DimDynamic

from transpile.runtime._private import backends, breaks, guard_inputs, nodes, patches, symbols
from transpile.runtime._private.terms import Term
from transpile.runtime._private.trace import Trace
from transpile.runtime._private.values import Value, changing_sources

_setting = contextlib.ExitStack()


class _AsTensor(FloatTensorSource):
    def reconstruct(self, codegen: Any) -> None:
        codegen.add_push_null(lambda: codegen.load_import_from("torch", "_as_tensor_fullprec"))
        codegen(self.base)
        codegen.extend_output(create_call_function(1, False))


class Read(NamedTuple):
    builder: Any
    value: int | float

    def as_symbol(self) -> Value:
        return self.builder.wrap_symint(self.value, dynamism=DimDynamic.DYNAMIC)

    def as_input(self, trace: Trace) -> Term:
        """A tensor of one element. A 0-d one would get a symbol, which a backend specializes."""
        install_guard(self.builder.source.make_guard(GuardBuilder.TYPE_MATCH))
        with nodes.with_real_tensors():
            real = torch.tensor([self.value], dtype=torch.float64, device="cpu")
        source = GetItemSource(_AsTensor(self.builder.source), None)
        return guard_inputs.new_input(trace, source, "float", real, [1])


def names() -> set[str]:
    return set(changing_sources)


def are_allowed(trace: Trace) -> bool:
    """Not under `dynamic=False`, nor with CUDA graphs, which are recorded for each value."""
    is_wanted = torch.compiler.config.automatic_dynamic_shapes
    return bool(is_wanted and not backends.inductor_option(trace, "triton.cudagraphs"))


def trace_again_with(
    trace: Trace, sources: Collection[str], replace: Callable[[Trace, Read], Value | None]
) -> NoReturn:
    """`replace` gives the value of each of `sources`. None leaves it to Dynamo."""
    _end()
    changing_sources.update(sources)
    wrap, enter = patches.WRAP_VALUE.current, patches.ENTER_FRAME.current
    code = trace.output.root_tx.f_code

    def wrap_value(builder: Any, value: object) -> Value:
        output, name = builder.tx.output, builder.source.name
        if type(value) not in (int, float) or name not in changing_sources:
            return wrap(builder, value)
        if output.root_tx.f_code is not code or output.should_exit:
            return wrap(builder, value)
        at = Trace(output.current_tx, is_site=False)
        made = at.shared("dynamic numbers", dict[str, Any])
        if name not in made:
            made[name] = replace(at, Read(builder, value))  # type: ignore[arg-type]
        return made[name] or wrap(builder, value)

    def enter_frame(output: Any, frame: Any) -> None:
        """Dynamo reads a number only within the instruction that uses it, too late to hook that."""
        enter(output, frame)
        if changing_sources and frame is output.root_tx and frame.f_code is code:
            symbols.watch_backed(Trace(frame, is_site=False))

    _setting.enter_context(patches.WRAP_VALUE.replaced(wrap_value))
    _setting.enter_context(patches.ENTER_FRAME.replaced(enter_frame))
    callbacks = torch._dynamo.callback_handler
    if _end not in callbacks.end_callbacks:
        callbacks.register_end_callback(_end)
    breaks.forget_earlier_traces(trace)
    raise exc.RestartAnalysis(restart_reason="transpile: a number changes from call to call")


def behind(trace: Trace, number: Any) -> set[str]:
    """Those that a symbolic number is computed from."""
    sources = trace.output.shape_env.var_to_sources
    behind = (one for symbol in number.node.expr.free_symbols for one in sources.get(symbol, ()))
    return changing_sources & {source.name for source in behind}


def feeding_floats(trace: Trace) -> set[str]:
    """A compiler does not keep to Python's arithmetic on a float that comes from a symbol."""
    examples = map(nodes.example, trace.output.graph.nodes)
    floats = (value for value in examples if isinstance(value, torch.SymFloat))
    return {name for number in floats for name in behind(trace, number)}


def _end(*_: object) -> None:
    _setting.close()
    changing_sources.clear()
