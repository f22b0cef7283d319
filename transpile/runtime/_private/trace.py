"""The trace in progress, as seen from one site."""

from __future__ import annotations

import contextlib
import logging
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn, TypeVar

import torch
from torch._dynamo import exc, variables
from torch._dynamo.bytecode_transformation import create_instruction
from torch._dynamo.comptime import ComptimeContext, comptime
from torch._dynamo.resume_execution import ContinueExecutionCache
from torch._dynamo.source import LocalCellSource
from torch._dynamo.utils import ExactWeakKeyDictionary, unpack_iterable
from torch._dynamo.variables.base import AttributeMutationNew, ValueMutationNew
from torch._dynamo.variables.builder import SourcelessBuilder, wrap_fx_proxy
from torch._dynamo.variables.ctx_manager import CatchWarningsCtxManagerVariable
from torch._guards import CompileContext

from transpile.runtime._private import nodes, values
from transpile.runtime._private.frames import Place
from transpile.runtime._private.values import Value
from transpile.runtime._refusal import FrameRefusal, LastingRefusal, Refusal

__all__ = ["Trace", "comptime", "while_tracing"]

_T = TypeVar("_T")
_logger = logging.getLogger("transpile.runtime")
_lasting_refusals = ExactWeakKeyDictionary()


def while_tracing(handler: Callable[[Trace], Value | None]) -> Callable[[ComptimeContext], None]:
    """Prepares `handler` for `comptime`. Whatever goes wrong in it becomes a graph break.

    Dynamo answers a break by tracing the frame afresh, so a handler never has to undo anything.
    """

    def run(context: ComptimeContext) -> None:
        trace = Trace(context._i_will_not_complain_if_bc_breaks_InstructionTranslator())
        try:
            result = handler(trace)
        except exc.RestartAnalysis:
            raise
        except Exception as error:
            trace._break_graph(error)
        if result is not None:
            trace._tx.symbolic_locals["done"] = values.tuple_of([result])

    return run


