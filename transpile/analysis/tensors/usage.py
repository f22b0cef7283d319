"""What signatures and uses show about a variable, wherever they stand in the function."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

from transpile.analysis import vocabulary as known
from transpile.analysis.annotations import Kind, annotated
from transpile.analysis.heuristics.naming import MODEL_NAME, SIZE_NAME, is_mask_name
from transpile.analysis.python.lift_calls import callee_of, unlifted
from transpile.analysis.python.scope import Scope
from transpile.analysis.python.syntax import (
    defaults_of,
    is_literal_number,
    parameters_of,
    path_of,
    walk,
)

ARRAY_PACKAGES = ("numpy.", "scipy.", "pandas.", "jax.", "tensorflow.", "cv2.")
ORDERINGS = ast.Lt | ast.LtE | ast.Gt | ast.GtE
_TAKE_TENSORS = {"torch.allclose", "torch.equal", "torch.is_nonzero"}
# Modules and batches have `to`, `cpu` and `float` too. These attributes give them away.
_NOT_OF_TENSORS = {"config", "eval", "items", "keys", "modules", "parameters", "train"}
_USES = {ast.Assign, ast.Attribute, ast.Call, ast.Compare}
_PYTHON_TYPES = {"bool", "dict", "float", "int", "list", "str", "tuple"}


def parameter_kinds(scope: Scope) -> Iterator[tuple[str, Kind]]:
    function = scope.function
    text = ast.get_docstring(function, clean=False) or ""
    is_forward = function.name == "forward" and scope.owner is not None
    defaults = defaults_of(function)
    for arg in parameters_of(function):
        is_flag = isinstance(getattr(defaults.get(arg), "value", None), bool)
        if is_flag and arg.annotation and "bool" not in ast.unparse(arg.annotation).lower():
            yield arg.arg, Kind.STATIC  # Its default belies its annotation.
        elif arg.annotation and arg not in (function.args.vararg, function.args.kwarg):
            yield arg.arg, annotated(arg.annotation)
        elif "Tensor" in text and re.search(
            rf"^\s*{arg.arg}\s*[(:][\s`]*(torch\.)?\w*Tensor\b", text, re.M
        ):
            yield arg.arg, Kind.TENSOR
        else:
            is_required = arg in function.args.args[1:] and arg not in defaults
            yield arg.arg, Kind.LIKELY if is_forward and is_required else Kind.UNKNOWN


def kinds_by_use(scope: Scope) -> dict[str, Kind]:
    """Variables that are used as only a tensor, or only an array, can be."""
    tensors, arrays, searched, compared, others = [], [], [], set(), {"self"}
    nested = (node for node in scope.nodes if isinstance(node, ast.FunctionDef))
    for node in [n for n in (*scope.nodes, *walk(nested)) if type(n) in _USES]:
        if isinstance(node, ast.Attribute) and node.attr in {"shape", "requires_grad"}:
            tensors.append(node.value)
        elif isinstance(node, ast.Attribute) and node.attr in _NOT_OF_TENSORS:
            others.add(path_of(node.value) or "")
        elif isinstance(node, ast.Compare) and is_literal_number(node.left):
            searched += node.comparators if isinstance(node.ops[0], ast.In | ast.NotIn) else []
        elif isinstance(node, ast.Compare) and is_literal_number(node.comparators[0]):
            compared.add(path_of(node.left))
        elif isinstance(node, ast.Assign) and _updates_through_mask(scope, node):
            updated = (part for part in node.targets if isinstance(part, ast.Subscript))
            tensors += [unlifted(scope, part.value) for part in updated]
        elif isinstance(node, ast.Call):
            callee = callee_of(scope, node)
            full_name, name = callee.full_name, callee.name
            if full_name.startswith(ARRAY_PACKAGES) or full_name == "torch.from_numpy":
                arrays += node.args[:1]
            elif known.is_tensor_function(full_name):
                tensors += node.args[:1] if name not in known.TAKE_NO_TENSOR_FIRST else []
            elif full_name in ("all", "any"):
                tensors += [part.left for part in node.args if isinstance(part, ast.Compare)]
            elif full_name in _TAKE_TENSORS:
                tensors += node.args[:2]
            elif callee.receiver:
                if name in known.TENSOR_METHODS or name in {"dim", "item", "numel"}:
                    tensors.append(callee.receiver)
                elif name == "astype":
                    arrays.append(callee.receiver)
    # Only a tensor can both hold a number and be compared with one.
    tensors += [e for e in (unlifted(scope, e) for e in searched) if path_of(e) in compared]
    tensors = [unlifted(scope, expr) for expr in tensors]
    uses = {path_of(expr) or entry_of(expr): Kind.TENSOR for expr in tensors}
    uses.update((path_of(expr) or entry_of(expr), Kind.STATIC) for expr in arrays)
    others.update(path for path in uses if path and MODEL_NAME.search(path))
    return {path: kind for path, kind in uses.items() if path and path not in others}


def entry_of(expr: ast.expr) -> str | None:
    """A name for an item such as `state["step"]`, which is used as a variable is."""
    match expr:
        case ast.Subscript(owner, ast.Constant(str(key))) if path := path_of(owner):
            return f"{path}[{key}]"
    return None


def _updates_through_mask(scope: Scope, statement: ast.Assign) -> bool:
    """`a[keep] = f(a[keep])`, where `keep` is an argument that is named like a mask."""
    match statement.targets:
        case [ast.Subscript(_, ast.Name(name))] if name in scope.parameters:
            reads = (node for node in walk(statement.value) if isinstance(node, ast.Subscript))
            is_read = any(path_of(read.slice) == name for read in reads)
            return is_read and (name == "m" or is_mask_name(name))
    return False


def narrowed(variables: dict[str, Kind], test: ast.expr) -> dict[str, Kind]:
    """The variables once `test` has passed. To be a list is no sign of holding tensors."""
    proven = kinds_if_true(test)
    for path in [path for path, kind in proven.items() if kind is Kind.LIKELY]:
        if variables.get(path) in (Kind.STATIC, Kind.UNKNOWN):
            del proven[path]
        elif SIZE_NAME.search(path.rpartition(".")[2]):
            proven[path] = Kind.UNKNOWN
    return variables | proven


def kinds_if_true(test: ast.expr) -> dict[str, Kind]:
    """What `isinstance` calls prove about variables once `test` has passed."""
    match test:
        case ast.BoolOp(ast.And(), parts):
            return {path: kind for part in parts for path, kind in kinds_if_true(part).items()}
        case ast.Call(ast.Name("isinstance"), [value, classes]) if path := path_of(value):
            names = {node.id for node in walk(classes) if isinstance(node, ast.Name)}
            if annotated(classes) is Kind.TENSOR:
                return {path: Kind.TENSOR}
            if names <= _PYTHON_TYPES:
                is_container = not names.isdisjoint({"dict", "list", "tuple"})
                return {path: Kind.LIKELY if is_container else Kind.STATIC}
    return {}


def no_tensors_if_false(test: ast.expr) -> dict[str, Kind]:
    """The variables that `isinstance` calls show to be no tensors once `test` has failed."""
    match test:
        case ast.BoolOp(ast.Or(), parts):
            ruled_out = map(no_tensors_if_false, parts)
            return {path: kind for each in ruled_out for path, kind in each.items()}
        case ast.UnaryOp(ast.Not(), operand):
            proven = kinds_if_true(operand)
            return {path: kind for path, kind in proven.items() if kind is Kind.STATIC}
        case ast.Call(ast.Name("isinstance"), [value, classes]) if path := path_of(value):
            return {path: Kind.UNKNOWN} if path_of(classes) in ("Tensor", "torch.Tensor") else {}
    return {}
