"""Survives a failure in AOTAutograd's lazy compilation of `backward`, too late to trace again.

Compiling it ahead would cost that time in models that never train.
"""

from __future__ import annotations

import contextlib
import copy
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._functorch.aot_autograd import make_boxed_func
from torch.fx import GraphModule

from transpile.runtime._private import disk_cache, nodes, patches


@contextlib.contextmanager
def surviving(on_failure: Callable[[Exception], None]) -> Iterator[None]:
    """For the call of a backend. A backward graph that it later fails on runs uncompiled."""
    thread, is_ahead = threading.get_ident(), True
    build, marks = patches.AOT_AUTOGRAD.current, disk_cache.marks()

    def compile_backward(compiler: Any, module: GraphModule, inputs: Any) -> Any:
        _drop_eager_kernels(module)
        if is_ahead:
            return compiler(module, inputs)
        plain = copy.deepcopy(module)  # a compiler changes the graph that it is given
        try:
            with disk_cache.marking(marks):
                return compiler(module, inputs)
        except Exception as error:
            on_failure(error)
            return torch.compiler.disable(make_boxed_func(plain.forward))

    def build_guarded(*args: Any, bw_compiler: Any, **kwargs: Any) -> Any:
        def guarded(module: GraphModule, inputs: Any) -> Any:
            return compile_backward(bw_compiler, module, inputs)

        is_ours = threading.get_ident() == thread
        return build(*args, bw_compiler=guarded if is_ours else bw_compiler, **kwargs)

    try:
        with patches.AOT_AUTOGRAD.replaced(build_guarded):
            yield
    finally:
        is_ahead = False


def _drop_eager_kernels(module: GraphModule) -> None:
    """A gradient inherits the mark of its lookup, whose indices the forward graph has checked.

    Inductor would reuse the memory of a marked `index_put_` while its result is still needed.
    """
    for node in nodes.of_all_graphs(module):
        if "fallback_to_eager" in (custom := node.meta.get("custom", {})):
            node.meta["custom"] = {k: v for k, v in custom.items() if k != "fallback_to_eager"}
