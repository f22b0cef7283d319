"""torch's capture of scalars and sizes that depend on data, and what it assumes about them."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch._dynamo import exc
from torch.fx.experimental.symbolic_shapes import ShapeEnv, has_free_unbacked_symbols

from transpile.live._dynamo import patches
from transpile.runtime._private import backend_chain, backends, hooks, selftest, symbols, values
from transpile.runtime._private.frames import RUNTIME_FOLDER
from transpile.runtime._private.trace import Trace

FLAGS = {"capture_scalar_outputs": True, "capture_dynamic_output_shape_ops": True}

selftest.require(
    {
        ShapeEnv: "freeze_runtime_asserts",
        torch._functorch.config: "force_non_lazy_backward_lowering",
    }
)


def turned_on() -> contextlib.AbstractContextManager[object]:
    """Turns on torch's capture of scalars and sizes, for this thread."""
    stack = contextlib.ExitStack()
    stack.enter_context(torch._dynamo.config.patch(FLAGS))
    # Otherwise a backward graph that cannot be compiled shows too late to go back.
    stack.enter_context(torch._functorch.config.patch(force_non_lazy_backward_lowering=True))
    return stack


def observe_captures(trace: Trace, observe: Callable[[Trace], None]) -> None:
    """Reports each point at which torch reads a number from data, and would break without flags."""
    output = trace.output

    def observed(create: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        is_stand_in = sys._getframe(1).f_code.co_filename.startswith(RUNTIME_FOLDER)
        if any(trace.frames()) and not output.should_exit and not is_stand_in:
            observe(Trace(output.current_tx, is_site=False))
        return create(*args, **kwargs)

    symbols.watch_formatting(trace)
    for patch in patches.NEW_SYMBOLS:
        patch.wrap(output.shape_env, observed)
        output.add_cleanup_hook(functools.partial(patch.remove, output.shape_env))


def drop_idle_assignments(trace: Trace) -> None:
    """`Module.to` sets each weight's `.data` to that weight, which would bar an eager fallback."""

    def store(handle: Any, frame: Any, instruction: Any) -> None:
        is_data = instruction.argval == "data" and values.is_tensor(frame.stack[-1].realize())
        if is_data and values.is_same_object(*frame.stack[-2:]):
            frame.popn(2)
        else:
            handle(frame, instruction)

    hooks.around_opcodes(trace, ["STORE_ATTR"], store)


def is_capture(node: torch.fx.Node) -> bool:
    """Also if torch has since assumed a value for what it reads."""
    return bool(node.meta.get("unbacked_bindings"))


def note_identities(trace: Trace) -> None:
    """For `compares_identity`."""

    def note(pair: list[Any]) -> list[Any]:
        is_captured = any(
            values.is_symbol(v) and has_free_unbacked_symbols(values.example(v)) for v in pair
        )
        if is_captured and all(values.type_of(v.realize()) in (bool, int, float) for v in pair):
            trace.shared("identities", list[bool]).append(True)
        return pair

    hooks.rewrite_operands(trace, "IS_OP", note)


def compares_identity(trace: Trace) -> bool:
    """Dynamo takes `flag is True` to be false, whatever a captured flag holds."""
    return bool(trace.shared("identities", list[bool]))


def refuse_whole_graph(reason: str) -> NoReturn:
    """Raises torch's error for a break under `fullgraph=True`."""
    exc.unimplemented(
        gb_type="transpile cannot keep this graph exact",
        context="",
        explanation=f"`fullgraph=True` turns on torch's capture flags, and {reason}",
        hints=["Without `fullgraph=True`, the graph breaks where it reads from a tensor."],
    )


def assumes_sizes(trace: Trace) -> bool:
    """Whether a graph asserts more about its data than that a number is within bounds."""
    groups = trace.output.shape_env.deferred_runtime_asserts.values()
    asserts = (one for group in groups for one in group)
    return any(getattr(one.expr, "rel_op", "") not in ("<=", ">=") for one in asserts)


def refuse_assumptions(trace: Trace, refuse: Callable[[str], NoReturn]) -> None:
    """For a finished graph. Inductor may take a size for granted without asserting it.

    `refuse` stops it there, before it caches the kernels that rest on that.
    """
    shape_env = trace.output.shape_env
    assume, asserts = shape_env.guard_or_defer_runtime_assert, shape_env.deferred_runtime_asserts
    known = set[object]()

    def checked(*args: Any, **kwargs: Any) -> Any:
        before = {symbol: len(group) for symbol, group in asserts.items()}
        result = assume(*args, **kwargs)
        for symbol, group in asserts.items() if shape_env.runtime_asserts_frozen else ():
            for new in group[before.get(symbol, 0) :]:
                if new.expr.free_symbols <= known:
                    refuse("the backend assumes something about a size that it does not check")
        return result

    def checking() -> contextlib.AbstractContextManager[object]:
        known.update(shape_env.var_to_range)  # A backend makes more symbols as it traces again.
        return patches.ASSUMPTION.replaced(checked, shape_env)

    # What torch has cached for the same graph went unchecked.
    backends.cache_apart(trace, "without late assumptions")
    backend_chain.compile_under(trace, checking)
