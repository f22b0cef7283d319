"""Reads and extends the FX graph that Dynamo is building."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.utils import _disable_saved_tensors_hooks_during_tracing
from torch._guards import TracingContext
from torch._higher_order_ops.effects import has_effects
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensor, unset_fake_temporarily
from torch.autograd.grad_mode import _unsafe_preserve_version_counter
from torch.func import debug_unwrap
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import (
    CallMethodKey,
    _constrain_range_for_size,
    guard_or_false,
)
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import SequenceKey, tree_leaves
from torch.utils.checkpoint import CheckpointPolicy

from transpile.runtime._private import releases

SET_GRAD_ENABLED = torch._C._set_grad_enabled
LOG_API_USAGE = torch._C._log_api_usage_once
"""In the graph of code that builds a module. It changes nothing."""
ASSERT_ASYNC = torch._assert_async
COND = torch.ops.higher_order.cond
AUTOCAST_SWITCHES = (
    torch.amp.autocast_mode._enter_autocast,
    torch.amp.autocast_mode._exit_autocast,
)

_VMAP_SWITCHES = "_vmap_decrement_nesting", "_vmap_increment_nesting", "lazy_load_decompositions"
with_real_tensors = unset_fake_temporarily
READ_DATA = torch._C._autograd._get_data_attr  # type: ignore[attr-defined]


def example(node: Node) -> Any:
    """The fake value that Dynamo computed for `node`."""
    return node.meta.get("example_value")


def tensors_in(value: object) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):  # by far the most common, and pytree is slow
        return [value]
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def leaves(value: object) -> list[Any]:
    return tree_leaves(value)


def is_plain_example(tensor: torch.Tensor) -> bool:
    """Whether a fake tensor stands for a dense one, of no subclass."""
    is_dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_meta)
    return type(tensor) is FakeTensor and is_dense and not tensor.is_quantized


def is_plain_input(node: Node) -> bool:
    argument = node.meta["grapharg"]
    is_plain = type(argument.example) in (torch.Tensor, torch.nn.Parameter)
    return is_plain and is_plain_example(example(node)) and not is_wrapped(example(node))


def holds_python_number(node: Node) -> bool:
    """Dynamo passes a changing Python float as a tensor, and reads it back with `item`."""
    argument = node.meta.get("grapharg")
    return bool(argument and argument.pass_arg_as_tensor)


def tensors_of(some: Iterable[Node]) -> list[torch.Tensor]:
    return [tensor for node in some for tensor in tensors_in(example(node))]


def storages_in(value: object) -> set[object]:
    return set(map(storage, tensors_in(value)))


def storage(tensor: torch.Tensor) -> object:
    """Equal for tensors that share memory."""
    tensor = debug_unwrap(tensor)
    if tensor.layout != torch.strided:
        return id(tensor)
    return StorageWeakRef(tensor.untyped_storage())


def version(tensor: torch.Tensor) -> int:
    """How often the trace has written to `tensor`, or to a view of it."""
    return tensor._version


def versions(values: Iterable[object]) -> list[int]:
    """Of the real tensors among `values` that keep one."""
    return [t._version for t in values if isinstance(t, torch.Tensor) and not t.is_inference()]


def keeping_versions(tensors: Iterable[torch.Tensor]) -> Callable[[], None]:
    """Returns what puts them back. AOTAutograd counts a graph's writes before it runs the graph."""
    return _unsafe_preserve_version_counter(
        tuple(tensor for tensor in tensors if not tensor.is_inference())
    ).__exit__


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._is_view()


