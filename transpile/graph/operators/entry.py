"""An operator's name, with every definition that it has had."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from transpile.graph._private.operator_library import Overloads
from transpile.graph.operators.definition import Definition, Opaque
from transpile.graph.operators.signature import Attributes
from transpile.runtime._private.frames import never_compiled


class Entry:
    def __init__(self, module: str, name: str) -> None:
        self.module, self.name = module, name
        self.history: list[Definition] = []
        """A pending backward needs its own definition, and Dynamo's guards need unique ids."""
        self.current: Definition
        self.overloads: Overloads
        """Those of the latest opaque definition."""
        self.handle: Any
        """The latest `Operator`. Earlier ones call the current definition too."""
        self._defined: dict[str, Overloads] = {}

    def adopt(self, definition: Definition) -> None:
        if isinstance(definition, Opaque):
            name = definition.overload
            if name not in self._defined:
                self._defined[name] = Overloads(self.module, self.name, definition, self.history)
            self.overloads = self._defined[name]
        self.history.append(definition)
        self.current = definition
        for overloads in self._defined.values():
            overloads.serve(definition)

    @never_compiled
    def call(self, args: Sequence[Any], kwargs: Attributes) -> Any:
        """Runs an opaque definition, outside Dynamo."""
        definition = self.current
        assert isinstance(definition, Opaque)
        tensors, attributes = definition.signature.bind(args, kwargs)
        promise = definition.promise(tensors, attributes)
        stamp = definition.stamp(tensors, promise) if torch.compiler.is_compiling() else ""
        return promise.rebuild(self.overloads.forward(*tensors, *attributes.values(), stamp))


entries: dict[str, Entry] = {}
"""By full name. They outlive a module that is replaced, as torch's operators do."""
