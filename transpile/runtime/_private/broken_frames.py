"""The frames that are running at a site, and what Dynamo would have made of each at a break."""

from __future__ import annotations

import inspect
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch._dynamo import variables
from torch.utils import _device

from transpile.runtime._private.frames import RUNTIME_FOLDER
from transpile.runtime._private.surroundings import handlers
from transpile.runtime._private.trace import Trace

DEFAULT_DEVICE_FILE = _device.__file__
"""Under `set_default_device`, each call of torch goes through a frame in this file."""
_RETURNS = "RETURN_CONST", "RETURN_VALUE"
_HOLDERS = variables.BaseListVariable, variables.ConstDictVariable, variables.IteratorVariable


class BrokenFrame(NamedTuple):
    """A function that was running at a site."""

    file: str
    lines: range
    is_eager: bool
    """Whether Dynamo would have given up on it, as it does for a break in a loop."""
    lines_under_except: frozenset[int]

    def holds(self, file: str, line: int) -> bool:
        return file == self.file and line in self.lines


def around(
    trace: Trace, known: Mapping[types.CodeType, BrokenFrame]
) -> Iterator[tuple[types.CodeType, BrokenFrame]]:
    """The frames around a site, where they tell more than is `known`."""
    own = [tx for tx in trace.frames() if not tx.f_code.co_filename.startswith(RUNTIME_FOLDER)]
    is_lost, with_generator = trace.loses_frame, set(_with_generator(own))
    for tx in own:
        code, earlier = tx.f_code, known.get(tx.f_code)
        is_eager, is_lost = is_lost or tx in with_generator or _cannot_resume(tx), False
        if earlier is None or (is_eager and not earlier.is_eager):
            lines = [line for _, _, line in code.co_lines() if line]
            span = range(min(lines), max(lines) + 1)
            yield code, BrokenFrame(code.co_filename, span, is_eager, _lines_under_except(tx))


def _cannot_resume(tx: Any) -> bool:
    if tx.active_generic_context_managers or any(handlers(tx)):
        return True
    if not all(block.can_restore() for block in tx.block_stack):
        return True
    for instruction in tx.instructions[tx.instruction_pointer :]:
        if instruction.opname in _RETURNS:
            break
        if instruction.target and tx.indexof[instruction.target] < tx.instruction_pointer:
            return True
    return False


def _with_generator(frames: list[Any]) -> Iterator[Any]:
    """Those that a break would find with an unfinished generator, which Dynamo cannot rebuild.

    A caller breaks ahead of its call, so it counts if it has passed on a generator.
    """
    for tx in frames:
        if _is_generator(tx.f_code):
            yield from (tx, tx.parent)
        generators = list(_generators_in(tx))
        if tx.current_instruction.opname == "CALL_FUNCTION_EX":
            is_site = tx is frames[0]
            if _unpacks_generator(tx) or (is_site and (generators or _unpacks_result(tx))):
                yield tx
        for generator in generators:
            if generator.current_instruction.opname not in _RETURNS:
                yield tx
            if generator.parent is not tx:
                yield generator.parent


def _is_generator(code: object) -> bool:
    return isinstance(code, types.CodeType) and bool(code.co_flags & inspect.CO_GENERATOR)


def _lines_of_call(tx: Any) -> range:
    positions = tx.current_instruction.positions
    return range(tx.lineno, (positions.end_lineno if positions else tx.lineno) + 1)


def _unpacks_generator(tx: Any) -> bool:
    """As in `f(*(x.sum() for x in xs))`."""
    inner = filter(_is_generator, tx.f_code.co_consts)
    return any(code.co_firstlineno in _lines_of_call(tx) for code in inner)


def _unpacks_result(tx: Any) -> bool:
    """As in `defer(print)(*map(len, xs))`. That iterator is gone, and may have held a generator."""
    earlier, lines = tx.instructions[: tx.indexof[tx.current_instruction]], _lines_of_call(tx)
    names = [one.opname for one in earlier if one.starts_line in lines]
    # Beside other arguments, it is used up ahead of the call.
    return "LIST_EXTEND" not in names and sum(name.startswith("CALL") for name in names) > 1


def _generators_in(tx: Any) -> Iterator[Any]:
    """The translator of each. `isinstance` would make Dynamo guard an unused variable.

    `releases.visit` would also walk through each module that the frame holds, at every site.
    """
    held, seen = [*tx.stack, *tx.symbolic_locals.values()], set()
    while held:
        kind = type(value := held.pop())
        if id(value) in seen:
            continue
        seen.add(id(value))
        if issubclass(kind, variables.LocalGeneratorObjectVariable):
            yield value.inline_tracer
        elif issubclass(kind, _HOLDERS):
            held += vars(value).values()
        elif issubclass(kind, list | dict):
            held += value.values() if issubclass(kind, dict) else value
        elif kind is variables.CellVariable:  # Arms turn locals into cells.
            held += tx.output.side_effects.store_attr_mutations.get(value, {}).values()


def _lines_under_except(tx: Any) -> frozenset[int]:
    if sys.version_info < (3, 11):
        has_try = any(instruction.opname == "SETUP_FINALLY" for instruction in tx.instructions)
        return frozenset(line for _, _, line in tx.f_code.co_lines() if line and has_try)
    caught = (one for one in tx.instructions if one.positions and "except" in handlers(tx, one))
    return frozenset(instruction.positions.lineno for instruction in caught)
