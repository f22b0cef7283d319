"""Finds the code that TorchScript or Triton compiles.

Both compile from source text and neither can compile the runtime, so that code must stay as it
is. Where in doubt this errs towards "scripted", which costs a repair and never breaks a program.
"""

from __future__ import annotations

import ast
import keyword
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

from transpile.analysis.python.imports import Imports
from transpile.analysis.python.syntax import (
    Definition,
    Function,
    arguments_of,
    parameters_of,
    path_of,
)

_LEAVES = frozenset({ast.Name, ast.Constant, ast.Load, ast.Store, ast.alias})

# Matched at the end of a full name, since libraries re-export `torch` and `triton`.
_JIT = r"(?:^|\.)torch\.(?:jit(?:\._\w+)?|_jit_internal)\."
_COMPILERS = "script|_?script_if_tracing|interface|_overload|boolean_dispatch"
_COMPILED_METHODS = "script_method|export|_overload_method"
_HINTS = "is_scripting|annotate|isinstance|Attribute|Final|fork"
_COMPILER = re.compile(
    rf"{_JIT}(?:{_COMPILERS})$" r"|(?:^|\.)triton\.(?:\w+\.)*(?:jit|autotune|heuristics)$"
)
_COMPILED_METHOD = re.compile(rf"{_JIT}(?:{_COMPILED_METHODS})$")
_UNCOMPILED = re.compile(rf"{_JIT}(?:unused|ignore)$")
_SCRIPT_MODULE = re.compile(rf"{_JIT}ScriptModule$")
_HINT = re.compile(rf"{_JIT}(?:{_HINTS})$")
_CLASS_HINTS = frozenset({"__constants__", "__jit_unused_properties__", "__prepare_scriptable__"})
_TELLTALES = _CLASS_HINTS | {"jit", "_jit_internal", "triton"}
# A name that is followed by a word other than a keyword is prose, as in "torch.jit tracing".
_HARMLESS = rf"\.(?:is_tracing|trace)| (?!(?:{'|'.join(keyword.kwlist)})\b)[a-z]"
_TELLTALE = re.compile(rf"\b(?:{'|'.join(sorted(_TELLTALES))})\b(?!{_HARMLESS})")
# These begin with fixed text, which makes a search quick.
_JIT_WORD = r"jit\w*(?: import| as |(?:\.\w+)?\.(?:{})\b)"
_HINT_WORD = re.compile(_JIT_WORD.format(f"{_HINTS}|unused|ignore"))
_COMPILER_WORD = re.compile(_JIT_WORD.format(f"{_COMPILERS}|{_COMPILED_METHODS}|ScriptModule"))
LEAST_SIGNS = ("jit", *sorted(_CLASS_HINTS))
"""Text without any of these passes neither `may_hint` nor `may_compile`."""


def scripted_names(tree: ast.Module) -> frozenset[str]:
    """The qualified names of the functions and classes in `tree` that must stay scriptable."""
    graph = ScriptGraph(tree)
    return graph.reach(graph.compiled() | graph.hinted()).defined


def may_script(source: str) -> bool:
    """A quick test on text. If it fails, this module has nothing compiled on its own account."""
    # Substring search is far quicker than the pattern, and rules out most files.
    return any(word in source for word in _TELLTALES) and _TELLTALE.search(source) is not None


def may_hint(source: str) -> bool:
    """The same for code that is written so that someone else can script it."""
    return bool(_HINT_WORD.search(source)) or any(word in source for word in _CLASS_HINTS)


def may_compile(source: str) -> bool:
    """The same for a module that hands something to a compiler."""
    return bool(_COMPILER_WORD.search(source)) or "triton.jit" in source


@dataclass(frozen=True)
class Reference:
    """A qualified name in this module or, if `imported`, the full name of something elsewhere."""

    name: str
    imported: bool = False
    inherited: bool = False
    """It is imported to serve as a base class."""


@dataclass(frozen=True)
class Reach:
    """What compiling some names compiles: definitions here, and names from other modules."""

    defined: frozenset[str]
    imported: frozenset[Reference]


