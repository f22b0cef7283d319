"""In a package that supports TorchScript, finds all that its users may be scripting.

They do so out of sight, so only code that TorchScript is sure to reject can be rewritten there.
"""

from __future__ import annotations

import ast
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from transpile.analysis.facts import functions_in
from transpile.analysis.python.imports import Imports
from transpile.analysis.python.syntax import Function, path_of, walk
from transpile.analysis.torchscript.subset import compiled_calls, rejects_call, rejects_text
from transpile.codemod.torchscript.module_locator import ModuleLocator, packages_of

# One scripted activation function in a large package is no promise to its users.
_FEWEST_FILES = 3
_LEAST_SHARE = 0.01
_LONGEST_SEARCH = 12
# Calls further down are taken to compile, which keeps the search within Python's stack.
_DEEPEST_CALL = 40


def in_supporting_packages(files: Collection[Path], hinted: Collection[Path]) -> set[Path]:
    """The files of each package in which enough are `hinted`, that is, written for scripting."""
    if len(hinted) < _FEWEST_FILES:
        return set()
    packages = packages_of(files)
    sizes, hints = Counter(packages.values()), Counter(packages[file] for file in hinted)
    return {
        file
        for file, package in packages.items()
        if package and hints[package] >= hints_needed(sizes[package])
    }


def hints_needed(size: int) -> int:
    """How many files of a package of this size must be written for scripting."""
    return max(_FEWEST_FILES, math.ceil(_LEAST_SHARE * size))


@dataclass
class _Outline:
    """What is needed of a module once its syntax tree is gone. Other modules' names are full."""

    callees: dict[str, list[str] | None] = field(default_factory=dict)
    """What each function surely compiles, or None if it is rejected as it stands."""
    bases: dict[str, list[str]] = field(default_factory=dict)
    imports: dict[str, str] = field(default_factory=dict)
    starred: list[str] = field(default_factory=list)


def _outline(tree: ast.Module) -> _Outline:
    imports = Imports(tree)
    outline = _Outline(imports=imports.names, starred=imports.starred)
    for node in walk(tree.body, stop=Function | ast.ClassDef | ast.expr):
        if isinstance(node, ast.ClassDef):
            bases = (base.value if isinstance(base, ast.Subscript) else base for base in node.bases)
            outline.bases[node.name] = [path_of(base) or "" for base in bases]
    for name, function, _ in functions_in(tree.body):
        # Of several definitions, such as overloads, any may be the one that is compiled.
        try:
            callees = _callees(function, imports)
        except RecursionError:  # Too deep to judge, so it may compile.
            callees = []
        known = outline.callees.get(name)
        outline.callees[name] = callees if known is None else []
    return outline


def _callees(function: Function, imports: Imports) -> list[str] | None:
    marks = (imports.resolve(getattr(d, "func", d)) or "" for d in function.decorator_list)
    if any(mark.endswith(("jit.unused", "jit.ignore")) for mark in marks):
        return []
    if rejects_text(function):
        return None
    calls = list(compiled_calls(function.body))
    if any(rejects_call(call, imports) for call in calls):
        return None
    # A subclass may replace a method, so calls on `self` prove nothing.
    return [path for call in calls if (path := path_of(call.func)) and path[:5] != "self."]


class Scriptable:
    def __init__(self, locator: ModuleLocator, parse: Callable[[Path], ast.Module]) -> None:
        self._locator = locator
        self._outline = cache(lambda file: _outline(parse(file)))
        self._verdicts: dict[tuple[Path, str], bool] = {}

    def names_in(self, file: Path) -> Iterator[str]:
        """The functions and methods that TorchScript may be able to compile."""
        for name in self._outline(file).callees:
            owner = name.rpartition(".")[0]
            if not self._is_rejected(file, name) and (not owner or self._may_script(file, owner)):
                yield name

    def _may_script(self, file: Path, name: str) -> bool:
        """Whether the class is a module whose `forward` may compile, or compiles as a whole."""
        outline = self._outline(file)
        if not outline.bases.get(name):
            methods = (each for each in outline.callees if each.startswith(f"{name}."))
            return not any(self._is_rejected(file, method) for method in methods)
        lineage, is_module = [(file, name)], False
        for home, ancestor in lineage:
            outline = self._outline(home)
            if f"{ancestor}.forward" in outline.callees:
                return not self._is_rejected(home, f"{ancestor}.forward")
            for base in outline.bases.get(ancestor, ()):
                head, dot, rest = base.partition(".")
                is_module |= f"{outline.imports.get(head)}{dot}{rest}".startswith("torch.nn.")
                lineage += [found for found in self._find(home, base) if found not in lineage]
        return is_module

    def _is_rejected(self, file: Path, name: str, depth: int = 0) -> bool:
        if (file, name) not in self._verdicts:
            if depth > _DEEPEST_CALL:
                return False
            self._verdicts[file, name] = False  # for recursion
            callees = self._outline(file).callees.get(name, [])
            self._verdicts[file, name] = callees is None or any(
                (found := self._find(file, callee))
                and all(self._is_rejected(*f, depth=depth + 1) for f in found)
                for callee in callees
            )
        return self._verdicts[file, name]

    def _find(self, file: Path, name: str) -> list[tuple[Path, str]]:
        """Where the function or class that `file` knows as `name` may be defined."""
        found, places = [], [(file, name)]
        for _ in range(_LONGEST_SEARCH):
            following: list[tuple[Path, str]] = []
            for home, local in places:
                outline, (head, dot, rest) = self._outline(home), local.partition(".")
                if local in outline.callees or local in outline.bases:
                    found.append((home, local))
                    continue
                is_named = head in outline.imports
                for full in [outline.imports[head]] if is_named else outline.starred:
                    target = full + dot + rest if is_named else full + local
                    following += self._locator.locate(target, home)
            places = list(dict.fromkeys(following))
        return found
