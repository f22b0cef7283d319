"""The call graph within one module: the function that a call runs, and the calls of a function."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from transpile.analysis.python.module import ModuleFacts
from transpile.analysis.python.scope import Scope
from transpile.analysis.python.syntax import Function, path_of


def helper_run_by(scope: Scope, use: ast.Call | ast.Attribute) -> Scope | None:
    """A nested function, a function of the module, or a method or property of `self`."""
    owner, _, name = (path_of(getattr(use, "func", use)) or "").rpartition(".")
    if owner in ("cls", "self", *(node.name for node in scope.class_facts.nodes)):
        for method, defined_in in scope.class_facts.methods():
            if method.name == name:
                return scope.module.once(_scope_of, method, defined_in)
    if owner or not name:
        return None
    if home := scope.home_of(name):
        nested = (node for node in home.nodes if isinstance(node, Function) and node.name == name)
        return next((Scope(function, scope.module, outer=home) for function in nested), None)
    function = scope.module.functions.get(name)
    return scope.module.once(_scope_of, function, None) if function else None


def callers_of(scope: Scope) -> Iterator[tuple[Scope | None, ast.Call]]:
    """The module's own calls of a function, by name, each with the function that it stands in."""
    for call, function, owner in scope.module.calls.get(scope.function.name, ()):
        is_method_call = isinstance(call.func, ast.Attribute)
        if function is not scope.function and is_method_call == (scope.owner is not None):
            yield scope.module.once(_scope_of, function, owner) if function else None, call


def _scope_of(module: ModuleFacts, function: Function, owner: ast.ClassDef | None) -> Scope:
    return Scope(function, module, owner)


def passed_to(function: Function, call: ast.Call) -> dict[str, ast.expr]:
    """The argument that each parameter gets."""
    names = [arg.arg for arg in [*function.args.posonlyargs, *function.args.args]]
    if isinstance(call.func, ast.Attribute) and names[:1] in (["self"], ["cls"]):
        names = names[1:]
    named = {keyword.arg: keyword.value for keyword in call.keywords if keyword.arg}
    return dict(zip(names, call.args, strict=False)) | named