def is_inexact(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def is_integer(tensor: torch.Tensor) -> bool:
    return not (is_inexact(tensor) or tensor.dtype == torch.bool)


def is_dense(tensor: torch.Tensor) -> bool:
    with faking():
        return same_strides(tensor, torch.empty_like(tensor))


def likely_size(size: int | torch.SymInt) -> int:
    """A size as it is on this call, without making the graph depend on that."""
    return size if isinstance(size, int) else size.node.hint or 1


def is_same_size(first: int | torch.SymInt, second: int | torch.SymInt) -> bool:
    """Makes the graph depend on the two being equal, but never on their being different."""
    return likely_size(first) == likely_size(second) and guard_or_false(first == second)


def ancestors(
    starts: Iterable[Node],
    stop: Callable[[Node], bool] = lambda _: False,
    sources: Callable[[Node], Iterable[Node]] = lambda node: node.all_input_nodes,
) -> set[Node]:
    """`starts` and the nodes that they come from, short of any to `stop` at."""
    found: set[Node] = set()
    stack = list(starts)
    while stack:
        node = stack.pop()
        if node not in found and not stop(node):
            found.add(node)
            stack += sources(node)
    return found


def autograd_nodes(tensors: list[torch.Tensor], seen: set[object]) -> Iterator[Any]:
    """Those behind `tensors`, short of any that are `seen`, to which it adds them."""
    steps = [tensor.grad_fn for tensor in tensors]
    while steps:
        if (step := steps.pop()) is not None and step not in seen:
            seen.add(step)
            steps += [earlier for earlier, _ in step.next_functions]
            yield step


def backward_obstacle(results: list[torch.Tensor], inputs: list[torch.Tensor]) -> str | None:
    """Why autograd could not get from `results` back to `inputs`."""
    for step in autograd_nodes(results, {tensor.grad_fn for tensor in inputs}):
        if type(step).__name__ == "NotImplemented":
            return "has no derivative"
        try:
            for name in dir(step):
                if name.startswith("_saved_"):
                    getattr(step, name)  # checks that the tensor is as it was saved
        except RuntimeError:
            return "overwrites a tensor that its gradient needs"
    return None


def is_call(node: Node) -> bool:
    return node.op.startswith("call_")


def after(start: Node) -> list[Node]:
    return [node for node in start.graph.nodes if node > start]


def results_of(graph: torch.fx.Graph) -> list[Node]:
    return list(graph.output_node().args[0])  # type: ignore[arg-type]


def annotate(node: Node, key: str) -> None:
    """As `torch.fx.traceback.annotate`: it lasts through tracing again, and through saving."""
    node.meta["custom"] = {**node.meta.get("custom", {}), key: True}  # nodes may share the dict


def is_annotated(node: Node, key: str) -> bool:
    return key in node.meta.get("custom", ())


def leave_to_eager_kernel(node: Node) -> None:
    """Inductor then generates no code for it."""
    annotate(node, "fallback_to_eager")


def forbid_recomputation(node: Node) -> None:
    """If the backward graph needs its value, the forward graph then saves it."""
    node.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def needs_gradient(node: Node | None) -> bool:
    """Under `vmap`, only the tensor inside the wrapper says so."""
    tensors = tensors_in(example(node)) if node else []
    return any(tensor.requires_grad or debug_unwrap(tensor).requires_grad for tensor in tensors)


def came_with_gradients(node: Node) -> bool:
    """For an input. Its fake value may have got them only from a write in place."""
    argument = node.meta.get("grapharg")
    return any(t.requires_grad for t in tensors_in(argument.example if argument else example(node)))


def is_in_function_transform(node: Node) -> bool:
    return is_wrapped(example(node))


def is_wrapped(value: object) -> bool:
    """Whether it holds a tensor of `vmap` or the like, which no operator takes once that ends."""
    return any(debug_unwrap(tensor) is not tensor for tensor in tensors_in(value))


def switches_vmap(node: Node) -> bool:
    """Whether it enters or leaves `vmap`, or prepares for that."""
    return name_of(node) in _VMAP_SWITCHES


def is_higher_order(node: Node) -> bool:
    return isinstance(node.target, HigherOrderOperator)


def overloads_of(node: Node) -> list[Any]:
    """All that `node` may call."""
    if isinstance(node.target, OpOverloadPacket):
        return [getattr(node.target, name) for name in node.target.overloads()]
    return [node.target]


def has_foreign_effect(node: Node, own_namespace: str) -> bool:
    """Whether `node` is a collective, or another library's operator that is run for its effect."""
    target = overloads_of(node)[0]
    if not isinstance(target, OpOverload):
        return is_higher_order(node) and target.name() in ("print", "call_torchbind")
    if target.namespace in ("aten", "prims", own_namespace):
        return False
    return "c10d" in target.namespace or has_effects(target) or target._schema.is_mutable


def is_operator(node: Node) -> bool:
    return isinstance(node.target, OpOverload | OpOverloadPacket | HigherOrderOperator)


def name_of(node: Node) -> str:
    return releases.name_of(node.target)


def assigns_data(node: Node) -> bool:
    """Whether `node` is `set_`, or an assignment to `.data` as Dynamo records it."""
    return name_of(node) == "set_"


def reads_python_number(node: Node) -> bool:
    source = node.args[0] if node.target == "item" else None
    return isinstance(source, Node) and holds_python_number(source)


def same_strides(a: torch.Tensor, b: torch.Tensor) -> bool:
    steps = zip(a.shape, a.stride(), b.stride(), strict=True)
    return all(guard_or_false(size <= 1) or guard_or_false(m == n) for size, m, n in steps)


def graph_modules(module: torch.fx.GraphModule) -> list[torch.fx.GraphModule]:
    """`module`, and the bodies of its higher-order operators."""
    return [part for part in module.modules() if isinstance(part, torch.fx.GraphModule)]


def of_subgraphs(module: torch.fx.GraphModule, graph: torch.fx.Graph) -> list[Node]:
    """The nodes in the other graphs of `module`, such as those of checkpointed code."""
    return [node for node in of_all_graphs(module) if node.graph is not graph]


def inside(module: torch.fx.GraphModule, node: Node) -> list[Node]:
    """The calls in the subgraphs of a higher-order operator, at any depth."""
    fetched = node.all_input_nodes if is_higher_order(node) else []
    bodies = (getattr(module, str(one.target), None) for one in fetched if one.op == "get_attr")
    graphs = (body for body in bodies if isinstance(body, torch.fx.GraphModule))
    return [one for body in graphs for one in of_all_graphs(body) if is_call(one)]


def of_all_graphs(module: torch.fx.GraphModule) -> list[Node]:
    return [node for part in graph_modules(module) for node in part.graph.nodes]


def add(
    graph: torch.fx.Graph, function: Callable[..., Any], *args: Any, like: Node | None = None
) -> Node:
    """Adds a call at the graph's insertion point. `like` is a node with the same kind of value."""
    node = graph.call_function(function, args)
    if like:
        node.meta["example_value"] = example(like)
    elif function is not SET_GRAD_ENABLED:
        evaluate(node)
    return node


def evaluate(node: Node) -> None:
    with faking():
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), example)
        node.meta["example_value"] = invoke(node.target, args, kwargs)


