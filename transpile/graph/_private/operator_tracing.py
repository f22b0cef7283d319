"""A call of a registered operator, as Dynamo traces it.

Arguments are bound and the kernel is run as ordinary Python, at compile time. So a kernel need not
be traceable, and the graph gets one node and one guard.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch._dynamo import exc, variables
from torch._dynamo.comptime import ComptimeContext, comptime
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.variables import VariableTracker

from transpile.graph._private import trees
from transpile.graph.operators.definition import Opaque

_TITLE = "Wrong use of a registered operator"


def bind(definition: Any, args: Any, kwargs: Any) -> Any:
    """The tensors and attributes for an inline function."""
    found = None
    comptime(_bind)
    return found


def call(definition: Any, overloads: Any, args: Any, kwargs: Any) -> Any:
    found: Any = None
    comptime(_call)
    leaves, spec = found
    return leaves[0] if spec is None else trees.rebuilt(spec, iter(leaves))


class _Call:
    def __init__(self, context: ComptimeContext) -> None:
        self.tx: Any = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
        self._variables: dict[int, VariableTracker] = {}
        self.definition = self.fixed("definition")
        args = [self._value(one) for one in self._local("args").items]
        keywords = self._local("kwargs").keys_as_python_constant()
        kwargs = {name: self._value(one) for name, one in keywords.items()}
        try:
            self.tensors, self.attributes = self.definition.signature.bind(args, kwargs)
            if isinstance(self.definition, Opaque):
                self.promise = self.definition.promise(self.tensors, self.attributes)
        except Exception as error:  # After the break, the call runs eagerly and raises it.
            text = " ".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())])
            exc.unimplemented(
                gb_type=_TITLE, context=self.definition.name, explanation=text, hints=[]
            )

    def fixed(self, name: str) -> Any:
        """A local object. If another takes its place, Dynamo compiles again."""
        variable = self._local(name)
        if variable.source:
            install_guard(variable.source.make_guard(GuardBuilder.ID_MATCH))
        return variable.value

    def variable(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor | torch.SymInt):
            return self._variables[id(value)]
        if isinstance(value, tuple):
            return variables.TupleVariable(list(map(self.variable, value)))
        return VariableTracker.build(self.tx, value)

    def give(self, parts: Sequence[Any]) -> None:
        self.tx.symbolic_locals["found"] = VariableTracker.build(self.tx, tuple(parts))

    def _local(self, name: str) -> Any:
        return self.tx.symbolic_locals[name].realize()

    def _value(self, variable: Any) -> Any:
        variable = variable.realize()
        if isinstance(variable, variables.NumpyNdarrayVariable):
            exc.unimplemented(
                gb_type=_TITLE,
                context=self.definition.name,
                explanation=f"operator {self.definition.name}: got a NumPy value, which Dynamo "
                "cannot pass on. Give it tensors and Python numbers",
                hints=[],
            )
        if variable.is_tensor() or isinstance(variable, variables.SymNodeVariable):
            value = variable.as_proxy().node.meta["example_value"]
            self._variables[id(value)] = variable
            return value
        if isinstance(variable, variables.ListVariable | variables.TupleVariable):
            return [self._value(one) for one in variable.unpack_var_sequence(self.tx)]
        if variable.is_python_constant():
            return variable.as_python_constant()
        return type(variable.python_type_name(), (), {})()  # only to be named in an error


def _bind(context: ComptimeContext) -> None:
    site = _Call(context)
    attributes = {name: site.variable(value) for name, value in site.attributes.items()}
    site.give([site.variable(tuple(site.tensors)), attributes])


def _call(context: ComptimeContext) -> None:
    site = _Call(context)
    promise, target = site.promise, site.fixed("overloads").forward
    values = [
        *site.tensors,
        *site.attributes.values(),
        site.definition.stamp(site.tensors, promise),
    ]
    operator = variables.TorchInGraphFunctionVariable(target)
    result = operator.call_function(site.tx, list(map(site.variable, values)), {})
    flat = iter(result.unpack_var_sequence(site.tx))
    leaves = [leaf and next(flat) for leaf in promise.leaves]
    site.give([leaves, None if promise.spec.is_leaf() else promise.spec])
