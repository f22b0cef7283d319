"""Keeps an operator with an ordered effect out of CUDA graphs.

Inductor looks for the `cudagraph_unsafe` tag on the `with_effects` node around the operator.
"""

from __future__ import annotations

import functools
from typing import Any

from torch._ops import OpOverload
from torch.fx import Graph


@functools.cache
def keep_out_of_cuda_graphs(operator: OpOverload) -> None:
    # These are slow to import, and most graphs have no such operator.
    from torch._inductor import config, lowering
    from torch._inductor.virtualized import V

    lower = lowering.fallback_handler(operator, add_to_fallback_set=False)

    def lower_tagged(*args: Any, **kwargs: Any) -> Any:
        graph, start = V.graph, len(V.graph.operations)
        result = lower(*args, **kwargs)
        kernels: list[Any] = graph.operations[start:]
        for kernel in kernels:
            if getattr(kernel, "op_overload", None) is operator:
                tagged = Graph().create_node("call_function", operator, name=kernel.fx_node.name)
                tagged.meta, kernel.fx_node = kernel.fx_node.meta, tagged
        if not config.graph_partition:
            graph.disable_cudagraphs_reason = f"{operator} runs Python on the host"
        return result

    lowering.lowerings[operator] = lower_tagged
