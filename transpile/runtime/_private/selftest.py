"""Checks that torch still has what the runtime patches, and the private members that it reads.

Importing the other modules checks the names that they import. Whatever slips past both raises
while a site is traced, and that site keeps its graph break.
"""

from __future__ import annotations

import builtins
from inspect import ismodule
from typing import Any

import torch
from torch._dynamo import variables
from torch._dynamo.comptime import ComptimeContext
from torch._dynamo.current_scope_id import current_scope_id, enter_new_scope
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.symbolic_convert import InstructionTranslatorBase, SpeculationEntry
from torch._dynamo.variables.base import ValueMutationNew
from torch._higher_order_ops.effects import has_effects

from transpile.runtime._private import operators, patches, supported

_MEMBERS: dict[type, str] = {
    ComptimeContext: "_i_will_not_complain_if_bc_breaks_InstructionTranslator",
    InstructionTranslatorBase: """_load_global active_generic_context_managers block_stack
        create_call_resume_at debug_locals error_on_graph_break maybe_has_backedge one_graph
        speculation_log symbolic_locals""",
    OutputGraph: """_current_tx input_source_to_var install_global mark_bytecode_tracing_stop
        random_calls register_finalizer_fns should_exit tracers""",
    SpeculationEntry: "instruction_pointer reason",
    SideEffects: "id_to_variable is_modified load_cell store_attr_mutations tensor_hooks",
    variables.ConstDictVariable: "items original_items",
    variables.NestedUserFunctionVariable: "closure defaults f_globals",
}


def run() -> None:
    """Raises RuntimeError, naming what is amiss."""
    supported.check()
    require_patches(vars(patches))
    require(_MEMBERS)
    if supported.RELEASE >= (2, 13):
        require({SideEffects: "attr_mutation_kinds"})
    with enter_new_scope():
        if ValueMutationNew().scope != current_scope_id():
            raise RuntimeError("Dynamo does not record where an object was made")
    if not has_effects(operators.EFFECT):
        raise RuntimeError("operators cannot be given an ordered effect")
    if torch.Tag.pointwise not in torch.ops.aten.add.Tensor.tags:
        raise RuntimeError("operators are not tagged")


def require_patches(table: dict[str, Any]) -> None:
    """`table` has the globals of a module that lists patches."""
    for patch in patches.listed_in(table):
        if patch.applies and patch.is_imported:
            is_builtin = ismodule(patch.target) and hasattr(builtins, patch.attribute)
            require({} if is_builtin else {patch.target: patch.attribute})  # a global may hide one


def require(wanted: dict[Any, str]) -> None:
    """Raises RuntimeError unless each class or module has the members that are named for it."""
    for owner, members in wanted.items():
        initializer = vars(owner).get("__init__")
        set_in_init = initializer.__code__.co_names if initializer else ()
        for name in members.split():
            if not hasattr(owner, name) and name not in set_in_init:
                raise RuntimeError(f"{owner.__name__} has no {name}")
