"""Hooks into what Dynamo traces after a site: its operations, calls, opcodes and stores.

Each hook sits on an object of one trace, so nothing outlives that trace or reaches another thread.
"""

from __future__ import annotations

import dis
import functools
import sys
import types
from collections.abc import Callable, Collection
from typing import Any, NoReturn

import torch
from torch._dynamo import exc, variables
from torch.fx import Proxy
from torch.fx.node import map_aggregate
from torch.nn.modules.lazy import LazyModuleMixin

from transpile.runtime._private import patches, releases, surroundings, terms, values
from transpile.runtime._private.terms import Operation
from transpile.runtime._private.trace import Trace
from transpile.runtime._private.values import Value


def rewrite_operations(
    trace: Trace, rewrite: Callable[[Trace, Operation], Operation], in_subgraphs: bool = False
) -> None:
    """Hands `rewrite` each call that Dynamo adds from now on, by default to the main graph."""
    output, watched = trace.output, list[Any]()

    def create_proxy(
        tracer: Any,
        create: Any,
        kind: str,
        target: Any,
        args: Any,
        kwargs: Any,
        *more: Any,
        **named: Any,
    ) -> Any:
        if kind in ("call_function", "call_method") and output.current_tracer is tracer:
            operands, options = map_aggregate((tuple(args), kwargs), _as_term)
            given = Operation(target, operands, dict(options))
            at = Trace(output.current_tx, is_site=False)
            if given.terms and (operation := rewrite(at, given)) is not given:
                operation = operation.with_terms(lambda term: trace.proxy(term.node))
                kind, target = operation.kind, operation.target
                args, kwargs = operation.args, operation.kwargs
        return create(kind, target, args, kwargs, *more, **named)

    def watch(_: object = None) -> None:
        for tracer in output.tracers if in_subgraphs else output.tracers[:1]:
            if tracer not in watched:
                watched.append(tracer)
                patches.ADD_NODE.wrap(tracer, functools.partial(create_proxy, tracer))

    watch()
    if in_subgraphs:
        frame_observers(trace).append(watch)


def _as_term(value: Any) -> Any:
    return terms.of(value.node) if isinstance(value, Proxy) else value


def frame_observers(trace: Trace) -> list[Callable[[Any], None]]:
    """Each function in this list is shown the frames that Dynamo enters, a generator's once."""
    observers = trace.shared("frame observers", list[Callable[[Any], None]])

    def push_tx(push: Any, frame: Any) -> None:
        _show(frame, observers)
        push(frame)

    if trace.is_first("entering frames"):
        patches.ENTER_FRAME.wrap(trace.output, push_tx)
    return observers


def _for_each_frame(trace: Trace, observe: Callable[[Any], None]) -> None:
    """Those that are being traced, and later ones."""
    for frame in trace.frames():
        _show(frame, [observe])
    frame_observers(trace).append(observe)


def _show(frame: Any, observers: list[Callable[[Any], None]]) -> None:
    seen = vars(frame).setdefault("_transpile_observers", set())
    for observe in (one for one in observers if one not in seen):
        seen.add(observe)
        observe(frame)


def allow_buffer_assignment(trace: Trace) -> None:
    """Dynamo cannot assign an `nn.Buffer` that has been through a no-op such as `.to()`.

    It has lost track of where that tensor came from. This hands it the original instead. Nor can it
    read `persistent` from a buffer that the graph makes.
    """

    def observe(frame: Any) -> None:
        if frame.f_code is torch.nn.Module.__setattr__.__code__:
            value = frame.symbolic_locals["value"]
            if type(value) is variables.TensorVariable and not value.source:
                inputs = filter(values.is_tensor, trace.output.input_source_to_var.values())
                same = (known for known in inputs if values.example(known) is values.example(value))
                frame.symbolic_locals["value"] = next(same, value)
        elif frame.f_code is torch.nn.Module.register_buffer.__code__:
            lookup = releases.lookup_of(frame.symbolic_locals["persistent"])
            if lookup and values.is_made_tensor(lookup[0]):
                known = getattr(values.example(lookup[0]), lookup[1])
                frame.symbolic_locals["persistent"] = values.constant(known)

    if trace.is_first("buffer assignment"):
        frame_observers(trace).append(observe)


