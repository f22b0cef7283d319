"""What the supported releases of torch spell differently. Each name here works on all of them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch._C._dynamo import eval_frame
from torch._dynamo import utils, variables
from torch._dynamo.variables import base, lists, misc
from torch._dynamo.variables import iter as iterators

from transpile.runtime._private.supported import RELEASE

NO_OBJECT: Any = getattr(base, "NO_SUCH_SUBOBJ", None) or vars(misc)["NO_SUCH_SUBOBJ"]

ISOLATES_COMPILES = RELEASE >= (2, 13)
"""Whether `torch.compile` takes `isolate_recompiles`."""
KEEPS_LINALG_ERRORS = RELEASE >= (2, 13)
"""Earlier, AOTAutograd takes the check behind `cholesky` or `inv` for dead code."""
LEAVES_NODES_TO_EAGER_KERNELS = RELEASE >= (2, 13)
"""Earlier, Inductor cannot be told to generate no code for one node."""
ROUNDS_ON_THE_CPU = RELEASE >= (2, 13)
"""Earlier, Inductor's C++ kernels ignore `emulate_precision_casts`."""
ENDS_AUTOCAST_ON_FAILURE = RELEASE >= (2, 13)
"""Earlier, a graph that raises leaves its autocast and `no_grad` blocks open."""
SHARES_SUBGRAPHS = RELEASE >= (2, 13)
"""Earlier, `invoke_subgraph` is not known to give the right gradients."""
LITE_MODE_TAKES_EFFECTS = RELEASE < (2, 15)
"""Later, `mode="lite"` takes the effect token of a joint graph for an input, and raises."""

# Earlier, the list iterator also did the jobs of the last two.
SEQUENCE_ITERATORS: tuple[type, ...] = (
    lists.ListIteratorVariable,
    lists.RangeIteratorVariable,
    getattr(lists, "BaseListIteratorVariable", lists.ListIteratorVariable),
    getattr(iterators, "DictViewIterator", lists.ListIteratorVariable),
)

_HOLDERS_OF_OBJECTS = (
    *(variables.NNModuleVariable, variables.UserDefinedClassVariable, misc.LoggingLoggerVariable),
    *(variables.UserDefinedObjectVariable, misc.DebuggingVariable, misc.IgnoredFunctionVariable),
)


def name_of(target: object) -> str:
    """Of a node's function or method. Older releases record `==` as a call of `__eq__`."""
    name = str(getattr(target, "__name__", target))
    if name == "shallow_copy_data_":  # as newer ones record an assignment to `.data`
        return "set_"
    return "eq" if name == "__eq__" and RELEASE < (2, 13) else name


def real_object(value: Any) -> Any:
    """The object that a variable with a source stands for; else NO_OBJECT."""
    if hasattr(value, "get_real_python_backed_value"):
        return value.get_real_python_backed_value()
    if isinstance(value, _HOLDERS_OF_OBJECTS):
        return value.value
    return value.as_python_constant() if value.is_python_constant() else NO_OBJECT


def receiver_of(method: Any) -> Any:
    return method.im_self if RELEASE >= (2, 15) else method.obj


def lookup_of(value: Any) -> tuple[Any, str] | None:
    """The owner and the name of an attribute that Dynamo has put off looking up."""
    if type(value) is getattr(misc, "CallMethodVariable", None):
        return value.obj, value.method_name
    return (value.obj, value.name) if isinstance(value, variables.GetAttrVariable) else None


def built_in_parts(value: Any) -> list[Any]:
    """What holds the items of a subclass of dict, list or the like, if `value` itself does not."""
    names = ("_base_vt", "_dict_vt", "_list_vt", "_set_vt", "_tuple_vt")
    return list(filter(None, map(vars(value).get, names)))


def unpack(tx: Any, container: Any) -> list[Any]:
    if hasattr(utils, "unpack_iterable"):
        return utils.unpack_iterable(tx, container)
    return container.force_unpack_var_sequence(tx)  # type: ignore[no-any-return]


def visit(note: Callable[[Any], None], roots: list[Any], effects: Any) -> None:
    """Shows `note` each variable that `roots` hold, also by way of a store that is waiting."""
    if RELEASE >= (2, 13):
        variables.VariableTracker.visit(note, roots, side_effects=effects)
        return
    seen: dict[int, Any] = {}

    def follow(value: Any) -> None:
        note(value)
        variables.VariableTracker.visit(follow, effects.store_attr_mutations.get(value), seen)

    variables.VariableTracker.visit(follow, roots, seen)


def zipped(iterator: Any) -> list[Any]:
    parts = iterator.iterable.items if hasattr(iterator, "iterable") else iterator.iterables
    return list(parts)


def store_kinds(effects: Any) -> dict[Any, dict[str, Any]]:
    """By owner and name, how each waiting store is to be made. Empty if Dynamo has one way."""
    return effects.attr_mutation_kinds if RELEASE >= (2, 13) else {}


def goes_to_instance_dict(owner: Any, name: str, kind: Any) -> bool:
    """Whether a store of that kind bypasses the descriptors of the owner's class."""
    if kind is not None:
        return kind is base.AttrMutationKind.INSTANCE_DICT
    is_object = isinstance(owner, variables.UserDefinedObjectVariable)
    return bool(is_object and owner.should_skip_descriptor_setter(name))


def has_graphs(code: Any) -> bool:
    count = getattr(eval_frame, "_get_total_cache_entry_count", None)
    return bool((count or eval_frame._debug_get_cache_entry_list)(code))


def invalidate(entry: Any, deleted: Any) -> bool:
    """Puts `deleted` in place of a cache entry's guards. False if they are deleted already."""
    if hasattr(eval_frame, "_invalidate_cache_entry"):
        is_live = type(entry.guard_manager) is not type(deleted)
        return is_live and bool(eval_frame._invalidate_cache_entry(entry.guard_manager, deleted))
    if cache := getattr(entry.guard_manager, "extra_state", None):
        cache.invalidate(entry, deleted)
    return bool(cache)


def record_stacks_of_stores(effects: Any) -> None:
    """Newer releases do so only for their log."""
    effects._capture_user_stacks = True
