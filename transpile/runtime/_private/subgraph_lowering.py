"""Mends how Inductor lowers the subgraphs of `cond` and `invoke_subgraph`.

It never loads their tensor constants. It takes each of their results for a buffer of its own, and
adds a result's storage offset a second time. Once it has dropped a copy in one branch of a `cond`,
it finds that the two differ in that offset.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch

from transpile.runtime._private import backend_chain, backends, patches
from transpile.runtime._private.trace import Trace


def mend(trace: Trace) -> None:
    if trace.is_first("subgraph lowering"):
        backends.cache_apart(trace, "mended subgraphs")
        backend_chain.compile_both_under(trace, _mended)


@contextlib.contextmanager
def _mended() -> Iterator[None]:
    lowering, merge = patches.SUBGRAPH_LOWERING, patches.MERGE_BRANCHES
    with (
        lowering.replaced(_subclass_of(lowering.current)),
        merge.replaced(functools.partial(_merge_without_offsets, merge.current)),
    ):
        yield


def _merge_without_offsets(merge: Any, first: Any, second: Any, mode: Any) -> Any:
    """The lowering copies any result that has one."""
    with mode:
        results = [
            one.as_strided(one.shape, one.stride(), 0) if torch.is_tensor(one) else one
            for one in (first, second)
        ]
    return merge(*results, mode)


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
