"""The context of a site: its frames and blocks, and the changes of state before it."""

from __future__ import annotations

import contextlib
import itertools
import re
import sys
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch._dynamo import variables
from torch._dynamo.resume_execution import ContinueExecutionCache
from torch._dynamo.source import LocalCellSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables.base import AttributeMutationNew, ValueMutationNew
from torch._dynamo.variables.ctx_manager import CatchWarningsCtxManagerVariable
from torch._higher_order_ops.utils import _in_hop_compile

from transpile.runtime._private import exports, nodes, releases, values
from transpile.runtime._private.frames import (
    RUNTIME_FOLDER,
    Place,
    handler_kind,
    is_compiler_file,
    stack_from,
)
from transpile.runtime._private.trace import Trace
from transpile.runtime._private.values import Value

_PLUMBING = ("contextlib", "torch._")
_ENDS_WITH_BLOCKS = re.compile(
    r"(PRE)?CALL(_FUNCTION)?|DUP_TOP|JUMP_FORWARD|LOAD_CONST|NOP|POP_(BLOCK|TOP)|RESUME"
)
"""With nothing but constants loaded, a call can only be that of an `__exit__`."""
_MODULES = (variables.UnspecializedNNModuleVariable, variables.UnspecializedBuiltinNNModuleVariable)


def stack(trace: Trace) -> list[Place]:
    """The frames that are being traced, innermost first."""
    return [
        Place(tx.f_code.co_filename, tx.lineno, tx.f_code.co_name, tx.f_globals)
        for tx in trace.frames()
    ]


def site(trace: Trace) -> Place:
    """Where rewritten code calls the runtime."""
    # A site that is traced alone has its caller on the real stack, behind Dynamo's own frames.
    running = stack_from(sys._getframe())
    outside = (p for p in running if not str(p.globals.get("__name__")).startswith(_PLUMBING))
    traced = (place for place in stack(trace) if not is_compiler_file(place.filename))
    places = itertools.chain(traced, outside)
    return next(place for place in places if not place.filename.startswith(RUNTIME_FOLDER))


def is_running(trace: Trace, function: Value) -> bool:
    return any(tx.f_code is values.code_of(function) for tx in trace.frames())


def as_written(code: types.CodeType) -> types.CodeType:
    """For a resume function, the code of the function that it continues."""
    resumed = ContinueExecutionCache.generated_code_metadata.get(code)
    return resumed.code if resumed else code


def inlined_functions(trace: Trace) -> list[types.FunctionType]:
    """Those from before the trace that it is inside."""
    called = (getattr(tx, "funcvar", None) for tx in trace.frames())
    return list(filter(None, (values.python_function(one) for one in called if one is not None)))


def root_code(trace: Trace) -> types.CodeType:
    return as_written(trace.output.root_tx.f_code)


def is_resumed(trace: Trace) -> bool:
    return root_code(trace) is not trace.output.root_tx.f_code


def grad_enabled_at_entry(trace: Trace) -> bool:
    return bool(trace.output.tracing_context.global_context.global_state["grad_enabled"][1])


def is_inside_arm(trace: Trace) -> bool:
    return "store_attr" in vars(trace.output.side_effects)


def caller(trace: Trace) -> Any:
    """The frame in which rewritten code calls the runtime."""
    outside = (tx for tx in trace.frames() if not tx.f_code.co_filename.startswith(RUNTIME_FOLDER))
    return next(outside, trace.output.root_tx)


def loop_of(trace: Trace) -> object:
    """The same for each iteration of the loop around the site, and new for its next run."""
    frame = caller(trace)
    iterators = [value for value in frame.stack if hasattr(values.type_of(value), "__next__")]
    return frame, frame.instruction_pointer, *iterators


def nodes_of_subgraph(trace: Trace, node: torch.fx.Node) -> list[torch.fx.Node]:
    """For a node that fetches the body of a higher-order operator."""
    body = trace.output.nn_modules.get(node.target) if node.op == "get_attr" else None
    return list(body.graph.nodes) if isinstance(body, torch.fx.GraphModule) else []


def is_exporting(trace: Trace) -> bool:
    return bool(trace.tx.export) or is_traced_alone(trace)


def is_traced_alone(trace: Trace) -> bool:
    """Whether Dynamo sees only a piece of a model that non-strict export is running."""
    return not trace.tx.export and _in_hop_compile() and torch.compiler.is_exporting()


