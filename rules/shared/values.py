"""Where a value comes from and what shares its memory, beyond what `Site` tells."""

from __future__ import annotations

import ast
from typing import Any

from transpile.analysis import marks
from transpile.analysis.constructs import truth
from transpile.analysis.heuristics.naming import SIZE_NAME
from transpile.analysis.python import side_effects
from transpile.analysis.python.aliasing import later_write
from transpile.analysis.python.syntax import path_of, walk
from transpile.analysis.vocabulary import makes_buffer
from transpile.rule import Site


def is_only_tested(site: Site[Any]) -> bool:
    """Whether nothing but the truth of the node is used."""
    return truth.is_only_tested(site.facts, site.node)


def is_converted(site: Site[Any]) -> bool:
    """Whether the node is the argument of `bool`, or an item of that of `any` or `all`."""
    return truth.is_converted(site.facts, site.node)


def is_bool(site: Site[Any], expr: ast.expr) -> bool:
    return truth.is_bool(site.facts, expr)


def is_constant_tensor(site: Site[Any], expr: ast.expr) -> bool:
    """Whether `expr` was computed from Python numbers alone."""
    return site.facts.provenance.is_constant_tensor(expr)


def holds_sizes(site: Site[Any], expr: ast.expr) -> bool:
    """Whether `expr` is a list or tuple of Python integers, of which some are sizes."""
    return site.facts.provenance.holds_sizes(expr)


def is_buffer(site: Site[Any], expr: ast.expr) -> bool:
    """Whether `expr` makes an `nn.Buffer`, or is an attribute that holds one."""
    maker = site.resolve(expr.func) if isinstance(expr, ast.Call) else ""
    return makes_buffer(maker) or path_of(expr) in site.facts.scope.class_facts.buffer_objects


def broke_as_buffer(site: Site[Any]) -> bool:
    return marks.has(site.node, marks.Mark.BUFFER)


def is_layer(site: Site[Any], expr: ast.expr) -> bool:
    """Whether `expr` is an attribute that holds one of torch's own modules."""
    return path_of(expr) in site.facts.scope.class_facts.layers


def classes(site: Site[Any]) -> list[ast.ClassDef]:
    """The class of a method, and those of its bases that the file defines."""
    return site.facts.scope.class_facts.nodes if site.facts.scope.owner else []


def assigned_to(site: Site[Any]) -> list[ast.expr]:
    """The values of a target."""
    return list(site.facts.def_use.values_of(site.node))


def is_handed_on(site: Site[Any]) -> bool:
    """Whether the variable that gets the node is returned, or passed to code other than torch's."""
    def_use = site.facts.def_use
    for read in (r for target in def_use.targets_of(site.node) for r in def_use.reads_of(target)):
        user = def_use.parents[read]
        user = def_use.parents[user] if isinstance(user, ast.keyword | ast.Tuple) else user
        if isinstance(user, ast.Call):
            callee = site.callee(user)
            if not (callee.is_torch or callee.full_name.isidentifier()):
                return True
        elif isinstance(user, ast.Return):
            return True
    return False


def is_in_arm(site: Site[Any]) -> bool:
    """Whether the node is in a lambda or a local function that the runtime is given."""
    def_use = site.facts.def_use
    return any(node in def_use.arms for node in def_use.ancestors(site.node))


def may_be_attribute(site: Site[Any], expr: ast.expr) -> bool:
    origins = site.facts.def_use.origins(expr) or [expr]
    return any("." in path for each in origins for path in side_effects.may_alias(each))


def is_named_as_size(expr: ast.expr) -> bool:
    names = [node.id for node in walk(expr) if isinstance(node, ast.Name)]
    return bool(names) and all(map(SIZE_NAME.search, names))


def written_later(site: Site[Any], exprs: list[ast.expr]) -> str | None:
    """A variable that may share memory with one of `exprs`, and that later code writes in place."""
    shared = {name for expr in exprs for name in side_effects.may_alias(expr)}
    return later_write(shared, site.node, site.facts.scope) if shared else None


def makers_of(site: Site[Any], attribute: ast.expr) -> set[str]:
    """The full names of the calls whose results the class assigns to `self.name`."""
    path = path_of(attribute) or ""
    nodes = walk(classes(site)) if path.startswith("self.") else ()
    return {
        site.resolve(node.value.func)
        for node in nodes
        if isinstance(node, ast.Assign) and isinstance(node.value, ast.Call)
        if path in map(path_of, node.targets)
    }