class Trace:
    def __init__(self, tx: Any) -> None:
        self._tx, self._output = tx, tx.output
        sites = self.shared("sites", list[None])
        sites.append(None)
        self.ordinal = len(sites)
        """Tells this site from the others in the graph. The same each time the frame is traced."""
        arm = tx.symbolic_locals.get("then")
        self._arm_code = values.code_of(arm) if arm is not None else None

    # The frame of the entry point

    def argument(self, name: str) -> Value:
        return self._tx.symbolic_locals[name].realize()

    def call(self, function: Value, *args: Value) -> Value:
        """Traces a call. `function` may also be a builtin or a class."""
        if not isinstance(function, variables.VariableTracker):
            function = SourcelessBuilder.create(self._tx, function)
        return function.call_function(self._tx, list(args), {}).realize()

    def items(self, container: Value) -> list[Value]:
        return [item.realize() for item in unpack_iterable(self._tx, container)]

    def entries(self, mapping: Value) -> list[tuple[Value, Value]]:
        pairs = self.items(mapping.call_method(self._tx, "items", [], {}))
        return [(key, value) for key, value in map(self.items, pairs)]

    def attribute(self, owner: Value, name: str) -> Value:
        return self.call(getattr, owner, values.constant(name))

    def cell_contents(self, cell: Value) -> Value:
        return self._output.side_effects.load_cell(cell).realize()

    def global_variable(self, scope: dict[str, Any], name: str) -> Value:
        frame = next((tx for tx in self._frames() if tx.f_globals is scope), None)
        if frame is None:
            raise Refusal(f"`{name}` belongs to a module that is not being traced")
        frame._load_global(create_instruction("LOAD_GLOBAL", argval=name))
        return frame.pop().realize()

    # The graph

    @property
    def graph(self) -> torch.fx.Graph:
        return self._output.current_tracer.graph  # type: ignore[no-any-return]

    def emit(self, function: Callable[..., Any] | str, *args: object, **kwargs: object) -> Value:
        """Appends a call of a function, or of a method by name, to the graph."""

        def as_proxy(argument: Any) -> Any:
            is_traced = isinstance(argument, variables.VariableTracker)
            return argument.as_proxy() if is_traced else argument

        kind = "call_method" if isinstance(function, str) else "call_function"
        proxies = torch.fx.node.map_aggregate(args, as_proxy)  # type: ignore[type-var]
        proxy = self._output.create_proxy(kind, function, proxies, kwargs)
        return wrap_fx_proxy(self._tx, proxy) if function is not nodes.ASSERT_ASYNC else None

    @contextlib.contextmanager
    def gradients_on(self) -> Iterator[None]:
        """For use where they are off."""
        nodes.add(self.graph, nodes.SET_GRAD_ENABLED, True)
        with torch.enable_grad():
            yield
        nodes.add(self.graph, nodes.SET_GRAD_ENABLED, False)

    def shared(self, name: str, make: Callable[[], _T]) -> _T:
        """State that the sites of one graph share. It lives and dies with that graph."""
        state = vars(self._output).setdefault("_transpile", {})
        return state[name] if name in state else state.setdefault(name, make())  # type: ignore[no-any-return]

    def when_complete(self, finish: Callable[[torch.fx.GraphModule], None]) -> None:
        """Runs `finish` on the whole graph. If that refuses, so does this site, in a new trace."""

        def run(module: torch.fx.GraphModule) -> None:
            try:
                finish(module)
            except Exception as error:
                # The bare reason holds no traceback, and so none of the trace.
                refusal = type(error) if isinstance(error, Refusal) else Refusal
                self._late_refusals()[self.ordinal] = refusal, _reason(error)
                if isinstance(error, LastingRefusal) and self._arm_code:
                    _lasting_refusals[self._arm_code] = refusal, _reason(error)
                raise exc.RestartAnalysis(restart_reason=f"transpile: {error}") from None

        self._output.add_graph_finalizer(run)

    def refuse_if_tracing_fails(self, reason: str) -> None:
        """Takes this site back if later code raises on fake tensors, which is fatal to Dynamo."""
        output, refusals, ordinal = self._output, self._late_refusals(), self.ordinal
        sites = self.shared("fallible", dict[int, tuple[type[Refusal], str]])
        sites[ordinal] = Refusal, reason

        def leave_frame() -> Any:
            frame = type(output).pop_tx(output)
            if frame.parent is None and isinstance(sys.exc_info()[1], exc.TorchRuntimeError):
                refusals.update(sites)
                raise exc.RestartAnalysis(restart_reason=f"transpile: {reason}") from None
            return frame

        output.pop_tx = leave_frame

    @property
    def ends_in_break(self) -> bool:
        """For a complete graph: whether its frame goes on after it."""
        return bool(self._output.compile_subgraph_reason.graph_break)

    def stored_tensors(self) -> list[torch.fx.Node]:
        """The tensors that the graph leaves in objects from before it."""
        effects, found = self._output.side_effects, []

        def note(value: Value) -> None:
            if type(value) is variables.TensorVariable:
                found.append(values.node_of(value))

        for owner in self._changed_objects():
            contents = effects.store_attr_mutations.get(owner) or getattr(owner, "items", ())
            variables.VariableTracker.visit(note, contents)
        return found

    # The surroundings of the site

    def stack(self) -> list[Place]:
        """The frames that are being traced, innermost first."""
        return [
            Place(tx.f_code.co_filename, tx.lineno, tx.f_code.co_name, tx.f_globals)
            for tx in self._frames()
        ]

    @property
    def root_code(self) -> types.CodeType:
        """The function being compiled, even if this graph resumes it after a break."""
        code: types.CodeType = self._output.root_tx.f_code
        resumed = ContinueExecutionCache.generated_code_metadata.get(code)
        return resumed.code if resumed else code

    @property
    def is_first_compilation(self) -> bool:
        """Whether Dynamo has not compiled the function before, or has been reset since."""
        compile_id = CompileContext.current_compile_id()
        is_resumed = self.root_code is not self._output.root_tx.f_code
        return not is_resumed and not (compile_id and compile_id.frame_compile_id)

    @property
    def grad_enabled_at_entry(self) -> bool:
        return bool(self._output.tracing_context.global_context.global_state["grad_enabled"][1])

    @property
    def is_exporting(self) -> bool:
        return bool(self._tx.export)

    @property
    def is_in_transform(self) -> bool:
        """Whether this is inside `vmap`, `torch.cond`, checkpointing or the like."""
        is_nested = self._output.current_tracer.parent is not None
        return is_nested or torch._C._functorch.peek_interpreter_stack() is not None

    @property
    def break_is_fatal(self) -> bool:
        return bool(self._output.root_tx.one_graph or self._tx.error_on_graph_break)

    def is_running(self, function: Value) -> bool:
        return any(tx.f_code is values.code_of(function) for tx in self._frames())

    @property
    def is_inside_try(self) -> bool:
        return any(map(_is_inside_try, self._frames()))

    @property
    def is_inside_foreign_with(self) -> bool:
        """Whether a context manager is active whose effect the graph does not carry."""
        managers = [block.with_context for tx in self._frames() for block in tx.block_stack]
        return any(tx.active_generic_context_managers for tx in self._frames()) or any(
            isinstance(manager, CatchWarningsCtxManagerVariable)
            or not isinstance(manager, variables.ContextWrappingVariable | None)
            for manager in managers
        )

    @property
    def has_changed_objects(self) -> bool:
        """Whether the graph so far changes a Python object that its caller can see."""
        return bool(self._changed_objects())

    def _changed_objects(self) -> list[Value]:
        def is_visible(value: Value) -> bool:
            if isinstance(value.source, LocalCellSource):  # a resumed frame inherits its own cells
                return value.source.local_name not in self.root_code.co_cellvars
            return not isinstance(value.mutation_type, AttributeMutationNew | ValueMutationNew)

        effects = self._output.side_effects
        tracked = filter(is_visible, effects.id_to_variable.values())
        return list(filter(effects.is_modified, tracked))

    def _frames(self) -> Iterator[Any]:
        yield from reversed(self._output._current_tx)

    # Refusals

    def _late_refusals(self) -> dict[int, tuple[type[Refusal], str]]:
        # Dynamo keeps this log when it traces a frame again.
        return vars(self._tx.speculation_log).setdefault("_transpile", {})  # type: ignore[no-any-return]

    def recall_refusal(self) -> None:
        """Raises what an earlier trace found out after it had passed this site."""
        lasting = self._arm_code and _lasting_refusals.get(self._arm_code)
        if recalled := lasting or self._late_refusals().get(self.ordinal):
            raise recalled[0](recalled[1])

    def _break_graph(self, error: Exception) -> NoReturn:
        if isinstance(error, exc.Unsupported):
            error.remove_from_stats()  # one site, one break
        if isinstance(error, FrameRefusal):
            self._output.root_tx.should_compile_partial_graph = lambda: False
        reason, place = _reason(error), self.stack()[2]
        _logger.info("%s:%d keeps its graph break: %s", place.filename, place.line, reason)
        exc.unimplemented(
            gb_type="transpile kept a graph break",
            context=f"{place.filename}:{place.line}",
            explanation=reason,
            hints=[],
        )


def _reason(error: Exception) -> str:
    if isinstance(error, Refusal):
        return str(error)
    if isinstance(error, exc.Unsupported):
        detail = error.msg.partition("Explanation: ")[2] or error.msg
        return "it holds another graph break: " + detail.partition("\n")[0]
    if isinstance(error, exc.ObservedException | exc.TorchRuntimeError | IndexError):
        return "tracing it raises: " + (str(error).partition("\n")[0] or type(error).__name__)
    return f"it could not be traced ({type(error).__name__}: {error})"


def _is_inside_try(tx: Any) -> bool:
    if sys.version_info < (3, 11):
        return any(block.with_context is None for block in tx.block_stack)
    # Each handler lies in the range of the next one out. `with` blocks have handlers too.
    instructions: Sequence[Any] = tx.instructions
    entry, seen = tx.current_instruction.exn_tab_entry, set()
    while entry and id(entry.target) not in seen:
        seen.add(id(entry.target))
        following = instructions[tx.indexof[entry.target] :][:2]
        opnames = [instruction.opname for instruction in following]
        if opnames[0] == "PUSH_EXC_INFO" and opnames[1] != "WITH_EXCEPT_START":
            return True
        entry = entry.target.exn_tab_entry
    return False
