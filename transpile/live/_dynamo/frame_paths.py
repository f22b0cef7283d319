"""Traces both ways out of a jump in a frame's bytecode, as far as the point where they join."""

from __future__ import annotations

import dis
import re
from collections.abc import Callable, Iterator
from typing import Any

from torch._dynamo import exc

from transpile.runtime._private import hooks, releases, values
from transpile.runtime._private.trace import Trace
from transpile.runtime._private.values import ABSENT, Value
from transpile.runtime._refusal import Refusal

TESTS = list(filter(re.compile(r"POP_JUMP_(\w+_)?IF_(TRUE|FALSE)").fullmatch, dis.opmap))
FORMATS: list[str] = [name for name in ("FORMAT_VALUE", "FORMAT_SIMPLE") if name in dis.opmap]
_EXIT = -1
_RETURNS = "RETURN_CONST", "RETURN_VALUE"
_GOES_ELSEWHERE = re.compile(r"JUMP_(FORWARD|BACKWARD\w*|ABSOLUTE)|RAISE_VARARGS|RERAISE")
Merge = Callable[[Value, Value, str], Value]


class Fork:
    """Made at an instruction with two successors, once its operands are off the stack."""

    def __init__(self, frame: Any, join: int | None = None) -> None:
        self._frame, self._stack, self._blocks = frame, list(frame.stack), list(frame.block_stack)
        self._locals, self._at = dict(frame.symbolic_locals), frame.instruction_pointer
        self._join = self._post_dominator(self._at - 1) if join is None else join
        self._ends: list[tuple[list[Value], dict[str, Value]]] = []

    def follow(self, start: Callable[[], object]) -> None:
        """`start` takes the frame from the fork onto one of the paths."""
        frame, depth = self._frame, len(self._stack)
        frame.stack[:], frame.block_stack[:] = self._stack, self._blocks
        frame.symbolic_locals.clear()
        frame.symbolic_locals.update(self._locals)
        frame.instruction_pointer = self._at
        start()
        while frame.instruction_pointer != self._join and len(frame.stack) >= depth:
            if frame.next_instruction.opname in (*_RETURNS, "YIELD_VALUE"):
                break
            frame.step()
        end = _EXIT if frame.next_instruction.opname in _RETURNS else None
        has_left = len(frame.stack) < depth or (self._join == _EXIT and depth)
        if has_left or self._join not in (end, frame.instruction_pointer):
            raise Refusal("an arm leaves the loop or the `with` block around it")
        if self._join == _EXIT and frame.next_instruction.opname == "RETURN_CONST":
            frame.push(values.constant(frame.next_instruction.argval))
        self._ends.append((frame.stack[depth:], dict(frame.symbolic_locals)))

    def join(self, merge: Merge) -> None:
        """Leaves the frame where the paths meet, with what later code reads merged."""
        frame, ((ours, our_locals), (theirs, their_locals)) = self._frame, self._ends
        made = [
            merge(a.realize(), b.realize(), "the result") for a, b in zip(ours, theirs, strict=True)
        ]
        frame.stack[:] = [*self._stack, *made]
        for name in our_locals | their_locals:
            first, second = our_locals.get(name, ABSENT), their_locals.get(name, ABSENT)
            if first is second:
                continue
            if not self._is_read(name):
                frame.symbolic_locals.pop(name, None)
            elif first is ABSENT or second is ABSENT:
                raise Refusal(f"only one arm binds `{name}`")
            else:
                frame.symbolic_locals[name] = merge(first.realize(), second.realize(), f"`{name}`")
        if self._join == _EXIT and frame.next_instruction.opname == "RETURN_CONST":
            self._return_top()

    def _return_top(self) -> None:
        frame = self._frame
        opnames = [instruction.opname for instruction in frame.instructions]
        if values.is_known_to_be(frame.stack[-1], frame.next_instruction.argval):
            frame.pop()
        elif "RETURN_VALUE" in opnames:
            frame.instruction_pointer = opnames.index("RETURN_VALUE")
        else:
            raise Refusal("the arms return different constants")

    def _successors(self, at: int) -> list[int]:
        instruction = self._frame.instructions[at]
        if instruction.opname in _RETURNS:
            return [_EXIT]
        following = [] if _GOES_ELSEWHERE.fullmatch(instruction.opname) else [at + 1]
        return following + ([self._frame.indexof[instruction.target]] if instruction.target else [])

    def _reached(self, starts: list[int], stops: Callable[[int], bool]) -> Iterator[int]:
        """Nearest first, with the stops themselves."""
        queue = list(dict.fromkeys(starts))
        for at in queue:
            yield at
            if at != _EXIT and not stops(at):
                queue += [one for one in self._successors(at) if one not in queue]

    def _post_dominator(self, fork: int) -> int:
        starts = self._successors(fork)
        for at in self._reached(starts, lambda _: False):
            if _EXIT not in self._reached(starts, at.__eq__):
                return at
        return _EXIT

    def _is_read(self, name: str) -> bool:
        def use_at(at: int) -> str:
            instruction = self._frame.instructions[at]
            is_use = at != _EXIT and "FAST" in instruction.opname and instruction.argval == name
            return instruction.opname if is_use else ""

        uses = set(map(use_at, self._reached([self._join], lambda at: bool(use_at(at)))))
        return bool(uses - {"", "STORE_FAST"}) or "locals" in self._frame.f_code.co_names


def around(
    trace: Trace, opnames: list[str], run: Callable[[Trace, Callable[[], None]], None]
) -> None:
    """Gives `run` the frame that is at one of these instructions, and Dynamo's way to trace it."""

    def handle_with(handle: Any, frame: Any, instruction: Any) -> None:
        run(Trace(frame, is_site=False), lambda: handle(frame, instruction))

    hooks.around_opcodes(trace, opnames, handle_with)


def is_only_iterated(frame: Any) -> bool:
    """Whether the value that the current instruction gives goes to `for` statements alone."""
    instructions, at = frame.instructions, frame.instruction_pointer
    uses = [at]
    if instructions[at].opname == "STORE_FAST":
        name = instructions[at].argval
        loads = (n for n, one in enumerate(instructions) if one.opname.startswith("LOAD_FAST"))
        uses = [n + 1 for n in loads if instructions[n].argval == name]
    return all(
        [one.opname for one in instructions[n : n + 2]] == ["GET_ITER", "FOR_ITER"] for n in uses
    )


def receiver_of(function: Value, method: str) -> Value | None:
    """The object whose method `function` is, if it has that name."""
    lookup = releases.lookup_of(function.realize())
    return lookup[0].realize() if lookup and lookup[1] == method else None


def is_graph_break(error: Exception) -> bool:
    return isinstance(error, exc.Unsupported)
