"""Survives a failure in AOTAutograd's lazy compilation of `backward`, too late to trace again.

Compiling it ahead would cost that time in models that never train.
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._functorch.aot_autograd import make_boxed_func
from torch.fx import GraphModule

from transpile.runtime._private import aot_compilers, disk_cache, nodes


@contextlib.contextmanager
def surviving(on_failure: Callable[[Exception], None]) -> Iterator[None]:
    """For the call of a backend. A backward graph that it later fails on runs uncompiled."""
    is_ahead, marks = True, disk_cache.marks()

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

    try:
        with aot_compilers.wrapping("bw_compiler", compile_backward):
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