def before_lazy_modules(trace: Trace, react: Callable[[Trace], None]) -> None:
    """Dynamo initialises a lazy module as it traces the call, and so ahead of the whole graph."""

    def check(at: Trace, function: Value, *_: object) -> None:
        kind = values.class_of_instance(function)
        if issubclass(kind, LazyModuleMixin) and hasattr(function.value, "_initialize_hook"):
            react(at)

    replace_calls(trace, check)


def watch_reads(trace: Trace, names: Collection[str], on_read: Callable[[Value], None]) -> None:
    """Shows `on_read` the owner of each attribute with one of these names that is loaded."""

    def look(frame: Any, instruction: Any) -> None:
        if instruction.argval in names:
            on_read(frame.stack[-1].realize())

    before_opcode(trace, "LOAD_ATTR", look)


def rewrite_operands(
    trace: Trace, opname: str, rewrite: Callable[[list[Value]], list[Value]]
) -> None:
    """For the comparisons that Dynamo settles without adding an operation."""

    def run(frame: Any, instruction: Any) -> None:
        frame.push_many(rewrite(frame.popn(2)))

    before_opcode(trace, opname, run)


def before_opcode(trace: Trace, opname: str, run: Callable[[Any, Any], None]) -> None:
    def first(handle: Any, frame: Any, instruction: Any) -> None:
        run(frame, instruction)
        handle(frame, instruction)

    around_opcodes(trace, [opname], first)


def around_opcodes(trace: Trace, opnames: Collection[str], around: Callable[..., None]) -> None:
    """A trace enters thousands of frames, so those of one class share a dispatch table."""
    tables = trace.shared("dispatch tables", dict[type, list[Any]])
    added = trace.shared("opcode hooks", list[Any])

    def observe(frame: Any) -> None:
        if (kind := type(frame)) not in tables:
            tables[kind] = list(frame.dispatch_table)
            for hook in added:
                _wrap_opcodes(tables[kind], *hook)
        patches.OPCODES.set(frame, tables[kind])

    if not added:
        _for_each_frame(trace, observe)
    added.append((opnames, around))
    for table in tables.values():
        _wrap_opcodes(table, opnames, around)


def _wrap_opcodes(table: list[Any], opnames: Collection[str], around: Callable[..., None]) -> None:
    for opcode in (dis.opmap[name] for name in opnames if dis.opmap[name] < len(table)):
        table[opcode] = functools.partial(around, table[opcode])


def when_inlining_breaks(trace: Trace, react: Callable[[types.CodeType], None]) -> None:
    """Shows `react` each function that a graph break ends. It may start the trace again."""

    def leave_frame(pop: Callable[[], Any]) -> Any:
        frame, error = pop(), sys.exc_info()[1]
        if frame.parent is not None and isinstance(error, exc.Unsupported | exc.UserError):
            react(frame.f_code)
        return frame

    patches.LEAVE_FRAME.wrap(trace.output, leave_frame)


def before_graph_ends(trace: Trace, run: Callable[[], None]) -> None:
    """Unlike a finalizer, it also runs if the graph is empty."""

    def end_graph(end: Any, *args: Any, **kwargs: Any) -> Any:
        run()
        return end(*args, **kwargs)

    patches.END_GRAPH.wrap(trace.output, end_graph)


def replace_calls(
    trace: Trace, replace: Callable[[Trace, Value, list[Value], dict[str, Value]], Value | None]
) -> None:
    """Offers each call that a frame makes to `replace`, and on None to those added earlier."""
    added = trace.shared("call hooks", list[Any])

    def call_function(frame: Any, call: Any, function: Value, args: Any, kwargs: Any) -> None:
        at = Trace(frame, is_site=False)
        for hook in added[::-1]:
            if (result := hook(at, function, args, kwargs)) is not None:
                return frame.push(result)  # type: ignore[no-any-return]
        call(function, args, kwargs)

    if not added:
        _for_each_frame(trace, lambda f: patches.CALL.wrap(f, functools.partial(call_function, f)))
    added.append(replace)


