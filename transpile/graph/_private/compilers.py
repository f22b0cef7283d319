"""Entry points into AOTAutograd and Inductor."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch._C import DispatchKey
from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd.descriptors import PlainAOTInput
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.fx import Graph, GraphModule
from torch.fx.graph import _BoxedCodeGen

from transpile.graph._private import fakes

Compiled = Callable[..., Any]
Rules = Mapping[Any, Callable[..., Any]]
Boxed = Callable[[list[Any]], Any]
"""Takes a list of inputs, and empties it, so that each can be freed after its last use."""

_HOOK = "joint_custom_post_pass"


def with_inductor(
    module: GraphModule,
    inputs: Sequence[Any],
    mode: str | None,
    options: dict[str, Any],
    rules: Rules,
    optimise: Callable[[GraphModule], object],
    key: str | None,
) -> Compiled:
    """Runs `optimise` on each joint graph, after the user's own passes.

    `key` stands for it in the disk cache. With None, nothing is cached.
    """
    from torch._inductor import config
    from torch._inductor.compile_fx import compile_fx
    from torch._inductor.decomposition import select_decomp_table

    settings = torch._TorchCompileInductorWrapper(mode, options, None).config
    theirs = settings.get(_HOOK, getattr(config, _HOOK)) or ()
    settings[_HOOK] = _JointPass(fakes.leaves(theirs), optimise, key)
    with config.patch(settings):
        table = {**select_decomp_table(), **rules} if rules else None
    with _ahead_of_autograd(rules):
        return compile_fx(module, inputs, config_patches=settings, decompositions=table)  # type: ignore[return-value]


class _JointPass(CustomGraphPass):
    """Holds the user's passes too, since older releases of torch take only one."""

    def __init__(
        self, theirs: list[Any], optimise: Callable[[GraphModule], object], key: str | None
    ) -> None:
        self._theirs, self._optimise, self._key = theirs, optimise, key

    def __call__(self, graph: Graph) -> None:
        from torch._inductor.pattern_matcher import stable_topological_sort

        for run in self._theirs:
            run(graph)
        stable_topological_sort(graph)  # Inductor's patterns leave that until later.
        assert graph.owning_module is not None
        self._optimise(graph.owning_module)

    def uuid(self) -> str | None:
        keys = [one.uuid() if isinstance(one, CustomGraphPass) else None for one in self._theirs]
        return repr([*keys, self._key]) if self._key and all(keys) else None

    def __deepcopy__(self, _: object) -> _JointPass:
        return self  # Inductor copies its settings.


def with_autograd(
    module: GraphModule,
    inputs: Sequence[Any],
    rules: Rules,
    optimise: Callable[[GraphModule], object],
    runner: Callable[[GraphModule, bool], Boxed],
) -> Compiled:
    """`runner` is given each graph to run, and whether it is for inference."""

    def partition(joint: GraphModule, *args: Any, **kwargs: Any) -> Any:
        optimise(joint)
        return min_cut_rematerialization_partition(joint, *args, **kwargs)

    def for_inference(graph: GraphModule, _: object) -> Boxed:
        optimise(graph)
        return _marked(runner(graph, True))

    compiler = aot_autograd(
        fw_compiler=lambda graph, _: _marked(runner(graph, False)),
        inference_compiler=for_inference,
        partition_fn=partition,
        decompositions=dict(rules),
        keep_inference_input_mutations=True,
    )
    with _ahead_of_autograd(rules):
        return compiler(module, inputs)


def _marked(function: Boxed) -> Boxed:
    def run(inputs: list[Any]) -> Any:
        return function(inputs)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def boxed(module: GraphModule) -> Boxed:
    module.graph.set_codegen(_BoxedCodeGen())
    module.recompile()
    return module.forward


def sources_of(graph: Graph, inputs: Sequence[Any]) -> dict[str, Any]:
    """Which of the backend's `inputs` each placeholder of AOTAutograd's graph stands for."""
    found = {}
    for node in graph.find_nodes(op="placeholder"):
        origin, fake = node.meta.get("desc"), fakes.value_of(node)
        if isinstance(origin, PlainAOTInput) and isinstance(fake, torch.Tensor):
            real = inputs[origin.idx] if origin.idx < len(inputs) else None
            shape = tuple(map(fakes.likely, fake.shape))
            if fakes.is_real(real) and (real.dtype, real.shape) == (fake.dtype, shape):  # type: ignore[union-attr]
                found[node.name] = real
    return found


def is_weight(tensor: torch.Tensor) -> bool:
    """Dynamo marks the buffers of modules."""
    is_marked = getattr(tensor, "_dynamo_static_input_type", None) is not None
    return is_marked or isinstance(tensor, torch.nn.Parameter)


@contextlib.contextmanager
def _ahead_of_autograd(rules: Rules) -> Iterator[None]:
    """An operator such as `linear` is taken apart before a table is asked, so its rule goes there.

    Only the Python dispatcher reads these kernels, and it is on in the compiling thread alone.
    """
    key = DispatchKey.CompositeImplicitAutograd
    with contextlib.ExitStack() as stack:
        for target, rule in rules.items():
            if target._can_decompose():
                stack.callback(_set_kernels, target, dict(target.py_kernels))
                kernel = _or_else(rule, target, target.py_kernels.get(key))
                early = {k: kernel for k in (DispatchKey.Autograd,) if k in target.py_kernels}
                _set_kernels(target, {**target.py_kernels, key: kernel, **early})
        yield


def _or_else(rule: Compiled, target: Any, own: Compiled | None) -> Compiled:
    def kernel(*args: Any, **kwargs: Any) -> Any:
        if (result := rule(*args, **kwargs)) is not NotImplemented:
            return result
        if own and (result := own(*args, **kwargs)) is not NotImplemented:
            return result
        return target._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)

    return kernel


def _set_kernels(target: Any, kernels: dict[DispatchKey, Compiled]) -> None:
    target.py_kernels.clear()
    target.py_kernels.update(kernels)
    target._dispatch_cache.clear()
