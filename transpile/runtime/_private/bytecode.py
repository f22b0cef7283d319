"""The bytecode of the eager fallback, by which Dynamo's code gives way to the frame's own."""

from __future__ import annotations

import inspect
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.bytecode_transformation import (
    create_call_function,
    create_dup_top,
    create_instruction,
)
from torch._dynamo.codegen import PyCodegen

from transpile.runtime._private import patches
from transpile.runtime._private.trace import Trace

_JUMP = "POP_JUMP_FORWARD_IF_FALSE" if sys.version_info[:2] == (3, 11) else "POP_JUMP_IF_FALSE"


def fall_back_if_none(trace: Trace, is_wanted: Callable[[], bool]) -> None:
    """If the compiled graph then returns None, the frame runs as Python, from its start.

    Dynamo makes its stores after the graph, so the frame's arguments are still as they came.
    `is_wanted` is asked once the graph is compiled.
    """

    def call_graph(compile_graph: Any, *args: Any, **kwargs: Any) -> Any:
        made = compile_graph(*args, **kwargs)
        if is_wanted():
            (made[0] if isinstance(made, tuple) else made).extend(_instructions(trace.output))
        return made

    patches.CALL_GRAPH.wrap(trace.output, call_graph)


def _instructions(output: Any) -> list[Any]:
    code, scope = output.root_tx.f_code, output.root_tx.f_globals
    named = inspect.getargs(code)
    names = [*named.args, *filter(None, (named.varargs, named.varkw))]

    def run(arguments: tuple[Any, ...], cells: tuple[types.CellType, ...]) -> Any:
        given: dict[Any, Any] = dict(zip(names, arguments, strict=True))
        keywords = {name: given[name] for name in named.args[code.co_argcount :]}
        return types.FunctionType(code, scope, closure=cells)(
            *arguments[: code.co_argcount],
            *given.get(named.varargs, ()),
            **keywords,
            **given.get(named.varkw, {}),
        )

    codegen, go_on = PyCodegen(output.root_tx), create_instruction("NOP")
    function = output.install_global("__run_eagerly", torch.compiler.disable(run))
    load = [codegen.create_load, codegen.create_load_deref]
    return [
        create_dup_top(),
        codegen.create_load_const(None),
        create_instruction("IS_OP", arg=0),
        create_instruction(_JUMP, target=go_on),
        create_instruction("POP_TOP"),
        *codegen.load_function_name(function, True),
        *(load[name in code.co_cellvars](name) for name in names),
        create_instruction("BUILD_TUPLE", arg=len(names)),
        *map(codegen.create_load_closure, code.co_freevars),
        create_instruction("BUILD_TUPLE", arg=len(code.co_freevars)),
        *create_call_function(2, False),
        create_instruction("RETURN_VALUE"),
        go_on,
    ]
