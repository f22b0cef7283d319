"""Mends how Inductor lowers the subgraphs of `cond` and `invoke_subgraph`.

It never loads their tensor constants. It takes each of their results for a buffer of its own, and
adds a result's storage offset a second time.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch

from transpile.runtime._private import backend_chain, patches
from transpile.runtime._private.trace import Trace


def mend(trace: Trace) -> None:
    if trace.is_first("subgraph lowering"):
        backend_chain.compile_under(trace, _in_both_directions)


@contextlib.contextmanager
def _in_both_directions() -> Iterator[None]:
    """The backward graph is compiled only when it first runs."""
    build = patches.AOT_AUTOGRAD.current

    def build_mended(*args: Any, bw_compiler: Any, **kwargs: Any) -> Any:
        return build(*args, bw_compiler=_mended()(bw_compiler), **kwargs)

    with patches.AOT_AUTOGRAD.replaced(build_mended), _mended():
        yield


@contextlib.contextmanager
def _mended() -> Iterator[None]:
    from torch._inductor import graph  # slow to import, and most graphs have no subgraph

    patch = patches.Patch(graph, "SubgraphLowering", "loads constants, and copies aliases")
    public: Any = torch.compiler.config
    tag = public.patch(cache_key_tag=f"{public.cache_key_tag} mended subgraphs")
    with tag, patch.replaced(_subclass_of(patch.current)):
        yield


@functools.cache
def _subclass_of(lowering: Any) -> Any:
    from torch._inductor import ir

    class Mended(lowering):  # type: ignore[misc]
        def __init__(self, parent: Any, *args: Any, **kwargs: Any) -> None:
            super().__init__(parent, *args, **kwargs)
            self.constants, self.constant_reprs = parent.constants, parent.constant_reprs
            self.allocated_constant_name = parent.allocated_constant_name

        def run(self, *inputs: Any) -> None:
            super().run(*inputs)
            taken = {*self.graph_inputs, *self.constants}
            for at, result in enumerate(self.graph_outputs):
                if result.has_tensor_output():
                    if result.get_name() in taken or result.get_layout().offset != 0:
                        copy = ir.ExternKernel.realize_input(ir.ExternKernel.copy_input(result))
                        copy.freeze_layout()
                        result = self.graph_outputs[at] = copy
                    taken.add(result.get_name())

    return Mended
