"""Free-variable analysis: reads from a lambda's bytecode what it needs from outside."""

from __future__ import annotations

import dis
import inspect
import types
from collections.abc import Iterator

Uses = dict[str, "Uses"]
"""The attributes that are read off a value. The key `ITSELF` marks any other use."""
ITSELF = ""
_NOISE = {"EXTENDED_ARG", "PRECALL", "PUSH_NULL"}
_READS = {"bool", "float", "int", "item", "tolist"}


def reads_of(code: types.CodeType) -> Uses:
    """How `code` uses each global and each variable of its closure."""
    reads: Uses = {}
    for path in _paths(code, set(code.co_freevars)):
        uses = reads
        for name in (*path, ITSELF):
            uses = uses.setdefault(name, {})
    return reads


def names_in(code: types.CodeType) -> set[str]:
    return set(code.co_names).union(*map(names_in, _nested(code)))


def reads_in_generator(code: types.CodeType) -> bool:
    """Whether a generator expression in `code` yields numbers from tensors, or text to join."""
    return any(
        "join" in code.co_names or not _READS.isdisjoint(names_in(inner))
        for inner in _nested(code)
        if inner.co_flags & inspect.CO_GENERATOR
    )


def describe(constant: object) -> object:
    """Differs if the code differs, and has the same `repr` in every process."""
    if isinstance(constant, types.CodeType):
        return constant.co_code, constant.co_names, list(map(describe, constant.co_consts))
    return sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant


def _nested(code: types.CodeType) -> list[types.CodeType]:
    return [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]


def _paths(code: types.CodeType, free: set[str]) -> Iterator[list[str]]:
    """The outer variables that `code` reads, each with the attributes that it goes on to read."""
    path: list[str] = []
    previous: list[str] = []
    for instruction in dis.get_instructions(code):
        name, argument = instruction.opname, instruction.argval
        if name in _NOISE:
            continue
        if path and not instruction.is_jump_target:
            if name in ("LOAD_ATTR", "LOAD_METHOD"):
                path.append(argument)
                continue
            if previous == ["type"] and name in ("CALL", "CALL_FUNCTION") and argument == 1:
                path.append("__class__")
                previous = []
                continue
        if path:
            yield path
        is_outer = name == "LOAD_GLOBAL" or (name == "LOAD_DEREF" and argument in free)
        previous, path = path, [argument] if is_outer else []
    for inner in _nested(code):
        yield from _paths(inner, free.intersection(inner.co_freevars))
