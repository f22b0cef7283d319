"""The source behind live code, and the code that a repair of it compiles to."""

from __future__ import annotations
import __future__

import ast
import contextlib
import linecache
import warnings
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from types import CodeType
from typing import Any

from transpile.engine.observed import ModuleSource, Repair
from transpile.engine.registry import load_rules
from transpile.findings import RewriteError
from transpile.hook.loader import RewritingLoader
from transpile.observations import Observation
from transpile.settings import SettingsError, SettingsFinder

RUNTIME_NAME = "_transpile_runtime"
"""The global through which code that was repaired in memory reaches the runtime."""

Span = tuple[int, int]
_EXCLUDED = "the settings exclude its file"
_LAZY_ANNOTATIONS = __future__.annotations.compiler_flag


class Unrepairable(Exception):
    """A function cannot be repaired in memory. The message says why."""


@dataclass(frozen=True)
class Request:
    """What is wanted of one outermost function."""

    observed: frozenset[Observation] = frozenset()
    left: frozenset[int] = frozenset()
    """Lines whose sites are not to be repaired."""
    enable: frozenset[str] = frozenset()


class SourceFile:
    def __init__(self, file: str, text: str) -> None:
        self.file, self.text = file, text
        try:
            self._module = ModuleSource(text, RUNTIME_NAME)
            self._settings = SettingsFinder().for_path(Path(file))
        except RewriteError as error:
            raise Unrepairable(f"its source cannot be read: {error}") from None
        except SettingsError as error:
            raise Unrepairable(str(error)) from None
        if self._settings.excludes(Path(file)):
            raise Unrepairable(_EXCLUDED)
        self._compiled: dict[tuple[Span, int], list[CodeType]] = {}

    def span_of(self, line: int) -> Span:
        if span := self._module.span_of(line):
            return span
        raise Unrepairable("it is not inside a `def`")

    def repair(self, span: Span, request: Request) -> Repair:
        settings = self._settings
        try:
            return self._module.repair(
                span[1],
                request.observed,
                request.left,
                ignore=settings.ignore,
                keep=settings.kept(Path(self.file)),
                enable=sorted({*settings.enable, *request.enable}),
            )
        except Exception as error:  # Code that ran without the rewriter must run with it.
            raise Unrepairable(f"the rewriter failed: {type(error).__name__}: {error}") from None

    def is_source_of(self, code: CodeType, span: Span, scope: dict[str, Any]) -> bool:
        """False if the file was edited since, or if some other tool has rewritten the code."""
        key = span, code.co_flags & _LAZY_ANNOTATIONS
        if key not in self._compiled:
            # A notebook compiles each statement by itself, which can give other bytecode.
            alone = [s for s in self.tree.body if s.lineno <= span[1] <= (s.end_lineno or 0)]
            trees = self.tree, ast.Module(alone, [])
            self._compiled[key] = [one for t in trees for one in self.compile(t, span, key[1])]
        if code in self._compiled[key]:
            return True
        loader = scope.get("__loader__")
        hooked = isinstance(loader, RewritingLoader) and loader.get_code(loader.name)
        return bool(hooked and code in nested_in(hooked))

    def compile(self, tree: ast.Module, span: Span, flags: int = 0) -> list[CodeType]:
        """The code of each function in `span`."""
        with quietly():
            try:
                flags |= ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
                module = compile(tree, self.file, "exec", flags, dont_inherit=True)
            except SyntaxError as error:
                raise Unrepairable(f"its source does not compile: {error}") from None
        return [code for code in nested_in(module) if span[0] <= code.co_firstlineno <= span[1]]

    @cached_property
    def tree(self) -> ast.Module:
        with quietly():
            return ast.parse(self.text)


_files: dict[str, SourceFile] = {}


def source_of(file: str) -> SourceFile:
    linecache.checkcache(file)
    text = "".join(linecache.getlines(file))
    if not text:
        raise Unrepairable("its source is not available")
    if file not in _files or _files[file].text != text:
        _files[file] = SourceFile(file, text)
    return _files[file]


def exclusion_of(file: str, is_read: bool) -> str | None:
    """Why the settings turn off the repairs in `file` that need no source."""
    try:
        settings = SettingsFinder().for_path(Path(file))
    except SettingsError as error:
        return str(error)
    if settings.excludes(Path(file)):
        return _EXCLUDED
    names = ["ahead"] if is_read else [rule.name for rule in load_rules() if rule.last_resort]
    return next((f"the settings ignore `{n}`" for n in names if n in settings.ignore), None)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Parsing a file repeats the warnings of its import."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def nested_in(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from nested_in(constant)


def counterpart(code: CodeType, repaired: Collection[CodeType]) -> CodeType | None:
    """The repaired form of a function. Python binds a closure by position, so it must be equal."""

    def identity(code: CodeType) -> object:
        arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        return code.co_name, code.co_firstlineno, arguments, code.co_freevars

    matches = [other for other in repaired if identity(other) == identity(code)]
    return matches[0] if len(set(matches)) == 1 else None
