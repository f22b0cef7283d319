"""The trace in progress, as seen from one site."""

from __future__ import annotations

import collections
import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch._dynamo import variables
from torch._dynamo.bytecode_transformation import create_instruction
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables.builder import SourcelessBuilder, wrap_fx_proxy

from transpile.runtime._private import nodes, releases, terms, values
from transpile.runtime._private.frames import RUNTIME_FOLDER
from transpile.runtime._private.values import Value
from transpile.runtime._refusal import Refusal

_T = TypeVar("_T")
TRACES_A_FRAME = InstructionTranslatorBase.run.__code__


class Trace:
    """Reads the variables of the entry point, traces calls, and adds to the graph."""

    def __init__(self, tx: Any, is_site: bool = True, key: tuple[Any, ...] = ()) -> None:
        self.tx, self.output = tx, tx.output
        self.ordinal = next(self.shared("ordinals", itertools.count)) if is_site else -1
        """Orders the sites of a graph."""
        self.key = key or (self._new_key() if is_site else ())
        """Tells this site from the others, also in a next trace that goes another way before it."""
        self.has_prologue = False
        """Whether the site's condition could be decided ahead of the graph."""
        self.speculations: int = tx.speculation_log.index
        """How far Dynamo's log of choices went when the site was reached."""
        self.last_node = self.newest_node()
        """When the site was reached."""
        self.loses_frame = self.entry == "repeat"
        """Whether Dynamo gives up on the calling frame at what this site stands for."""
        arms = [tx.symbolic_locals.get(name) for name in ("then", "otherwise") if self.entry]
        codes = (values.code_of(arm) for arm in arms if arm is not None)
        own = (code for code in codes if code and not code.co_filename.startswith(RUNTIME_FOLDER))
        self.arm_code = next(own, None)
        """Of the first arm that the user wrote. All `when` and `unless` share their empty one."""

    @property
    def entry(self) -> str:
        """The name of the site's entry point. Empty for a read that no rule has rewritten."""
        code = self.tx.f_code
        is_entry = code.co_filename.startswith(RUNTIME_FOLDER) and "done" in code.co_varnames
        return code.co_name if is_entry else ""

    def _new_key(self) -> tuple[Any, ...]:
        stack = tuple((id(tx.f_code), tx.instruction_pointer) for tx in self.frames())
        met = self.shared("keys", collections.Counter[object])
        met[stack] += 1
        return stack, met[stack]

    def newest_node(self) -> torch.fx.Node | None:
        """Of the main graph."""
        return next(iter(reversed(self.output.tracers[0].graph.nodes)), None)

    def argument(self, name: str) -> Value:
        return self.tx.symbolic_locals[name].realize()

    def call(self, function: Value, /, *args: Value, **kwargs: Value) -> Value:
        """Traces a call. `function` may also be a builtin or a class."""
        if not isinstance(function, variables.VariableTracker):
            function = SourcelessBuilder.create(self.tx, function)
        return function.call_function(self.tx, list(args), kwargs).realize()

    def items(self, container: Value) -> list[Value]:
        return [item.realize() for item in releases.unpack(self.tx, container)]

    def entries(self, mapping: Value) -> list[tuple[Value, Value]]:
        pairs = self.items(mapping.call_method(self.tx, "items", [], {}))
        return [(key, value) for key, value in map(self.items, pairs)]

    def attribute(self, owner: Value, name: str) -> Value:
        return self.call(getattr, owner, values.constant(name))

    def cell_contents(self, cell: Value) -> Value:
        return self.output.side_effects.load_cell(cell).realize()

    def stands_for(self, value: Value, real: object) -> bool:
        """Also after a write in place: `self.total += x` stores the tensor that was there."""
        if isinstance(real, torch.Tensor) and values.is_tensor(value := value.realize()):
            fake = self.output.fake_mode.fake_tensor_converter._get_memo(real)
            return fake is values.example(value)
        return real is not values.ABSENT and values.is_known_to_be(value, real)

    def global_variable(self, scope: dict[str, Any], name: str) -> Value:
        frame = next((tx for tx in self.frames() if tx.f_globals is scope), None)
        if frame is None:
            raise Refusal(f"`{name}` belongs to a module that is not being traced")
        frame._load_global(create_instruction("LOAD_GLOBAL", argval=name))
        return frame.pop().realize()

    @property
    def graph(self) -> torch.fx.Graph:
        return self.output.current_tracer.graph  # type: ignore[no-any-return]

    def term(self, value: Value) -> Any:
        """A tensor or a changing number as a term; containers item by item; else the constant."""
        return torch.fx.node.map_aggregate(
            value.as_proxy(),
            lambda part: terms.of(part.node) if isinstance(part, torch.fx.Proxy) else part,
        )

    def value(self, tensor: terms.Term) -> Value:
        proxy = self.proxy(tensor.node)
        properties = variables.TensorVariable.specialize(tensor.example)
        properties["class_type"] = torch.Tensor
        return variables.TensorVariable(proxy, **properties)

    def proxy(self, node: torch.fx.Node) -> torch.fx.Proxy:
        """With the tracer of its own graph, from which Dynamo lifts it into a subgraph."""
        lifted = (proxy for tracer in self.output.tracers for proxy in tracer.lifted_freevars)
        if (known := next((proxy for proxy in lifted if proxy.node is node), None)) is not None:
            return known  # type: ignore[no-any-return]
        owners = (tracer for tracer in self.output.tracers if tracer.graph is node.graph)
        return torch.fx.Proxy(node, next(owners, self.output.current_tracer))

    def run(self, operation: terms.Operation) -> Value:
        return self.emit(operation.target, *operation.args, **operation.kwargs)

    def emit(self, function: Callable[..., Any] | str, *args: object, **kwargs: object) -> Value:
        """Appends a call of a function, or of a method by name, to the graph."""

        def as_proxy(argument: Any) -> Any:
            if terms.is_term(argument):
                return self.proxy(argument.node)
            is_traced = isinstance(argument, variables.VariableTracker)
            return argument.as_proxy() if is_traced else argument

        kind = "call_method" if isinstance(function, str) else "call_function"
        proxies, named = torch.fx.node.map_aggregate((args, kwargs), as_proxy)  # type: ignore[type-var]
        proxy = self.output.create_proxy(kind, function, proxies, dict(named))
        return wrap_fx_proxy(self.tx, proxy) if function is not nodes.ASSERT_ASYNC else None

    @contextlib.contextmanager
    def gradients_on(self) -> Iterator[None]:
        """For use where they are off."""
        nodes.add(self.graph, nodes.SET_GRAD_ENABLED, True)
        with torch.enable_grad():
            yield
        nodes.add(self.graph, nodes.SET_GRAD_ENABLED, False)

    def shared(self, name: str, make: Callable[[], _T]) -> _T:
        """State that the sites of one graph share. It lives and dies with that graph."""
        state = vars(self.output).setdefault("_transpile", {})
        return state[name] if name in state else state.setdefault(name, make())  # type: ignore[no-any-return]

    def is_first(self, name: str) -> bool:
        """True once for each graph."""
        return not next(self.shared(name, itertools.count))

    def frames(self) -> Iterator[Any]:
        """Dynamo's translators for the frames that are being traced, innermost first."""
        yield from reversed(self.output._current_tx)
