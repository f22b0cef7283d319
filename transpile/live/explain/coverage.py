"""Branch coverage of an eager run, and the lines at which it reads a tensor's data."""

from __future__ import annotations

import ast
import collections
import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch

from transpile.live.explain.statements import Conditional
from transpile.live.files import is_internal
from transpile.observations import BreakKind

_Position = tuple[int | None, ...]
"""First line, last line, first column, last column. Python 3.10 knows only the line."""

_READS = {
    **dict.fromkeys(("__bool__", "__contains__", "allclose", "equal"), BreakKind.BRANCH),
    **dict.fromkeys(("__float__", "__index__", "__int__", "item", "tolist"), BreakKind.SCALAR),
    **dict.fromkeys(("masked_select", "nonzero", "unique"), BreakKind.SIZE),
}


class Visit(NamedTuple):
    function: str
    tensors: frozenset[str]


class Coverage:
    """Looks only at the files in `conditionals`."""

    def __init__(self, conditionals: Mapping[str, Sequence[Conditional]]) -> None:
        self.taken = collections.Counter[tuple[Conditional, bool]]()
        self.visits: dict[tuple[str, int], Visit] = {}
        self.reads: dict[tuple[str, int], BreakKind] = {}
        """Where Python looked at a tensor's data."""
        self._conditionals = conditionals
        self._positions: dict[CodeType, list[_Position]] = {}

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        debugger = sys.gettrace()
        sys._getframe().f_trace_opcodes = True  # Python 3.12 must hear of this before it starts.
        with _Reads(self.reads):
            sys.settrace(self._enter)
            try:
                yield
            finally:
                sys.settrace(debugger)

    def _enter(self, frame: FrameType, event: str, _: object) -> Callable[..., Any] | None:
        code = frame.f_code
        if code.co_filename not in self._conditionals:
            return None
        if code not in self._positions:
            self._positions[code] = list(code.co_positions()) if sys.version_info >= (3, 11) else []
        positions, conditionals = self._positions[code], self._conditionals[code.co_filename]
        tested: set[Conditional] = set()

        def step(frame: FrameType, event: str, _: object) -> Callable[..., Any]:
            if event == "line" and (code.co_filename, frame.f_lineno) not in self.visits:
                self.visits[code.co_filename, frame.f_lineno] = _visit(frame)
            elif event == "exception":
                tested.clear()
            elif event == "return":  # An `if` that ends its function was false.
                self.taken.update((node, False) for node in tested)
                tested.clear()
            elif event == "opcode":
                here = positions[frame.f_lasti // 2] if positions else (frame.f_lineno,) * 2
                for node in conditionals if here[0] else ():
                    self._note(node, here, tested)
            return step

        frame.f_trace, frame.f_trace_opcodes = step, True  # Python 3.13 needs this order.
        return step

    def _note(self, node: Conditional, here: _Position, tested: set[Conditional]) -> None:
        """The first instruction after a test, other than its own jump, shows where it led."""
        if _is_within(here, node.test, node.test):
            tested.add(node)
        elif node in tested and not _is_jump_of(node, here):
            self.taken[node, _is_within(here, *_ends(node))] += 1
            tested.remove(node)


def can_follow(node: Conditional) -> bool:
    """Python 3.10 cannot tell a test from an arm on the same line."""
    first, last = _ends(node)
    is_apart = (
        first.lineno > (node.test.end_lineno or 0) or (last.end_lineno or 0) < node.test.lineno
    )
    return is_apart or sys.version_info >= (3, 11)


class _Reads(torch.overrides.TorchFunctionMode):
    def __init__(self, reads: dict[tuple[str, int], BreakKind]) -> None:
        super().__init__()
        self._reads = reads

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        kind = _READS.get(name)
        if name in ("__getitem__", "__setitem__") and _has_mask(args[1]):
            kind = BreakKind.SIZE
        frame: FrameType | None = sys._getframe() if kind else None
        while frame and is_internal(frame.f_code.co_filename):
            frame = frame.f_back
        if frame and kind:
            self._reads.setdefault((frame.f_code.co_filename, frame.f_lineno), kind)
        return func(*args, **(kwargs or {}))


def _has_mask(index: object) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    return any(isinstance(part, torch.Tensor) and part.dtype == torch.bool for part in parts)


def _visit(frame: FrameType) -> Visit:
    tensors = (
        name for name, value in frame.f_locals.items() if issubclass(type(value), torch.Tensor)
    )
    code = frame.f_code
    return Visit(getattr(code, "co_qualname", code.co_name), frozenset(tensors))


def _is_jump_of(node: Conditional, here: _Position) -> bool:
    return here[::2] == (node.lineno, node.col_offset) and not _is_within(here, *_ends(node))


def _ends(node: Conditional) -> tuple[ast.expr | ast.stmt, ast.expr | ast.stmt]:
    """Of the arm for a true test."""
    return (node.body[0], node.body[-1]) if isinstance(node.body, list) else (node.body, node.body)


def _is_within(here: Any, first: ast.expr | ast.stmt, last: ast.expr | ast.stmt) -> bool:
    if len(here) < 4 or here[2] is None:
        return bool(first.lineno <= here[0] <= (last.end_lineno or 0))
    start, end = (first.lineno, first.col_offset), (last.end_lineno, last.end_col_offset)
    return bool(start <= (here[0], here[2]) and (here[1], here[3]) <= end)