def is_exported_unknown(value: Value) -> bool:
    """Whether this is an export, and `value` a number that torch itself has read from data."""
    if not values.is_symbol(value):
        return False
    trace = Trace(InstructionTranslator.current_tx(), is_site=False)
    return is_exporting(trace) and exports.is_unknown_number(values.example(value))


def outlives_export(trace: Trace, owner: Value) -> bool:
    """Whether `owner` may hold state from one call of the model to the next."""
    if owner.source is None or not is_traced_alone(trace):
        return owner.source is not None
    origin, kind = owner.source.guard_source, values.type_of(owner) or object
    return bool(
        issubclass(kind, torch.nn.Module)
        or origin.is_unspecialized_nn_module()
        or not origin.is_local()
    )


def break_is_fatal(trace: Trace) -> bool:
    return bool(trace.output.root_tx.one_graph or trace.tx.error_on_graph_break)


def is_complete(trace: Trace) -> bool:
    """Whether Dynamo has reached the end of the graph, and is collecting its outputs."""
    return bool(trace.output.should_exit)


def ends_in_break(trace: Trace) -> bool:
    """For a complete graph: whether its frame goes on after it."""
    return bool(trace.output.compile_subgraph_reason.graph_break)


def is_in_transform(trace: Trace) -> bool:
    """Whether this is inside `vmap`, `torch.cond`, checkpointing or the like."""
    return trace.output.current_tracer.parent is not None or is_in_function_transform()


def is_in_function_transform() -> bool:
    return torch._C._functorch.peek_interpreter_stack() is not None


def has_entered_inference_mode(trace: Trace) -> bool:
    return any(nodes.name_of(node) == "_enter_inference_mode" for node in trace.output.graph.nodes)


def is_inside_foreign_with(trace: Trace) -> bool:
    """Whether a context manager is active whose effect the graph does not carry."""
    return any(
        isinstance(manager, CatchWarningsCtxManagerVariable)
        or not (isinstance(manager, variables.ContextWrappingVariable) or _is_idle(trace, manager))
        for tx in trace.frames()
        for manager in _managers(tx)
    )


def _managers(tx: Any) -> list[Value]:
    blocks = (block.with_context for block in tx.block_stack if block.with_context is not None)
    return [*tx.active_generic_context_managers, *blocks]


def _is_idle(trace: Trace, manager: Value) -> bool:
    """Whether it is a `contextmanager` that, on this path, only returns after its `yield`."""
    if values.class_of_instance(manager) is not contextlib._GeneratorContextManager:
        return False
    generator = trace.output.side_effects.store_attr_mutations.get(manager, {}).get("gen")
    if generator is None or not values.is_generator(generator):
        return False
    tx = generator.inline_tracer
    at = tx.instruction_pointer
    while at is not None and _ENDS_WITH_BLOCKS.fullmatch((step := tx.instructions[at]).opname):
        at = tx.indexof[step.target] if step.target else at + 1
    is_over = at is not None and tx.instructions[at].opname in ("RETURN_CONST", "RETURN_VALUE")
    return is_over and not any(handlers(tx)) and all(_is_idle(trace, m) for m in _managers(tx))


def may_be_suppressed(trace: Trace) -> bool:
    """Whether a context manager around the site is of the kind that swallows exceptions."""
    managers = [manager for tx in trace.frames() for manager in tx.active_generic_context_managers]
    return any(values.type_of(manager) is contextlib.suppress for manager in managers)


def is_inside_try(trace: Trace) -> bool:
    return any(any(handlers(tx)) for tx in trace.frames())


def is_inside_except(trace: Trace) -> bool:
    """Whether a `try` around the site could stop an exception, and does not only clean up."""
    return any("except" in handlers(tx) for tx in trace.frames())


def handlers(tx: Any, instruction: Any = None) -> Iterator[str]:
    if sys.version_info < (3, 11):
        yield from ("except" for block in tx.block_stack if block.with_context is None)
        return
    # Each handler lies in the range of the next one out. `with` blocks have handlers too.
    entry, seen = (instruction or tx.current_instruction).exn_tab_entry, set()
    while entry and id(entry.target) not in seen:
        seen.add(id(entry.target))
        opnames = [
            instruction.opname for instruction in tx.instructions[tx.indexof[entry.target] :]
        ]
        if (kind := handler_kind(opnames)) and kind != "with":
            yield kind
        entry = entry.target.exn_tab_entry


