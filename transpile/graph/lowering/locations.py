"""Finds the line of the user's source behind a node."""

from __future__ import annotations

import os
import re
from pathlib import Path

import torch
from torch.fx import GraphModule, Node

_FRAME = re.compile(r'File "([^"]+)", line (\d+)[^\n]*(?:\n +(\w+)(?=[ :]))?')
_LIBRARIES = f"{torch.__path__[0]}{os.sep}", f"{Path(__file__).parents[2]}{os.sep}"


class Locations:
    """Decomposing runs a block, such as `no_grad`, as generated code, and its nodes then point
    into that code. So this keeps the nodes of the blocks, by generated file and variable."""

    def __init__(self, original: GraphModule) -> None:
        self._generated = {
            (module.forward.__code__.co_filename, node.name): node
            for module in original.modules()
            if isinstance(module, GraphModule) and hasattr(module.forward, "__code__")
            for node in module.graph.nodes
        }

    def of(self, node: Node) -> str | None:
        for file, line, variable in reversed(_FRAME.findall(node.stack_trace or "")):
            source = self._generated.get((file, variable))
            if source is not None and source is not node and (found := self.of(source)):
                return found
            if not file.startswith(("<eval_with_key>", *_LIBRARIES)):
                return f"{file}:{line}"
        return None
