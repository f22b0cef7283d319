"""Where a site stands: in which frames and blocks, and after which changes of state."""

from __future__ import annotations

import sys
import types
from typing import Any

import torch
from torch._dynamo import variables
from torch._dynamo.resume_execution import ContinueExecutionCache
from torch._dynamo.source import LocalCellSource
from torch._dynamo.variables.base import AttributeMutationNew, ValueMutationNew
from torch._dynamo.variables.ctx_manager import CatchWarningsCtxManagerVariable
from torch._guards import CompileContext

from transpile.runtime._private import values
from transpile.runtime._private.frames import RUNTIME_FOLDER, Place
from transpile.runtime._private.trace import Trace
from transpile.runtime._private.values import Value


def stack(trace: Trace) -> list[Place]:
    """The frames that are being traced, innermost first."""
    return [
        Place(tx.f_code.co_filename, tx.lineno, tx.f_code.co_name, tx.f_globals)
        for tx in trace.frames()
    ]


def site(trace: Trace) -> Place:
    """Where rewritten code calls the runtime."""
    return next(place for place in stack(trace) if not place.filename.startswith(RUNTIME_FOLDER))


def is_running(trace: Trace, function: Value) -> bool:
    return any(tx.f_code is values.code_of(function) for tx in trace.frames())


def root_code(trace: Trace) -> types.CodeType:
    """The function being compiled, even if this graph resumes it after a break."""
    code: types.CodeType = trace.output.root_tx.f_code
    resumed = ContinueExecutionCache.generated_code_metadata.get(code)
    return resumed.code if resumed else code


def is_first_compilation(trace: Trace) -> bool:
    """Whether Dynamo has not compiled the function before, or has been reset since."""
    compile_id = CompileContext.current_compile_id()
    is_resumed = root_code(trace) is not trace.output.root_tx.f_code
    return not is_resumed and not (compile_id and compile_id.frame_compile_id)


def grad_enabled_at_entry(trace: Trace) -> bool:
    return bool(trace.output.tracing_context.global_context.global_state["grad_enabled"][1])


def is_exporting(trace: Trace) -> bool:
    return bool(trace.tx.export)


def break_is_fatal(trace: Trace) -> bool:
    return bool(trace.output.root_tx.one_graph or trace.tx.error_on_graph_break)


def ends_in_break(trace: Trace) -> bool:
    """For a complete graph: whether its frame goes on after it."""
    return bool(trace.output.compile_subgraph_reason.graph_break)


def is_in_transform(trace: Trace) -> bool:
    """Whether this is inside `vmap`, `torch.cond`, checkpointing or the like."""
    return trace.output.current_tracer.parent is not None or is_in_function_transform()


def is_in_function_transform() -> bool:
    return torch._C._functorch.peek_interpreter_stack() is not None


def is_inside_foreign_with(trace: Trace) -> bool:
    """Whether a context manager is active whose effect the graph does not carry."""
    managers = [block.with_context for tx in trace.frames() for block in tx.block_stack]
    return any(tx.active_generic_context_managers for tx in trace.frames()) or any(
        isinstance(manager, CatchWarningsCtxManagerVariable)
        or not isinstance(manager, variables.ContextWrappingVariable | None)
        for manager in managers
    )


def is_inside_try(trace: Trace) -> bool:
    return any(map(_is_inside_try, trace.frames()))


def _is_inside_try(tx: Any) -> bool:
    if sys.version_info < (3, 11):
        return any(block.with_context is None for block in tx.block_stack)
    # Each handler lies in the range of the next one out. `with` blocks have handlers too.
    entry, seen = tx.current_instruction.exn_tab_entry, set()
    while entry and id(entry.target) not in seen:
        seen.add(id(entry.target))
        index = tx.indexof[entry.target]
        opnames = [instruction.opname for instruction in tx.instructions[index : index + 2]]
        if opnames[0] == "PUSH_EXC_INFO" and opnames[1] != "WITH_EXCEPT_START":
            return True
        entry = entry.target.exn_tab_entry
    return False


def changed_objects(trace: Trace) -> list[Value]:
    """The Python objects that the graph so far changes, and that its caller can see."""

    def is_visible(value: Value) -> bool:
        if isinstance(value.source, LocalCellSource):  # a resumed frame inherits its own cells
            return value.source.local_name not in root_code(trace).co_cellvars
        return not isinstance(value.mutation_type, AttributeMutationNew | ValueMutationNew)

    effects = trace.output.side_effects
    return list(filter(effects.is_modified, filter(is_visible, effects.id_to_variable.values())))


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
