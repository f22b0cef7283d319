"""Side-effect analysis: what code visibly changes, and which variables may share memory."""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterable, Iterator

from transpile.analysis import vocabulary as known
from transpile.analysis.python.lift_calls import callee_of
from transpile.analysis.python.scope import Scope
from transpile.analysis.python.syntax import called_name, items_for, path_of, walk

_MUTATING_METHODS = {
    *("add", "append", "backward", "clear", "discard", "extend", "insert", "pop", "popitem"),
    *("popleft", "read", "readline", "remove", "reverse", "send", "setdefault", "sort", "step"),
    *("update", "write"),
}


def may_alias(expr: ast.expr) -> set[str]:
    """The variables whose memory the value of `expr` may share."""
    if isinstance(expr, ast.Attribute) and expr.attr in known.VIEW_ATTRIBUTES:
        return may_alias(expr.value)
    if path := path_of(expr):
        return {path}
    if isinstance(expr, ast.Subscript | ast.NamedExpr | ast.Starred):
        return may_alias(expr.value)
    if isinstance(expr, ast.IfExp):
        return may_alias(expr.body) | may_alias(expr.orelse)
    if isinstance(expr, ast.Call) and called_name(expr) in known.VIEW_METHODS:
        receiver = expr.func.value if isinstance(expr.func, ast.Attribute) else expr.func
        return may_alias(receiver).union(*map(may_alias, expr.args[:1]))
    return set()


def written_in_place(node: ast.AST, scope: Scope) -> set[str]:
    """The variables whose contents `node` itself, not its children, would overwrite."""
    if isinstance(node, ast.AugAssign):
        return may_alias(node.target)
    if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
        return may_alias(node.value)
    if not isinstance(node, ast.Call):
        return set()
    written = [keyword.value for keyword in node.keywords if keyword.arg == "out"]
    if any(keyword.arg == "inplace" for keyword in node.keywords):
        written += node.args[:1]
    if is_in_place_call(node):
        is_method = isinstance(node.func, ast.Attribute) and not scope.resolve(node.func)
        written += [getattr(node.func, "value", node.func)] if is_method else node.args[:1]
    return set().union(*map(may_alias, written))


def is_in_place_call(call: ast.Call) -> bool:
    name = called_name(call)
    return name.endswith("_") and not name.endswith("__")


def draws_random_numbers(node: ast.AST, scope: Scope) -> bool:
    return _draws_on_host(node, scope) or called_name(node) in known.RANDOM_FUNCTIONS


def _draws_on_host(node: ast.AST, scope: Scope) -> bool:
    return callee_of(scope, node).full_name.startswith(("random.", "numpy.random."))


def unrepeatable(nodes: Iterable[ast.AST], own: Collection[str], scope: Scope) -> str | None:
    """What `nodes` do that a graph cannot take back. They make the variables in `own`."""
    for node in nodes:
        if _draws_on_host(node, scope):
            return "draws random numbers"
        match node:
            case ast.Call(ast.Attribute(_, "backward" | "numpy" as name)):
                return f"calls `{name}`"
            case ast.Call(ast.Attribute(owner, "append" | "extend")) if path := path_of(owner):
                if path.partition(".")[0] not in own and not scope.resolve(owner):
                    return f"appends to `{path}`"
    return None


def changes_state(nodes: Iterable[ast.AST], scope: Scope) -> bool:
    """Whether running `nodes` visibly does more than compute a value."""
    for node in walk(nodes):
        if isinstance(node, ast.NamedExpr | ast.Yield | ast.YieldFrom | ast.Await):
            return True
        if isinstance(node, ast.Call) and (
            written_in_place(node, scope)
            or is_in_place_call(node)
            or called_name(node) in _MUTATING_METHODS
            or scope.resolve(node.func) in {"next", "setattr", "delattr", "input"}
            or draws_random_numbers(node, scope)
        ):
            return True
    return False


def runs_unseen_code(nodes: Iterable[ast.AST], scope: Scope) -> bool:
    """Whether `nodes` call anything but torch's functions and tensor methods."""
    return any(
        called_name(node) not in known.TENSOR_METHODS | known.METADATA_METHODS
        and not scope.resolve(node.func).startswith("torch.")
        for node in walk(nodes)
        if isinstance(node, ast.Call)
    )


def assigned_values(nodes: Iterable[ast.AST]) -> Iterator[tuple[str, ast.expr]]:
    """Each variable that `nodes` assign or register as a buffer, with its value."""
    for node in nodes:
        if isinstance(node, ast.Assign):
            for target in node.targets:
                yield from _paired(target, node.value)
        elif isinstance(node, ast.AnnAssign) and node.value:
            yield from _paired(node.target, node.value)
        elif isinstance(node, ast.Call) and (stored := stored_attribute(node)):
            yield stored, node.args[-1] if called_name(node) == "setattr" else node.args[1]


def values_of(variable: str, nodes: Iterable[ast.AST]) -> list[ast.expr]:
    return [value for path, value in assigned_values(nodes) if path == variable]


def stored_attribute(call: ast.Call) -> str | None:
    """`self.x`, for `self.register_buffer("x", value)` and `setattr(self, "x", value)`."""
    match call:
        case ast.Call(ast.Attribute(owner, "register_buffer"), [ast.Constant(str(name)), _, *_]):
            return f"{path_of(owner)}.{name}"
        case ast.Call(ast.Name("setattr"), [owner, ast.Constant(str(name)), _]):
            return f"{path_of(owner)}.{name}"
    return None


def _paired(target: ast.expr, value: ast.expr) -> Iterator[tuple[str, ast.expr]]:
    if isinstance(target, ast.Tuple | ast.List):
        for element, item in zip(target.elts, items_for(target.elts, value), strict=True):
            yield from _paired(element, item)
    elif path := path_of(target):
        yield path, value