def invoke(target: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    # The user's hooks, such as those of `checkpoint`, must not be handed our fake tensors.
    with _disable_saved_tensors_hooks_during_tracing():
        if isinstance(target, str):
            return getattr(args[0], target)(*args[1:], **kwargs)
        return target(*args, **kwargs)


def new_symbol(kind: type) -> Any:
    """A bool, int or float about whose value Dynamo knows nothing, and promises nothing."""
    symbols: Any = TracingContext.get().fake_mode.shape_env  # type: ignore[union-attr]
    with symbols.ignore_fresh_unbacked_symbols():
        return getattr(symbols, f"create_unbacked_sym{kind.__name__}")()


def new_size() -> Any:
    size = new_symbol(int)
    _constrain_range_for_size(size)
    return size


def bind_sizes(node: Node, places: list[tuple[int, int]]) -> None:
    """Says that `node` is where some unknown sizes come from: by item of its result, and dim."""
    sizes = {(item, dim): example(node)[item].shape[dim] for item, dim in places}
    node.meta["unbacked_bindings"] = {
        size.node.expr: (SequenceKey(item), CallMethodKey("size"), SequenceKey(dim))
        for (item, dim), size in sizes.items()
        if isinstance(size, torch.SymInt) and size.node.expr.is_symbol
    }


def is_assumed_about(numbers: list[Any]) -> bool:
    """Whether Dynamo has taken a claim about one of `numbers` on trust, as it does an `assert`."""
    symbols = {symbol for number in numbers for symbol in number.node._expr.free_symbols}
    known: Any = TracingContext.get().fake_mode.shape_env  # type: ignore[union-attr]
    claims = (claim.expr for group in known.deferred_runtime_asserts.values() for claim in group)
    return any(symbols & claim.free_symbols for claim in claims) or any(
        symbol in known.replacements for symbol in symbols
    )


@contextlib.contextmanager
def faking() -> Iterator[None]:
    mode: Any = TracingContext.get().fake_mode
    with mode, enable_python_dispatcher():
        yield
