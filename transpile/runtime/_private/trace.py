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
from torch._dynamo.utils import unpack_iterable
from torch._dynamo.variables.base import AttributeMutationNew, ValueMutationNew
from torch._dynamo.variables.builder import SourcelessBuilder, wrap_fx_proxy
from torch._dynamo.variables.ctx_manager import CatchWarningsCtxManagerVariable
from torch._guards import CompileContext

from transpile.runtime._private import nodes, values
from transpile.runtime._private.frames import Place
from transpile.runtime._private.values import Value
from transpile.runtime._refusal import Refusal

__all__ = ["Trace", "comptime", "while_tracing"]

_T = TypeVar("_T")
_logger = logging.getLogger("transpile.runtime")


def while_tracing(handler: Callable[[Trace], Value | None]) -> Callable[[ComptimeContext], None]:
    """Prepares `handler` for `comptime`. Whatever goes wrong in it becomes a graph break.

    Dynamo answers a break by tracing the frame afresh, so a handler never has to undo anything.
    """

    def run(context: ComptimeContext) -> None:
        trace = Trace(context._i_will_not_complain_if_bc_breaks_InstructionTranslator())
        try:
            trace._recall_refusal()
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

    def when_complete(self, finish: Callable[[torch.fx.Graph], None]) -> None:
        """Runs `finish` on the whole graph. If that refuses, so does this site, in a new trace."""

        def run(module: torch.fx.GraphModule) -> None:
            try:
                finish(module.graph)
            except Exception as error:
                self._late_refusals()[self.ordinal] = _reason(error)
                raise exc.RestartAnalysis(restart_reason=f"transpile: {error}") from None
            module.recompile()

        self._output.add_graph_finalizer(run)

    # The surroundings of the site

    def stack(self) -> list[Place]:
        """The frames that are being traced, innermost first."""
        return [
            Place(tx.f_code.co_filename, tx.lineno, tx.f_code.co_name, tx.f_globals)
            for tx in self._frames()
        ]

    @property
    def root_code(self) -> types.CodeType:
        return self._output.root_tx.f_code  # type: ignore[no-any-return]

    @property
    def recompilations(self) -> int:
        compile_id = CompileContext.current_compile_id()
        return (compile_id and compile_id.frame_compile_id) or 0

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
        is_strict = self._output.root_tx.one_graph or self._tx.error_on_graph_break
        return bool(is_strict) or self.is_in_transform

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
    def has_changed_state(self) -> bool:
        """Whether the graph so far changes anything that its caller can see."""
        effects = self._output.side_effects
        resumed = ContinueExecutionCache.generated_code_metadata.get(self.root_code)
        own_cells = resumed.code.co_cellvars if resumed else ()
        for value in effects.id_to_variable.values():
            is_new = isinstance(value.mutation_type, AttributeMutationNew | ValueMutationNew)
            is_local = isinstance(value.source, LocalCellSource) and (
                value.source.local_name in own_cells
            )
            if not is_new and not is_local and effects.is_modified(value):
                return True
        inputs = self._output.root_tracer.graph.find_nodes(op="placeholder")
        return any(map(nodes.version, nodes.tensors_in([nodes.example(n) for n in inputs])))

    def _frames(self) -> Iterator[Any]:
        yield from reversed(self._output._current_tx)

    # Refusals

    def _late_refusals(self) -> dict[int, str]:
        # Dynamo keeps this log when it traces a frame again.
        return vars(self._tx.speculation_log).setdefault("_transpile", {})  # type: ignore[no-any-return]

    def _recall_refusal(self) -> None:
        if reason := self._late_refusals().get(self.ordinal):
            raise Refusal(reason)

    def _break_graph(self, error: Exception) -> NoReturn:
        if isinstance(error, exc.Unsupported):
            error.remove_from_stats()  # one site, one break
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
    if isinstance(error, exc.ObservedException | exc.TorchRuntimeError):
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
