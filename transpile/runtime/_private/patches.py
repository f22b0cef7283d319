"""The table of the runtime's monkey-patches of torch, and the only code that applies one.

Most go on one object of one trace, and so end with it and reach no other thread. Those on a class
or a module last for a `with` block. The self-test checks every row whose owner is imported.
"""

from __future__ import annotations

import functools
import pkgutil
import sys
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch._dynamo import trace_rules, variables
from torch._dynamo.backends import common
from torch._dynamo.output_graph import OutputGraph, SubgraphTracer
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.symbolic_convert import InstructionTranslatorBase as Translator
from torch._dynamo.symbolic_convert import SpeculationEntry, SpeculationLog
from torch._dynamo.variables.builder import VariableBuilder
from torch._functorch._aot_autograd import graph_compile

from transpile.runtime._private.supported import OLDEST, RELEASE


class Patch(NamedTuple):
    owner: Any
    """A class or a module, or its name for `pkgutil.resolve_name` if it is slow to import."""
    attribute: str
    reason: str
    releases: tuple[tuple[int, ...], tuple[int, ...] | None] = OLDEST, None
    """The first and the last that need it. None for no last one."""

    @property
    def applies(self) -> bool:
        first, last = self.releases
        return first <= RELEASE <= (last or RELEASE)

    @property
    def is_imported(self) -> bool:
        return not isinstance(self.owner, str) or self.owner.partition(":")[0] in sys.modules

    @property
    def target(self) -> Any:
        return pkgutil.resolve_name(self.owner) if isinstance(self.owner, str) else self.owner

    @property
    def current(self) -> Any:
        return getattr(self.target, self.attribute)

    def set(self, target: object, value: object) -> None:
        setattr(target, self.attribute, value)

    def remove(self, target: object) -> None:
        """Gives `target` the method of its class back."""
        delattr(target, self.attribute)

    def wrap(self, target: object, around: Callable[..., Any]) -> None:
        """From now on, the method of `target` is `around(the earlier method, *arguments)`."""
        if self.applies:
            self.set(target, functools.partial(around, getattr(target, self.attribute)))

    def replaced(self, value: object, target: object = None) -> AbstractContextManager[object]:
        """For a `with` block: on `target`, or else on the owner itself."""
        target = self.target if target is None else target
        patched = mock.patch.object(target, self.attribute, value, create=True)
        return patched if self.applies else nullcontext()

    def wrapped(self, around: Callable[..., Any]) -> AbstractContextManager[object]:
        """For a `with` block, in this thread: `around(the earlier function, *arguments)`."""
        plain, thread = self.current, threading.get_ident()

        def run(*args: Any, **kwargs: Any) -> Any:
            is_ours = threading.get_ident() == thread
            return around(plain, *args, **kwargs) if is_ours else plain(*args, **kwargs)

        return self.replaced(run)

    def updated(self, entries: Any, clear: bool = False) -> AbstractContextManager[object]:
        """The same for the entries of a dict, or of the one that a cached function gives."""
        table = self.current() if callable(self.current) else self.current
        return mock.patch.dict(table, entries, clear=clear)


def listed_in(table: dict[str, Any]) -> list[Patch]:
    """The rows among a module's globals. Related ones may be in a list."""
    groups = (value if isinstance(value, list) else [value] for value in table.values())
    return [row for group in groups for row in group if isinstance(row, Patch)]


ENTER_FRAME = Patch(OutputGraph, "push_tx", "sees each frame that Dynamo enters")
LEAVE_FRAME = Patch(OutputGraph, "pop_tx", "sees a trace fail, in time to start it again")
END_GRAPH = Patch(OutputGraph, "compile_subgraph", "builds the prologue; drops dead cells")
CALL_GRAPH = Patch(OutputGraph, "compile_and_call_fx_graph", "adds the eager fallback's bytecode")
AFTER_GRAPH = Patch(OutputGraph, "codegen_suffix", "drops deferred stores to dead objects")
BACKEND = Patch(OutputGraph, "call_user_compiler", "runs the backend chain")
REMOVE_FLOAT_INPUTS = Patch(
    OutputGraph, "remove_tensorify_specialized_graphargs", "keeps writes to a 0-d float64 input"
)
ADD_NODE = Patch(SubgraphTracer, "create_proxy", "rewrites operations on numbers and masked rows")
CALL = Patch(Translator, "call_function", "sees lazy modules, and `isinstance` on traced numbers")
OPCODES = Patch(Translator, "dispatch_table", "sees `is`, tests and attribute reads")
MAY_BREAK = Patch(Translator, "should_compile_partial_graph", "forbids an unsafe graph break")
HAS_FAILED = Patch(SpeculationEntry, "failed", "ends the graph ahead of a refused `where`")
SPECULATE = Patch(SpeculationLog, "next", "hooks the next trace ahead of its first call")
STORE = Patch(SideEffects, "store_attr", "lets an arm's attribute stores be rolled back")
MUTATION = Patch(SideEffects, "mutation", "lets an arm's dict and set updates be rolled back")
DICT_METHOD = Patch(
    variables.ConstDictVariable, "call_method", "tells `update` from `popitem`", (OLDEST, (2, 15))
)
READ = Patch(SideEffects, "has_pending_mutation_of_attr", "sees reads of a deferred store")
COPY_EFFECTS = Patch(SideEffects, "clone", "goes on seeing them after a higher-order operator")
TENSOR_METHOD = Patch(variables.TensorVariable, "call_method", "answers reads from the prologue")
WRAP_VALUE = Patch(VariableBuilder, "_wrap", "keeps a changing number from being a constant")
SKIPPED_FILE = Patch(trace_rules, "check_file", "traces the observers of `torch.ao`")
FLOAT_OUTPUT = Patch(variables.SymNodeVariable, "as_tensor", "keeps floats under function modes")
FORMAT = Patch(variables.StringFormatVariable, "create", "sees text made from a traced number")
AOT_AUTOGRAD = Patch(common, "aot_module_simplified", "wraps the backward compiler and partitioner")
LOWERINGS = Patch("torch._inductor.lowering", "lowerings", "keeps `bernoulli` in order")
LOWER_NODE = Patch("torch._inductor.graph:GraphLowering", "run_node", "realizes marked values")
SUBGRAPH_LOWERING = Patch(
    "torch._inductor.graph", "SubgraphLowering", "loads constants, and copies aliases"
)
MERGE_BRANCHES = Patch(
    "torch._higher_order_ops.cond", "_merge_output", "lets results differ in storage offset"
)
DONATED_BUFFERS = Patch(graph_compile, "collect_bw_donated_buffer_idxs", "allows `retain_graph`")
RECORD_NODE = Patch(torch.fx.Graph, "create_node", "runs passes when export has its whole graph")
BUFFER_HOOKS = Patch(
    torch.nn.modules.module, "_global_buffer_registration_hooks", "Dynamo cannot trace export's"
)
