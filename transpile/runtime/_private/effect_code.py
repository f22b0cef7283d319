"""The Python that Inductor writes for an effect node.

A call through torch's dispatcher costs about as much as the graph break that the node replaces.
So the condition is tested in place, and the action is called directly.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch._inductor.codegen import custom_extern_kernel_codegen as custom
from torch._inductor.virtualized import V

from transpile.runtime._private import operators

VERSION = 1
"""Raise this when the code below, or a name that it uses, changes. Disk caches hold that code."""


def _write(node: Any, writeline: Callable[[Any], None]) -> None:
    from torch._inductor.codegen.wrapper import ExternKernelAllocLine, PythonWrapperCodegen

    wrapper = V.graph.wrapper_code
    if type(wrapper) is not PythonWrapperCodegen:
        writeline(ExternKernelAllocLine(wrapper, node))
        return
    wrapper.add_import_once(f"import {operators.__name__} as transpile_operators")
    when, site, tensors, numbers, _ = node.codegen_args()
    action = f"transpile_operators.run({site}, {tensors}, {numbers})"
    writeline(action if when == "None" else f"if {when}.item(): {action}")

    names = {node.get_name(), *(output.get_name() for output in node.outputs)}
    # `backward` may overwrite what was saved for it.
    if node.get_device().type == "cpu" and names.isdisjoint(V.graph.get_output_names()):
        V.graph.never_reuse_buffers.update(names)
        writeline(f"{node.get_name()} = transpile_operators.shared_token()")
    else:
        writeline(f"{node.get_name()} = transpile_operators.new_token({when})")


custom.CUSTOM_EXTERN_KERNEL_CODEGEN[f"torch.ops.{operators.EFFECT}"] = custom.CustomCodegen(_write)
