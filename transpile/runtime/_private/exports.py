"""Where non-strict export meets Dynamo. It runs the model's Python itself, on fake tensors."""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
import operator
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar
from unittest import mock

import torch
from torch._C._dynamo import eval_frame
from torch._dispatch.python import enable_python_dispatcher
from torch._export.non_strict_utils import _NonStrictTorchFunctionHandler
from torch._higher_order_ops.utils import setup_compilation_env
from torch._higher_order_ops.wrap import wrap_with_autocast, wrap_with_set_grad_enabled
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    FakeTensor,
    unset_fake_temporarily,
)
from torch._subclasses.fake_tensor import is_fake as is_fake
from torch.fx import Graph, Node
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing, get_proxy_mode
from torch.fx.experimental.symbolic_shapes import (
    GuardOnDataDependentSymNode,
    free_unbacked_symbols,
    statically_known_false,
    statically_known_true,
)
from torch.utils._pytree import tree_map_only

from transpile.runtime._private import nodes

_T = TypeVar("_T")
_F = TypeVar("_F", bound=Callable[..., Any])

NEEDS_DATA = (DataDependentOutputException, GuardOnDataDependentSymNode)
"""What export raises where Python asks for a value that only data can give."""
ASSERTION = torch.ops.aten._assert_async.msg
BLOCKS = (wrap_with_autocast, wrap_with_set_grad_enabled)
SYMBOLS = (torch.SymBool, torch.SymFloat, torch.SymInt)
# What Dynamo records for a store to `.data`, in older and in newer releases.
_SET_DATA = ("aten::set_", "aten::shallow_copy_data_")
_ORIGIN = ("custom", "nn_module_stack", "stack_trace", "torch_fn")
_SITE_SETTINGS = {
    "assume_static_by_default": True,
    "do_not_emit_runtime_asserts": True,  # export adds them to its own graph
    "replay_side_effects": True,  # to the locals of the code around the site
    "side_effect_replay_policy": "silent",
}


def is_recording() -> bool:
    """Whether it is this thread that exports. torch's own flag is the same in all."""
    return get_proxy_mode() is not None


def never_compiled(function: _F) -> _F:
    """Dynamo leaves `function` alone, and all that it calls."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function


def attributes_of(tensor: torch.Tensor) -> dict[str, Any]:
    """What a model may have set on `tensor`, without what torch keeps there."""
    own = FakeTensor.__annotations__ if is_fake(tensor) else ()
    found = {k: v for k, v in vars(tensor).items() if not k.startswith("_") and k not in own}
    with torch._C.DisableTorchFunction():
        return found | ({"requires_grad": tensor.requires_grad} if tensor.is_leaf else {})


def gradient_of(tensor: torch.Tensor) -> dict[str, Any]:
    """As an attribute, which only a leaf has. No mode sees the read."""
    with torch._C.DisableTorchFunction():
        return {"grad": tensor.grad} if tensor.is_leaf else {}


@contextlib.contextmanager
def recording_data(is_of_model: Callable[[types.FrameType], bool], on_store: Any) -> Iterator[None]:
    """Export loses track of `tensor.data`. So a read becomes `detach`, and a store is reported."""
    plain: Any = torch.Tensor.data

    def read(tensor: FakeTensor) -> Any:
        return tensor.detach() if is_of_model(sys._getframe(1)) else plain.__get__(tensor)

    def store(tensor: FakeTensor, value: torch.Tensor) -> None:
        if is_of_model(caller := sys._getframe(1)):
            on_store(caller)
        plain.__set__(tensor, value)

    with mock.patch.object(FakeTensor, "data", property(read, store), create=True):
        yield


def detach_for_data(module: torch.fx.GraphModule) -> None:
    """The same in a graph of Dynamo's."""
    for inner in module.modules():
        if isinstance(inner, torch.fx.GraphModule):
            for node in (node for node in inner.graph.nodes if node.target is nodes.READ_DATA):
                node.op, node.target = "call_method", "detach"
            inner.recompile()


def is_unknown_tensor(value: object) -> bool:
    """One element, which is no constant that export has kept track of."""
    if not isinstance(value, torch.Tensor) or not statically_known_true(value.numel() == 1):
        return False
    return not is_fake(value) or getattr(value, "constant", None) is None