def draws_in_python(trace: Trace) -> bool:
    """Dynamo makes the calls of Python's `random` ahead of the graph."""
    return bool(trace.output.random_calls)


def changes_operators(trace: Trace) -> bool:
    """Whether autocast or a torch function mode is on."""
    has_mode = trace.tx.symbolic_torch_function_state.mode_stack
    return bool(has_mode) or torch._C._is_any_autocast_enabled()


def autocast_at_entry(trace: Trace) -> dict[str, torch.dtype]:
    state = trace.output.tracing_context.global_context.global_state
    names = {"cpu": ("autocast_cpu_enabled", "autocast_cpu_dtype")}
    names["cuda"] = "autocast_enabled", "autocast_gpu_dtype"
    return {device: state[dtype][1] for device, (on, dtype) in names.items() if state[on][1]}


def loop_iterators_are_private(trace: Trace) -> bool:
    """Whether nothing could tell that the loops around the site have taken further items."""
    held: list[Value] = []
    for tx in trace.frames():
        releases.visit(held.append, list(tx.symbolic_locals.values()), trace.output.side_effects)

    def is_private(value: Value) -> bool:
        if isinstance(value, variables.LocalGeneratorObjectVariable):
            inner = value.inline_tracer
            is_builtin = is_compiler_file(inner.f_code.co_filename)  # such as `enumerate`
            parts = [*inner.stack, *inner.symbolic_locals.values()] if is_builtin else None
        elif isinstance(value, variables.ZipVariable):
            parts = releases.zipped(value)
        elif isinstance(value, releases.SEQUENCE_ITERATORS):
            parts = []
        else:
            return not hasattr(values.type_of(value), "__next__") and not isinstance(
                value, variables.IteratorVariable
            )
        is_shared = value.source is not None or any(value is other for other in held)
        return parts is not None and not is_shared and all(map(is_private, parts))

    return all(map(is_private, caller(trace).stack))


def changed_objects(trace: Trace) -> list[Value]:
    """The Python objects that the graph so far changes, and that its caller can see."""
    return [value for value in touched_objects(trace) if not _is_restored(trace, value)]


def touched_objects(trace: Trace) -> list[Value]:
    """Like `changed_objects`, with those that are as they were again. It adds no guard."""
    effects = trace.output.side_effects

    def is_visible(value: Value) -> bool:
        if isinstance(value.source, LocalCellSource):  # a resumed frame inherits its own cells
            return value.source.local_name not in root_code(trace).co_cellvars
        return not isinstance(value.mutation_type, AttributeMutationNew | ValueMutationNew)

    return list(filter(effects.is_modified, filter(is_visible, effects.id_to_variable.values())))


def _is_restored(trace: Trace, owner: Value) -> bool:
    """As after `self.total += x`, or when a `finally` has put a flag back."""
    if type(owner) in (variables.ConstDictVariable, variables.SetVariable):
        before, after = values.entries_before_and_after(owner)
        is_set = isinstance(owner, variables.SetVariable)
        return (
            values.ABSENT not in after
            and list(before) == list(after)
            and all(is_set or values.is_same_object(after[key], before[key]) for key in after)
        )
    is_plain = type(owner) in (variables.UserDefinedObjectVariable, *_MODULES)
    fields = getattr(owner.value, "__dict__", {}) if is_plain else {}
    stores = trace.output.side_effects.store_attr_mutations.get(owner, {})
    return bool(stores) and all(
        name in fields and trace.stands_for(new, fields[name]) for name, new in stores.items()
    )


def calls_after_graph(trace: Trace) -> bool:
    return bool(trace.output.root_tx.debug_locals)


def stored_tensors(trace: Trace) -> list[torch.fx.Node]:
    """The tensors that the graph leaves in objects from before it."""
    effects, found = trace.output.side_effects, []

    def note(value: Value) -> None:
        if type(value) is variables.TensorVariable:
            found.append(values.node_of(value))

    for owner in changed_objects(trace):
        contents = effects.store_attr_mutations.get(owner) or getattr(owner, "items", ())
        variables.VariableTracker.visit(note, contents)
    return found


def is_indexing(trace: Trace) -> bool:
    """Whether Dynamo is at the subscript of `x[i]`."""
    instruction = trace.output.current_tx.current_instruction
    return bool(instruction.opname in ("BINARY_SUBSCR", "STORE_SUBSCR"))
