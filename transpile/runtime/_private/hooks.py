"""Hooks into what Dynamo traces after a site: its operations, calls, opcodes and stores.

Each hook sits on an object of one trace, so nothing outlives that trace or reaches another thread.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import operator
import re
import sys
import types
from collections.abc import Callable, Collection
from typing import Any, NoReturn

import torch
from torch._dynamo import exc, variables
from torch._dynamo.variables.lazy import LazySymNodeFormatString
from torch.fx import Proxy
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.fx.node import map_aggregate
from torch.nn.modules.lazy import LazyModuleMixin

from transpile.runtime._private import patches, releases, surroundings, terms, values
from transpile.runtime._private.terms import Operation
from transpile.runtime._private.trace import Trace
from transpile.runtime._private.values import Value

_MUTABLE = variables.ListVariable, variables.ConstDictVariable, variables.SetVariable
_TEST = re.compile(r"(POP_)?JUMP_(\w+_)?IF_(TRUE|FALSE)(_OR_POP)?|UNARY_NOT|TO_BOOL")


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
    """Each function in this list is shown the frames that Dynamo enters."""
    observers = trace.shared("frame observers", list[Callable[[Any], None]])

    def push_tx(push: Any, frame: Any) -> None:
        for observe in observers:
            observe(frame)
        push(frame)

    if trace.is_first("entering frames"):
        patches.ENTER_FRAME.wrap(trace.output, push_tx)
    return observers


def _for_each_frame(trace: Trace, observe: Callable[[Any], None]) -> None:
    """Those that are being traced, and later ones."""
    for frame in trace.frames():
        observe(frame)
    frame_observers(trace).append(observe)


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
        kind = values.type_of(function.realize()) or object
        if issubclass(kind, LazyModuleMixin) and hasattr(function.value, "_initialize_hook"):
            react(at)

    replace_calls(trace, check)


def watch_reads(trace: Trace, names: Collection[str], on_read: Callable[[Value], None]) -> None:
    """Shows `on_read` the owner of each attribute with one of these names that is loaded."""

    def look(frame: Any, instruction: Any) -> None:
        if instruction.argval in names:
            on_read(frame.stack[-1].realize())

    _before_opcode(trace, "LOAD_ATTR", look)


def rewrite_operands(
    trace: Trace, opname: str, rewrite: Callable[[list[Value]], list[Value]]
) -> None:
    """For the comparisons that Dynamo settles without adding an operation."""

    def run(frame: Any, instruction: Any) -> None:
        frame.push_many(rewrite(frame.popn(2)))

    _before_opcode(trace, opname, run)


def _before_opcode(trace: Trace, opname: str, run: Callable[[Any, Any], None]) -> None:
    def first(handle: Any, frame: Any, instruction: Any) -> None:
        run(frame, instruction)
        handle(frame, instruction)

    _around_opcodes(trace, [opname], first)


def _around_opcodes(trace: Trace, opnames: Collection[str], around: Callable[..., None]) -> None:
    def observe(frame: Any) -> None:
        table = list(frame.dispatch_table)
        for opcode in (dis.opmap[name] for name in opnames if dis.opmap[name] < len(table)):
            table[opcode] = functools.partial(around, table[opcode])
        patches.OPCODES.set(frame, table)

    _for_each_frame(trace, observe)


def replace_truths(trace: Trace, replace: Callable[[Trace, Value], Value | None]) -> None:
    """Offers `replace` each value in the graph whose truth a frame asks for. None leaves it."""

    def test(handle: Any, frame: Any, instruction: Any) -> None:
        value, truth = frame.stack[-1].realize(), None
        if isinstance(
            value, variables.TensorVariable | variables.SymNodeVariable
        ) and not _is_plain_assert(frame):
            at = Trace(frame, is_site=False)
            at.loses_frame = instruction.opname == "UNARY_NOT"
            truth = replace(at, value)
        depth = len(frame.stack)
        frame.stack[-1] = truth or value
        handle(frame, instruction)
        if truth and instruction.opname.endswith("OR_POP") and len(frame.stack) == depth:
            frame.stack[-1] = value

    _around_opcodes(trace, list(filter(_TEST.fullmatch, dis.opmap)), test)


def replace_items(trace: Trace, replace: Callable[[Trace, Value], Value | None]) -> None:
    """Offers `replace` each tensor in two lists or tuples that are compared."""

    def with_items(value: Value) -> Value:
        if type(value) not in (variables.ListVariable, variables.TupleVariable):
            return value
        at = Trace(trace.output.current_tx, is_site=False)
        items = [(values.is_made_tensor(one) and replace(at, one)) or one for one in value.items]
        is_same = all(map(operator.is_, items, value.items))
        return value if is_same else at.call(values.type_of(value), values.tuple_of(items))

    def compared(pair: list[Value]) -> list[Value]:
        are_sequences = all(issubclass(type(one), variables.BaseListVariable) for one in pair)
        return list(map(with_items, pair)) if are_sequences else pair

    rewrite_operands(trace, "COMPARE_OP", compared)


def _is_plain_assert(frame: Any) -> bool:
    """Dynamo takes one with no message, or a constant one, into the graph."""
    following = frame.instructions[frame.instruction_pointer :][:4]
    names = [one.opname for one in following if one.opname not in ("NOT_TAKEN", "PRECALL")]
    return frame.current_instruction.opname.endswith("IF_TRUE") and (
        names[:1] in (["LOAD_ASSERTION_ERROR"], ["LOAD_COMMON_CONSTANT"])
        and (names[1] == "RAISE_VARARGS" or names[1:3] == ["LOAD_CONST", "CALL"])
    )


def replace_methods(trace: Trace, replace: Callable[[Trace, Value, str], Value | None]) -> None:
    """Offers `replace` each `item` and `tolist`, through which Dynamo makes all conversions."""

    def offering(patch: patches.Patch) -> Callable[..., Value]:
        method, name = patch.current, patch.attribute.removeprefix("method_")

        def offer(tensor: Value, tx: Any, *args: Any, **kwargs: Any) -> Value:
            is_ours = tx.output is trace.output and not (args or kwargs or tx.output.should_exit)
            made = replace(Trace(tx, is_site=False), tensor, name) if is_ours else None
            return made or method(tensor, tx, *args, **kwargs)

        return offer

    stack = contextlib.ExitStack()
    for patch in patches.TENSOR_READS:
        stack.enter_context(patch.replaced(offering(patch)))
    trace.output.add_cleanup_hook(stack.close)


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
    """Offers `replace` each call that a frame makes. Where that gives None, the call is made."""

    def call_function(frame: Any, call: Any, function: Value, args: Any, kwargs: Any) -> None:
        if (result := replace(Trace(frame, is_site=False), function, args, kwargs)) is None:
            call(function, args, kwargs)
        else:
            frame.push(result)

    _for_each_frame(trace, lambda tx: patches.CALL.wrap(tx, functools.partial(call_function, tx)))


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


class _PendingText(variables.StringFormatVariable):
    def hash_impl(self, tx: Any) -> NoReturn:
        """Dynamo would hash it by identity, so that no lookup would find an equal key."""
        break_graph("text that is made from a value in the graph is used as a key")


def watch_formatting(trace: Trace) -> None:
    """Dynamo formats a number from a tensor only after the graph, which some code could tell."""
    create = patches.FORMAT.current

    def checked(template: str, args: list[Value], kwargs: dict[str, Value]) -> Value:
        text, inside = create(template, args, kwargs), list[Value]()
        if not isinstance(text, variables.StringFormatVariable):
            return text
        parts = [part for part in (*args, *kwargs.values()) if not values.is_made_symbol(part)]
        variables.VariableTracker.visit(inside.append, parts)
        symbols = [value.sym_num for value in inside if values.is_made_symbol(value)]
        may_change = any(type(value) in _MUTABLE for value in inside)
        if has_free_unbacked_symbols(symbols) or (symbols and may_change):
            break_graph(
                "a container of numbers from a tensor becomes text, and may change afterwards"
            )
        return _PendingText(template, text.sym_args, text.sym_kwargs)

    if trace.is_first("formatting"):
        stack = contextlib.ExitStack()
        stack.enter_context(patches.FORMAT.replaced(staticmethod(checked)))
        trace.output.add_cleanup_hook(stack.close)


def watch_text_of_symbols(trace: Trace) -> None:
    """Dynamo breaks at `str` of a SymInt, and specializes on one in an f-string.

    The first is a key, as of a `ModuleList`, and is worth a guard. A sentence can wait.
    """

    def as_key(at: Trace, function: Value, args: list[Value], _: object) -> Value | None:
        is_int = len(args) == 1 and values.is_made_symbol(args[0]) and _is_backed_int(args[0])
        if is_int and values.builtin_among(function, (str,)):
            return values.constant(str(args[0].evaluate_expr(at.output)))
        return None

    def delayed(part: Value) -> Value:
        is_waiting = type(part) is variables.LazyVariableTracker and not part.is_realized()
        text = part.peek_value() if is_waiting else None
        if isinstance(text, LazySymNodeFormatString) and _is_backed_int(text.sym_node_var):
            return _PendingText(text.fmt_var.value, [text.sym_node_var], {})
        return part

    def build_string(frame: Any, instruction: Any) -> None:
        parts = frame.popn(instruction.arg)
        words = (part.value for part in parts if type(part) is variables.ConstantVariable)
        frame.push_many(list(map(delayed, parts)) if any(" " in w for w in words) else parts)

    if trace.is_first("text of symbols"):
        watch_formatting(trace)
        replace_calls(trace, as_key)
        _before_opcode(trace, "BUILD_STRING", build_string)


def _is_backed_int(symbol: Value) -> bool:
    return isinstance(symbol.sym_num, torch.SymInt) and symbol.sym_num.node.has_hint()


def break_graph(reason: str) -> NoReturn:
    exc.unimplemented(
        gb_type="transpile kept a graph break", context="", explanation=reason, hints=[]
    )


def can_call_after_graph(trace: Trace) -> bool:
    return not (surroundings.is_exporting(trace) or torch._dynamo.config.nested_graph_breaks)


def call_after_graph(trace: Trace, function: Value, *args: Value) -> None:
    """The call comes before the stores that Dynamo itself makes after the graph."""
    trace.output.root_tx.debug_locals.append((function, list(args)))


def watch_attributes(trace: Trace, on_read: Callable[[Value, str], None]) -> None:
    """Reports each look at an attribute that has no store waiting."""

    def has_pending(ask: Any, owner: Value, name: str, *args: Any, **kwargs: Any) -> bool:
        if waiting_store(trace, owner, name) is None:
            on_read(owner, name)
        return ask(owner, name, *args, **kwargs)  # type: ignore[no-any-return]

    patches.READ.wrap(trace.output.side_effects, has_pending)


def waiting_store(trace: Trace, owner: Value, name: str) -> Value | None:
    """The value that Dynamo is going to store after the graph."""
    return trace.output.side_effects.store_attr_mutations.get(owner, {}).get(name)


def cancel_waiting_store(trace: Trace, owner: Value, name: str) -> None:
    effects = trace.output.side_effects
    del effects.store_attr_mutations[owner][name]
    releases.store_kinds(effects).get(owner, {}).pop(name, None)