def is_unknown_number(value: Any) -> bool:
    """Whether `value` is a number whose truth depends on data."""
    if not isinstance(value, SYMBOLS) or not free_unbacked_symbols(value):
        return False
    with disable_proxy_modes_tracing():
        truth: Any = value if isinstance(value, torch.SymBool) else value != 0
        return not (statically_known_true(truth) or statically_known_false(truth))


def capture(function: Callable[..., _T], *args: Any) -> _T:
    """Has Dynamo trace one call, and runs its graph for export to record, as `torch.cond` does."""
    # Dynamo caches by code object, and would take sizes that differ between sites to be dynamic.
    fresh = types.FunctionType(_call.__code__.replace(), globals())
    with (
        # Dynamo cannot trace the hook with which export watches buffers. No site may store one.
        mock.patch.dict(torch.nn.modules.module._global_buffer_registration_hooks, clear=True),
        torch._dynamo.config.patch(_SITE_SETTINGS),
        setup_compilation_env() as backend,
        _without_export_mode() as modes,
    ):

        def with_modes(module: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
            detach_for_data(module)
            return functools.partial(_run_under, modes, backend(module, inputs))

        return torch.compile(fresh, backend=with_modes, fullgraph=True)(function, args)  # type: ignore[no-any-return]


@contextlib.contextmanager
def _without_export_mode() -> Iterator[list[Any]]:
    """It does nothing under Dynamo, but makes it lose a float that leaves the graph."""
    if isinstance(torch.overrides._get_current_function_mode(), _NonStrictTorchFunctionHandler):
        with torch.overrides._pop_mode_temporarily() as mode:
            yield [mode]
    else:
        yield []


def _run_under(modes: list[Any], function: Callable[..., _T], *args: Any) -> _T:
    with contextlib.ExitStack() as stack:
        for mode in modes:
            stack.enter_context(mode)
        return function(*args)


def _call(function: Callable[..., _T], args: tuple[Any, ...]) -> _T:
    return function(*args)


@contextlib.contextmanager
def without_graph_dumps() -> Iterator[None]:
    """At a branch, torch prints the graph so far and a warning. Most are about to be repaired."""

    def is_news(record: logging.LogRecord) -> bool:
        return not str(record.msg).startswith("Unable to find user code")

    logger = logging.getLogger("torch.fx.experimental.symbolic_shapes")
    logger.addFilter(is_news)
    try:
        with mock.patch("torch.export._trace.print", lambda *_, **__: None, create=True):
            yield
    finally:
        logger.removeFilter(is_news)


@contextlib.contextmanager
def without_stray_hooks() -> Iterator[None]:
    """In older releases, a failed export leaves a hook on all modules, which fails the next one."""
    hooks = torch.nn.modules.module._global_buffer_registration_hooks
    before = set(hooks)
    try:
        yield
    finally:
        for key in hooks.keys() - before:
            if str(getattr(hooks[key], "__module__", "")).startswith("torch."):
                del hooks[key]


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    """Inside, operators run on real tensors, and stay out of the graph."""
    with disable_proxy_modes_tracing(), unset_fake_temporarily():
        yield


@contextlib.contextmanager
def minding_nan() -> Iterator[None]:
    """torch takes `x != x` to be false for a float that it has read from a tensor."""

    def checked(compare: Callable[[Any, Any], object]) -> Callable[[Any, Any], object]:
        def run(first: Any, second: Any) -> object:
            caller = sys._getframe(1)
            package = str(caller.f_globals.get("__name__")).partition(".")[0]
            is_model = caller.f_code.co_name == "run_node" or package not in ("torch", "transpile")
            is_self = isinstance(second, torch.SymFloat) and first.node.expr == second.node.expr
            if is_model and is_self and free_unbacked_symbols(first):
                raise GuardOnDataDependentSymNode(first.node.expr, "a float may be NaN")
            return compare(first, second)

        return run

    names = ("__eq__", "__ge__", "__le__", "__ne__")
    methods: Any = {name: checked(getattr(torch.SymFloat, name)) for name in names}
    with mock.patch.multiple(torch.SymFloat, **methods):
        yield


def asserts_as_branches(is_on: bool) -> contextlib.AbstractContextManager[None]:
    """Dynamo's own form of an `assert` loses its message, and takes no notice of a `try`."""
    return torch._dynamo.config.patch(rewrite_assert_with_torch_assert=not is_on)  # type: ignore[no-any-return]


def add_assertion(holds: torch.Tensor, message: str) -> None:
    torch._assert_async(holds, message)


def has_assertion_after(start: Node) -> bool:
    node = start
    while (node := node.next).op != "root":
        fetched = getattr(_tracer().root, str(node.target)) if node.op == "get_attr" else None
        inner: Any = fetched.modules() if isinstance(fetched, torch.fx.GraphModule) else ()
        if any(n.target is ASSERTION for n in [node, *(n for m in inner for n in m.graph.nodes)]):
            return True
    return False


def _tracer() -> Any:
    return get_proxy_mode().tracer  # type: ignore[union-attr]


def shared(name: str, make: Callable[[], _T]) -> _T:
    """State that lives and dies with the graph that export records."""
    state = vars(_tracer()).setdefault("_transpile", {})
    return state[name] if name in state else state.setdefault(name, make())  # type: ignore[no-any-return]


def last_node() -> Node:
    return next(iter(reversed(_tracer().graph.nodes)))  # type: ignore[no-any-return]


def place_new_nodes(file: str, line: int) -> None:
    """Gives this line to the nodes since the last call. torch notes only lines of a `forward`."""
    placed = shared("placed", set[Node])
    for node in itertools.takewhile(lambda n: n not in placed, reversed(_tracer().graph.nodes)):
        placed.add(node)
        if node.op == "call_function":
            node.stack_trace = f'  File "{file}", line {line}, in forward\n    pass\n'


def drop_failed_call() -> None:
    """An operator is recorded before it runs."""
    if (node := last_node()).op == "call_function" and "val" not in node.meta and not node.users:
        node.graph.erase_node(node)


def when_recorded(finish: Callable[[Graph], None]) -> None:
    """Runs `finish` on the whole graph that export records."""
    graph = _tracer().graph  # the tracer has looked up its own method before the model runs
    finishers = shared("finishers", list[Callable[[Graph], None]])
    if not finishers:
        graph.create_node = functools.partial(_create_node, graph, finishers)
    finishers.append(finish)


def _create_node(
    graph: Any, finishers: list[Callable[[Graph], None]], op: str, *args: Any, **kwargs: Any
) -> Any:
    node = type(graph).create_node(graph, op, *args, **kwargs)
    if op == "output":
        del graph.create_node
        for finish in finishers:
            finish(graph)
    return node


def tensors_of_model() -> Iterator[tuple[str, torch.Tensor, Node]]:
    """The buffers and tensor attributes that a recorded node has made, each with its name."""
    tracer = _tracer()
    root = getattr(getattr(tracer, "scope_root", None), "_export_root", torch.nn.Module())
    for path, module in root.named_modules(prefix="self"):
        for name, value in (vars(module) | dict(module._buffers.items())).items():
            if isinstance(value, torch.Tensor) and value in tracer.tensor_tracker:
                yield f"{path}.{name}", value, tracer.tensor_tracker[value].proxy.node


def held_by(node: Node) -> Any:
    """The fake value that export recorded for `node`."""
    return node.meta.get("val")


def fake_mode_of(module: torch.fx.GraphModule) -> Any:
    return nodes.tensors_in(list(map(held_by, module.graph.nodes)))[0].fake_mode  # type: ignore[attr-defined]


def sets_data(node: Node) -> bool:
    return getattr(getattr(node.target, "_schema", None), "name", None) in _SET_DATA


def arguments_of(node: Node) -> dict[str, Any]:
    """Those of a recorded operator, by name."""
    parameters = getattr(getattr(node.target, "_schema", None), "arguments", [])
    defaults = {p.name: p.default_value for p in parameters if p.has_default_value()}
    given = zip((p.name for p in parameters), node.args, strict=False)
    return defaults | dict(given) | dict(node.kwargs)


def written_by(node: Node) -> list[Node]:
    """The operands of a recorded operator that it writes to."""
    written: list[Node] = []
    for parameter in getattr(getattr(node.target, "_schema", None), "arguments", []):
        if parameter.alias_info and parameter.alias_info.is_write:
            torch.fx.map_arg(arguments_of(node).get(parameter.name), written.append)
    return written


def erase_unused(candidates: Iterable[Node]) -> None:
    """Spares those that write or draw, and those that a size comes from."""
    for node in sorted(candidates, reverse=True):
        is_hidden = "batch_norm" in str(node.target) or "unbacked_bindings" in node.meta
        is_call_of_graph = any(source.op == "get_attr" for source in node.all_input_nodes)
        if not (node.users or is_hidden or is_call_of_graph or node.is_impure()):
            node.graph.erase_node(node)


def nodes_of(tensors: Sequence[torch.Tensor]) -> list[Node] | None:
    """The nodes that export has recorded for `tensors`. None if it is not recording them."""
    if not is_recording():
        return None
    tracked = _tracer().tensor_tracker
    if not all(tensor in tracked for tensor in tensors):
        return None
    return [tracked[tensor].proxy.node for tensor in tensors]


def fetched_by(node: Node) -> object:
    """What a `get_attr` gives. The graph that is being recorded has no module yet."""
    return getattr(node.graph.owning_module or _tracer().root, str(node.target), None)


def add_subgraph(like: Node, name: str, graph: Graph) -> Node:
    """Adds a `get_attr` for a module of `graph`, which fetches what that of `like` does."""
    root, name = like.graph.owning_module or _tracer().root, f"{like.target}_{name}"
    root.register_module(name, torch.fx.GraphModule(fetched_by(like), graph))  # type: ignore[arg-type]
    fetch = like.graph.create_node("get_attr", name)
    fetch.meta = dict(like.meta)
    return fetch


def add_call(like: Node, target: Callable[..., Any], *args: Any) -> Node:
    """Adds an elementwise operator to a recorded graph, in the line and module of `like`."""
    node = like.graph.call_function(target, args)
    node.meta = {key: like.meta[key] for key in _ORIGIN if key in like.meta}
    values = torch.fx.map_arg(args, held_by)
    node.meta["val"] = nodes.tensors_in(values)[-1] if _is_wrapped(values) else _evaluated(node)
    return node


def add_copy(node: Node, source_for: Callable[[Node], Node]) -> Node:
    """Repeats a recorded operator. Sizes that depend on data are those of the original."""
    copy = node.graph.node_copy(node, source_for)
    copy.meta.pop("unbacked_bindings", None)
    if _is_wrapped(held_by(node)):
        return copy
    schema = getattr(node.target, "_schema", None)
    if node.target is operator.getitem or any(r.alias_info for r in getattr(schema, "returns", ())):
        copy.meta["val"] = _evaluated(copy)
    else:
        with _faking(held_by(node)):
            copy.meta["val"] = tree_map_only(torch.Tensor, torch.empty_like, held_by(node))
    return copy


def _is_wrapped(value: object) -> bool:
    """No operator takes a tensor of `vmap` once that has ended."""
    return any(map(torch._C._functorch.is_functorch_wrapped_tensor, nodes.tensors_in(value)))


def _evaluated(node: Node) -> Any:
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), held_by)
    with _faking(args):
        return nodes.invoke(node.target, args, kwargs)


@contextlib.contextmanager
def _faking(value: object) -> Iterator[None]:
    with (
        disable_proxy_modes_tracing(),
        torch._C.DisableTorchFunction(),
        torch.no_grad(),
        nodes.tensors_in(value)[0].fake_mode,  # type: ignore[attr-defined]
        enable_python_dispatcher(),
    ):
        yield


class Claims(NamedTuple):
    """What export has taken for granted about sizes so far."""

    least: dict[object, Any]
    """For each dynamic size."""
    guards: int


def claims_about_sizes(tensor: torch.Tensor) -> Claims:
    known = getattr(getattr(tensor, "fake_mode", None), "shape_env", None)
    if known is None:
        return Claims({}, 0)
    ranges = known.var_to_range.items()
    least = {size: bounds.lower for size, bounds in ranges if not bounds.is_singleton()}
    return Claims(least, len(known.guards))