def keep_writes_to_scalars(trace: Trace) -> None:
    """Dynamo deletes an in-place write to a 0-d float64 input, if nothing uses its result.

    It takes that node for the input itself. A repair must not bring a write under that fault.
    """

    def remove_only_inputs(remove: Callable[[], None]) -> None:
        calls = (node for node in trace.output.graph.nodes if node.op != "placeholder")
        hidden = {
            node: node.meta.pop("example_value") for node in calls if "example_value" in node.meta
        }
        try:
            remove()
        finally:
            for node, example in hidden.items():
                node.meta["example_value"] = example

    if trace.is_first("writes to scalars"):
        patches.REMOVE_FLOAT_INPUTS.wrap(trace.output, remove_only_inputs)


def give_out_floats_despite_modes(trace: Trace) -> None:
    """Under a torch function mode, as of `set_default_device`, Dynamo gives None for a float.

    It traces the mode's call to make a tensor of the float, after it has stopped tracing.
    """
    as_tensor = patches.FLOAT_OUTPUT.current

    def without_modes(number: Any, tx: Any, *args: Any) -> Any:
        state = tx.symbolic_torch_function_state
        was_enabled, state.torch_function_mode_enabled = state.torch_function_mode_enabled, False
        try:
            return as_tensor(number, tx, *args)
        finally:
            state.torch_function_mode_enabled = was_enabled

    def end_graph(end: Any, *args: Any, **kwargs: Any) -> Any:
        with patches.FLOAT_OUTPUT.replaced(without_modes):
            return end(*args, **kwargs)

    patches.END_GRAPH.wrap(trace.output, end_graph)


def break_graph(reason: str) -> NoReturn:
    exc.unimplemented(
        gb_type="transpile kept a graph break", context="", explanation=reason, hints=[]
    )


def can_call_after_graph(trace: Trace) -> bool:
    return not (surroundings.is_exporting(trace) or torch._dynamo.config.nested_graph_breaks)


def call_after_graph(trace: Trace, function: Value, owner: Value, *args: Value) -> None:
    """The call comes before the stores that Dynamo itself makes after the graph.

    It is dropped if `owner` was made in this trace, and does not outlive it.
    """
    output, calls = trace.output, trace.output.root_tx.debug_locals
    calls.append((function, [owner, *args]))
    owners = trace.shared("new owners", list[Value])
    owners += [owner] * values.is_new_object(owner)

    def end_suffix(generate: Any, *given: Any, **named: Any) -> Any:
        live = set(output.side_effects.id_to_variable.values())
        dead = {one for one in owners if one not in live}
        calls[:] = [call for call in calls if dead.isdisjoint(call[1][:1])]
        return generate(*given, **named)

    if trace.is_first("calls after the graph"):
        patches.AFTER_GRAPH.wrap(output, end_suffix)


def watch_attributes(trace: Trace, on_read: Callable[[Value, str], None]) -> None:
    """Reports each look at an attribute that has no store waiting."""

    def has_pending(ask: Any, owner: Value, name: str, *args: Any, **kwargs: Any) -> bool:
        if waiting_store(trace, owner, name) is None:
            on_read(owner, name)
        return ask(owner, name, *args, **kwargs)  # type: ignore[no-any-return]

    def watched(effects: Any) -> Any:
        patches.READ.wrap(effects, has_pending)
        patches.COPY_EFFECTS.wrap(effects, lambda clone: watched(clone()))
        return effects

    watched(trace.output.side_effects)


def waiting_store(trace: Trace, owner: Value, name: str) -> Value | None:
    """The value that Dynamo is going to store after the graph."""
    return trace.output.side_effects.store_attr_mutations.get(owner, {}).get(name)


def cancel_waiting_store(trace: Trace, owner: Value, name: str) -> None:
    effects = trace.output.side_effects
    del effects.store_attr_mutations[owner][name]
    releases.store_kinds(effects).get(owner, {}).pop(name, None)