class ScriptGraph:
    """Which names of a module refer to which.

    Variables and `self.x` attributes have qualified names just as definitions do, so
    `m = Model(); torch.jit.script(m)` is a path like any other.
    """

    def __init__(self, tree: ast.Module) -> None:
        self._imports = Imports(tree)
        self._definitions: dict[str, list[Definition]] = defaultdict(list)
        self._classes: set[str] = set()
        # What each variable is given, with the scope in which to read that.
        self._values: dict[str, list[tuple[ast.expr, str]]] = defaultdict(list)
        self._nodes = list(_scoped_nodes(tree))
        for node, scope in self._nodes:
            self._record(node, scope)

    @property
    def definitions(self) -> Collection[str]:
        """The qualified names of all functions and classes."""
        return self._definitions.keys()

    def compiled(self) -> set[Reference]:
        """What this module hands to a compiler."""
        found: set[Reference] = set()
        wrappers = self._wrappers()
        for node, scope in self._nodes:
            if isinstance(node, Definition):
                found.update(map(Reference, self._declared(node, scope, wrappers)))
            elif isinstance(node, ast.Call) and self._compiles(node.func, scope, wrappers):
                for argument in arguments_of(node):
                    found.update(self._references(argument, scope))
        return found

    def hinted(self) -> set[Reference]:
        """What is written so that someone else can script it."""
        found = {
            name
            for name in self._classes
            if any(self._binds(f"{name}.{hint}") for hint in _CLASS_HINTS)
        }
        for node, scope in self._nodes:
            if isinstance(node, ast.Call | ast.Subscript):
                callee = node.value if isinstance(node, ast.Subscript) else node
                if self._is(_HINT, callee, scope):
                    found.add(self._class_of(scope) or scope)
            elif isinstance(node, Function) and scope in self._classes:
                found.update(scope for d in node.decorator_list if self._is(_UNCOMPILED, d, scope))
        return set(map(Reference, found))

    def reach(self, start: Iterable[Reference]) -> Reach:
        """Everything that is compiled along with `start`."""
        seen = set(start)
        pending = list(seen)
        while pending:
            reference = pending.pop()
            if not reference.imported:
                new = set(self._successors(reference.name)) - seen
                seen |= new
                pending.extend(new)
        local = {reference.name for reference in seen if not reference.imported}
        return Reach(
            defined=frozenset(name for name in local if self._is_compilable(name)),
            imported=frozenset(reference for reference in seen if reference.imported),
        )

    def _record(self, node: ast.AST, scope: str) -> None:
        match node:
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                self._definitions[_join(scope, node.name)].append(node)
                if isinstance(node, ast.ClassDef):
                    self._classes.add(_join(scope, node.name))
            case ast.arg(arg=name, annotation=annotation):
                values = self._values[_join(scope, name)]
                if annotation:
                    values.append((annotation, _parent(scope)))
            case ast.Assign(targets=targets, value=value):
                for target in targets:
                    self._assign(target, value, scope)
            case (
                ast.AnnAssign(target=target, value=ast.expr() as value)
                | ast.AugAssign(target=target, value=value)
                | ast.NamedExpr(target=target, value=value)
                | ast.For(target=target, iter=value)
                | ast.comprehension(target=target, iter=value)
            ):
                self._assign(target, value, scope)
            case ast.Call(
                func=ast.Attribute(
                    value=target, attr="append" | "extend" | "insert" | "add_module" | "update"
                )
            ):
                for argument in arguments_of(node):
                    self._assign(target, argument, scope)

    def _assign(self, target: ast.expr, value: ast.expr, scope: str) -> None:
        match target:
            case ast.Name(id=name):
                self._values[_join(scope, name)].append((value, scope))
            case ast.Attribute(value=ast.Name(id="self"), attr=name) if self._class_of(scope):
                self._values[_join(self._class_of(scope), name)].append((value, scope))
            case ast.Attribute(value=whole) | ast.Subscript(value=whole):
                self._assign(whole, value, scope)
            case ast.Tuple(elts=parts) | ast.List(elts=parts):
                for part in parts:
                    self._assign(part, value, scope)

    def _wrappers(self) -> set[str]:
        """The functions that hand one of their own parameters to a compiler."""
        found = set()
        for node, scope in self._nodes:
            if isinstance(node, ast.Call) and self._compiles(node.func, scope, ()):
                used = {
                    n.id for a in arguments_of(node) for n in ast.walk(a) if type(n) is ast.Name
                }
                functions = (f for f in self._definitions.get(scope, ()) if isinstance(f, Function))
                given = {arg.arg for function in functions for arg in parameters_of(function)}
                if used & given - {"self"}:
                    found.add(scope)
        return found

    def _declared(self, node: Definition, scope: str, wrappers: Collection[str]) -> Iterator[str]:
        """The names that the decorators and base classes of `node` mark as compiled."""
        name = _join(scope, node.name)
        for decorator in node.decorator_list:
            if self._compiles(decorator, scope, wrappers):
                yield name
            elif self._is(_COMPILED_METHOD, decorator, scope):
                yield scope if scope in self._classes else name
        if name in self._classes and self._is_script_module(name):
            yield name

    def _is_script_module(self, name: str) -> bool:
        lineage = [name]
        for ancestor in lineage:
            for node in self._definitions.get(ancestor, ()):
                for base in node.bases if isinstance(node, ast.ClassDef) else ():
                    if self._is(_SCRIPT_MODULE, base, _parent(ancestor)):
                        return True
                    local = self._lookup(path_of(base), _parent(ancestor))
                    if local and local not in lineage:
                        lineage.append(local)
        return False

    def _compiles(self, callee: ast.expr, scope: str, wrappers: Collection[str]) -> bool:
        if self._is(_COMPILER, callee, scope):
            return True
        return bool(wrappers) and self._lookup(path_of(callee), scope) in wrappers

    def _is(self, pattern: re.Pattern[str], expr: ast.expr, scope: str) -> bool:
        """Whether `expr`, or what it calls, is a name that `pattern` matches."""
        if not (path := path_of(getattr(expr, "func", expr))):
            return False
        head, dot, rest = path.partition(".")
        meanings = [self._imports.names.get(head, head)]
        meanings += [prefix + head for prefix in self._imports.starred]
        # An alias such as `script = torch.jit.script if ENABLED else identity`.
        for value, _ in self._values.get(self._lookup(head, scope) or "", ()):
            options = [value.body, value.orelse] if isinstance(value, ast.IfExp) else [value]
            meanings += filter(None, map(self._imports.resolve, options))
        return any(pattern.search(meaning + dot + rest) for meaning in meanings)

    def _is_compilable(self, name: str) -> bool:
        return any(
            not any(self._is(_UNCOMPILED, d, _parent(name)) for d in node.decorator_list)
            for node in self._definitions.get(name, ())
        )

    def _successors(self, name: str) -> Iterator[Reference]:
        if name and not self._binds(name):
            # A name given from outside: an inherited member, or else a re-export.
            owner, _, member = name.rpartition(".")
            if owner in self._classes:
                for base in self._bases(owner):
                    yield Reference(f"{base.name}.{member}", base.imported)
            else:
                yield from self._resolve(name, "")
        for value, scope in self._values.get(name, ()):
            yield from self._references(value, scope)
        if not self._is_compilable(name):
            return
        yield from self._bases(name)
        for node in self._definitions[name]:
            if isinstance(node, Function):
                yield from self._references(node.args, _parent(name))
            for statement in node.body:
                yield from self._references(statement, name)

    def _bases(self, name: str) -> Iterator[Reference]:
        for node in self._definitions.get(name, ()):
            for expr in node.bases if isinstance(node, ast.ClassDef) else ():
                for base in self._references(expr, _parent(name)):
                    yield Reference(base.name, base.imported, inherited=base.imported)

    def _references(self, root: ast.AST, scope: str) -> Iterator[Reference]:
        stack = [root]
        while stack:
            node = stack.pop()
            if isinstance(node, Definition):
                yield Reference(_join(scope, node.name))
            elif isinstance(node, ast.expr) and (path := path_of(node)):
                yield from self._resolve(path, scope)
            else:
                stack.extend(ast.iter_child_nodes(node))

    def _resolve(self, path: str, scope: str) -> Iterator[Reference]:
        if local := self._lookup(path, scope):
            yield Reference(local)
        head, dot, rest = path.partition(".")
        if head in self._imports.names:
            yield Reference(self._imports.names[head] + dot + rest, imported=True)
        elif not local:
            for prefix in self._imports.starred:
                yield Reference(prefix + path, imported=True)

    def _lookup(self, path: str | None, scope: str) -> str | None:
        """The qualified name that the dotted name `path` most nearly denotes in `scope`."""
        if path is None:
            return None
        head, *rest = path.split(".")
        name = self._class_of(scope) if head in ("self", "cls") else ""
        if not name:
            while scope and not self._binds(_join(scope, head)):
                scope = _parent(scope)
                while scope in self._classes:  # A class body is hidden from what it encloses.
                    scope = _parent(scope)
            name = _join(scope, head)
        if rest and name in self._classes and self._binds(_join(name, rest[0])):
            name = _join(name, rest[0])
        return name if self._binds(name) else None

    def _binds(self, name: str) -> bool:
        return name in self._definitions or name in self._values

    def _class_of(self, scope: str) -> str:
        """The innermost class that is, or encloses, `scope`. Empty if there is none."""
        while scope and scope not in self._classes:
            scope = _parent(scope)
        return scope


def _scoped_nodes(tree: ast.Module) -> Iterator[tuple[ast.AST, str]]:
    """Yields each inner node after its ancestors, with the name of the definition that holds it."""
    stack: list[tuple[ast.AST, str]] = [(tree, "")]
    while stack:
        node, scope = stack.pop()
        yield node, scope
        if isinstance(node, Definition):
            scope = _join(scope, node.name)
        # Leaves are most of a tree, and say nothing without their parents.
        stack += [(c, scope) for c in ast.iter_child_nodes(node) if type(c) not in _LEAVES]


def _join(scope: str, name: str) -> str:
    return f"{scope}.{name}" if scope else name


def _parent(name: str) -> str:
    return name.rpartition(".")[0]
