"""The Python that Inductor writes for an effect node.

A call through torch's dispatcher costs about as much as the graph break that the node replaces.
So the action is called directly.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch._inductor.codegen import custom_extern_kernel_codegen as custom
from torch._inductor.virtualized import V

from transpile.runtime._private import operators

VERSION = 3
"""Raise this when the code below, or a name that it uses, changes. Disk caches hold that code."""


def _write(node: Any, writeline: Callable[[Any], None]) -> None:
    from torch._inductor.codegen.wrapper import ExternKernelAllocLine, PythonWrapperCodegen

    wrapper = V.graph.wrapper_code
    if type(wrapper) is not PythonWrapperCodegen:
        writeline(ExternKernelAllocLine(wrapper, node))
        return
    wrapper.add_import_once(f"import {operators.__name__} as transpile_operators")
    _, site, tensors, numbers, _ = node.codegen_args()
    writeline(f"transpile_operators.run({site}, {tensors}, {numbers})")
    writeline(f"{node.get_name()} = transpile_operators.new_token()")


custom.CUSTOM_EXTERN_KERNEL_CODEGEN[f"torch.ops.{operators.EFFECT}"] = custom.CustomCodegen(_write)
