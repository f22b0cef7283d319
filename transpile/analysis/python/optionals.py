"""Variables that exist only under a setting, and are read only under the same one."""

from __future__ import annotations

import ast

from transpile.analysis.python import side_effects
from transpile.analysis.python.scope import Scope
from transpile.analysis.python.syntax import names_bound, path_of, same_code, start_of, walk


def binding_test(name: str, scope: Scope) -> ast.If | None:
    """The `if` that first binds `name`, provided that no read can find it unbound."""
    first = next((s for s in scope.function.body if name in names_bound(s)), None)
    if not isinstance(first, ast.If) or name in scope.parameters or name in scope.captured:
        return None
    assignments = [s for s in first.body if isinstance(s, ast.Assign) and name in names_bound(s)]
    if not assignments or not _is_settled(first.test, scope):
        return None
    bound_from = assignments[0].end_lineno or 0
    guarded: set[ast.AST] = set()
    for node in walk(scope.function):
        if isinstance(node, ast.If | ast.IfExp) and same_code(node.test, first.test):
            guarded.update(n for n in walk(node.body) if start_of(n)[0] > bound_from)
    uses = [n for n in walk(scope.function) if isinstance(n, ast.Name) and n.id == name]
    own = set(walk(assignments[0].targets))
    is_safe = all(
        use in own or (use in guarded and not isinstance(use.ctx, ast.Del)) for use in uses
    )
    return first if is_safe else None


def _is_settled(test: ast.expr, scope: Scope) -> bool:
    """Whether `test` is an argument, or an attribute of one, that the function leaves alone."""
    path = path_of(test) or ""
    changed = {*names_bound(scope.function.body), *dict(side_effects.assigned_values(scope.nodes))}
    is_changed = any(f"{path}.".startswith(f"{other}.") for other in changed)
    return path.partition(".")[0] in scope.parameters and not is_changed
