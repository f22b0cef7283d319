"""Notices a number from a tensor in `flag is True` or `type(n) is int`, which no symbol can do."""

from __future__ import annotations

import ast
import inspect
import linecache
import re
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch

from transpile.live._dynamo import export_symbols, unbacked
from transpile.live.export.parsed_modules import parsed
from transpile.runtime._private import exports, nodes
from transpile.runtime._refusal import ExportRefusal

_MAY_COMPARE = re.compile(r"\b(is|not|case)\s+(True|False)\b|\b(True|False)\s+is\b|\btype\(")
_COMPUTED = object()


class ComparedSymbol(ExportRefusal):
    """The next trace may read these symbols as constants."""

    symbols: set[unbacked.Symbol]


class _Operand(NamedTuple):
    expr: ast.expr
    kinds: tuple[type, ...]
    """The symbolic numbers that would give another answer than Python's."""


class Identities:
    """For one trace, whose line tracer reports to it."""

    def __init__(self) -> None:
        self._operands: dict[int, list[_Operand]] = {}
        self.found: ComparedSymbol | None = None

    def meet(self, code: CodeType) -> None:
        """Its inner functions count too, since Dynamo may trace an arm that never runs."""
        lines = list(_lines_of(code))
        span = range(min(lines), max(lines) + 1)
        source = linecache.getlines(code.co_filename)[span.start - 1 : span.stop - 1]
        if _MAY_COMPARE.search("".join(source)):
            parents = parsed(code.co_filename).parents
            operands = (one for node in parents for one in _operands_of(node))
            self._operands[id(code)] = [one for one in operands if one.expr.lineno in span]

    def watches(self, frame: FrameType | None) -> bool:
        return bool(frame and self._operands.get(id(frame.f_code)))

    def check_variables(self, frame: FrameType) -> None:
        for operand in self._operands.get(id(frame.f_code), ()):
            self._check(frame, operand, _value_of(operand.expr, frame))

    def check_result(self, caller: FrameType, result: object) -> None:
        """Methods of tensors and of symbols also return through Python functions."""
        for operand in self._operands.get(id(caller.f_code), ()):
            expr = operand.expr
            is_running = expr.lineno <= caller.f_lineno <= (expr.end_lineno or 0)
            if is_running and _value_of(expr, caller) is _COMPUTED:
                for leaf in nodes.leaves(result):
                    self._check(caller, operand, leaf)

    def _check(self, frame: FrameType, operand: _Operand, value: object) -> None:
        if not self.found and type(value) in operand.kinds and unbacked.symbols_in(value):
            self.found = ComparedSymbol(
                frame.f_code.co_filename,
                operand.expr.lineno,
                "a number from a tensor, or its type, is compared with `is`",
                "test its truth, or use `isinstance`",
            )
            self.found.symbols = export_symbols.traced_symbols_in(value)


def _lines_of(code: CodeType) -> Iterator[int]:
    yield code.co_firstlineno
    yield from (line for _, _, line in code.co_lines() if line)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _lines_of(inner)


def _operands_of(node: ast.AST) -> Iterator[_Operand]:
    match node:
        case ast.Compare(left, [ast.Is() | ast.IsNot()], [ast.Constant(bool())]):
            yield _Operand(left, (torch.SymBool,))
        case ast.Compare(ast.Constant(bool()), [ast.Is() | ast.IsNot()], [right]):
            yield _Operand(right, (torch.SymBool,))
        case ast.Compare(left, _, others):
            for side in (left, *others):
                match side:
                    case ast.Call(ast.Name("type"), [argument]):
                        yield _Operand(argument, exports.SYMBOLS)
        case ast.Match(subject, cases):
            parts = (part for case in cases for part in ast.walk(case.pattern))
            if any(isinstance(one, ast.MatchSingleton) and one.value is not None for one in parts):
                yield _Operand(subject, (torch.SymBool,))


def _value_of(expr: ast.expr, frame: FrameType) -> Any:
    """It runs none of the model's code."""
    match expr:
        case ast.Constant(value):
            return value
        case ast.Name(name):
            return frame.f_locals.get(name)
        case ast.Attribute(owner, name) if (held := _value_of(owner, frame)) is not _COMPUTED:
            found = inspect.getattr_static(held, name, _COMPUTED)
            if inspect.ismemberdescriptor(found) or isinstance(held, tuple):
                return getattr(held, name, None)
            return _COMPUTED if hasattr(type(found), "__get__") else found
        case ast.Subscript(owner, key) | ast.Call(ast.Attribute(owner, "get"), [key, *_]):
            held, at = _value_of(owner, frame), _value_of(key, frame)
            if isinstance(held, dict) and type(at) in (int, str):
                return dict.get(held, at)
            if type(held) in (list, tuple) and type(at) is int and -len(held) <= at < len(held):
                return held[at]
    return _COMPUTED
