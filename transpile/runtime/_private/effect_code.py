"""Inductor's code generation for an effect node and for a fence.

A call through torch's dispatcher costs about as much as the graph break that the node replaces.
So the action is called directly, and a fence, which only orders the nodes, is not called.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch._inductor.codegen import custom_extern_kernel_codegen as custom
from torch._inductor.virtualized import V

from transpile.runtime._private import operators

VERSION = 4
"""Raise this when the code below, or a name that it uses, changes. Disk caches hold that code."""


def _effect(node: Any) -> list[str]:
    V.graph.wrapper_code.add_import_once(f"import {operators.__name__} as transpile_operators")
    _, site, tensors, numbers, _ = node.codegen_args()
    return [
        f"transpile_operators.run({site}, {tensors}, {numbers})",
        f"{node.get_name()} = transpile_operators.new_token()",
    ]


def _register(operator: object, lines_for: Callable[[Any], list[str]]) -> None:
    def write(node: Any, writeline: Callable[[Any], None]) -> None:
        from torch._inductor.codegen.wrapper import ExternKernelAllocLine, PythonWrapperCodegen

        wrapper = V.graph.wrapper_code
        is_python = type(wrapper) is PythonWrapperCodegen
        for line in lines_for(node) if is_python else [ExternKernelAllocLine(wrapper, node)]:
            writeline(line)

    custom.CUSTOM_EXTERN_KERNEL_CODEGEN[f"torch.ops.{operator}"] = custom.CustomCodegen(write)


_register(operators.EFFECT, _effect)
_register(operators.FENCE, lambda _: ["pass"])
