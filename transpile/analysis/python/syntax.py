"""Questions about a piece of syntax that need no context."""

from __future__ import annotations

import ast
import weakref
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import Any

from transpile.analysis.vocabulary import MODE_SWITCHES

Function = ast.FunctionDef | ast.AsyncFunctionDef
Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
Loop = ast.For | ast.AsyncFor | ast.While
Jump = ast.Break | ast.Continue
TRY_STATEMENTS: tuple[type[ast.Try], ...] = (ast.Try, getattr(ast, "TryStar", ast.Try))
Definition = Function | ast.ClassDef
_FUNCTIONS = Function | ast.Lambda
_CLOSURES = _FUNCTIONS | Comprehension
_SCOPES = _CLOSURES | ast.ClassDef
_BLOCKS = "finalbody", "orelse", "handlers", "cases", "body"
_PLAIN = {"arg", "attr", "ctx", "id", "type_comment"}
_BIND_NOTHING = {ast.Assign, ast.Attribute, ast.BinOp, ast.Call, ast.Constant, ast.keyword}
_BIND_THEIR_NAME = Definition | ast.ExceptHandler | ast.MatchAs | ast.MatchStar
_free_names: weakref.WeakKeyDictionary[ast.AST, frozenset[str]] = weakref.WeakKeyDictionary()


def walk(nodes: ast.AST | Iterable[ast.AST], stop: object = ()) -> Iterator[ast.AST]:
    """Yields nodes, parents first, and no `ctx`. Those of the `stop` types are not entered."""
    stack: list[Any] = [nodes] if isinstance(nodes, ast.AST) else list(nodes)[::-1]
    fields = _fields_to_enter(stop)
    while stack:
        if type(node := stack.pop()) in fields:  # A list may also hold names, and None.
            yield node
            for name in fields[type(node)]:
                if type(value := getattr(node, name, None)) is list:
                    stack += value[::-1]
                else:
                    stack.append(value)


@cache
def _fields_to_enter(stop: Any) -> dict[type, list[str]]:
    """Last first, for each type of node. Much of a rewrite is spent in `walk`."""
    kinds = (kind for kind in vars(ast).values() if isinstance(kind, type))
    return {
        kind: [] if issubclass(kind, stop) else [f for f in kind._fields[::-1] if f not in _PLAIN]
        for kind in kinds
        if issubclass(kind, ast.AST)
    } | {ast.Constant: []}


def statements_in(block: Iterable[ast.AST], stop: Any = ()) -> Iterator[ast.stmt]:
    """Like `walk`, for statements alone. They are a small part of a tree."""
    stack = list(block)[::-1]
    while stack:
        if isinstance(node := stack.pop(), ast.stmt):
            yield node
        if (hasattr(node, "body") or type(node) is ast.Match) and not isinstance(node, stop):
            for name in _BLOCKS:
                stack += getattr(node, name, ())[::-1]


def parents_in(nodes: Iterable[ast.AST]) -> dict[ast.AST, ast.AST]:
    """The parent of each child of `nodes`."""
    parents: dict[ast.AST, ast.AST] = {}
    fields = _fields_to_enter(())
    for node in nodes:
        for name in fields[type(node)]:
            value: Any = getattr(node, name, None)
            for child in value if type(value) is list else (value,):
                if type(child) in fields:
                    parents[child] = node
    return parents


def walk_frame(nodes: ast.AST | Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Like `walk`, without entering nested functions and classes."""
    return walk(nodes, stop=Function | ast.Lambda | ast.ClassDef)


def path_of(expr: ast.expr) -> str | None:
    """The text of a name or a chain of attributes, such as `self.config.size`."""
    suffix = ""
    while type(expr) is ast.Attribute:
        suffix, expr = f".{expr.attr}{suffix}", expr.value
    return expr.id + suffix if type(expr) is ast.Name else None


def start_of(node: ast.AST) -> tuple[int, int]:
    return getattr(node, "lineno", 0), getattr(node, "col_offset", 0)


def end_of(node: ast.AST) -> tuple[int, int]:
    return getattr(node, "end_lineno", 0), getattr(node, "end_col_offset", 0)


def called_name(node: ast.AST) -> str:
    """`sum`, for `x.sum()`, `torch.sum(x)` and `sum(x)`. Empty if `node` is no call."""
    callee = getattr(node, "func", None)
    return callee.attr if isinstance(callee, ast.Attribute) else getattr(callee, "id", "")


def arguments_of(call: ast.Call) -> list[ast.expr]:
    return [*call.args, *(keyword.value for keyword in call.keywords)]


def keyword_of(call: ast.Call, *names: str) -> ast.expr | None:
    return next((keyword.value for keyword in call.keywords if keyword.arg in names), None)


def terms_of(expr: ast.expr) -> list[ast.expr]:
    """The operands of an arithmetic operator."""
    if isinstance(expr, ast.BinOp):
        return [expr.left, expr.right]
    return [expr.operand] if isinstance(expr, ast.UnaryOp) else []


def operands_of(test: ast.expr) -> list[ast.expr]:
    """The expressions whose truth `test` asks for."""
    match test:
        case ast.BoolOp(_, values):
            return [operand for value in values for operand in operands_of(value)]
        case ast.UnaryOp(ast.Not(), operand):
            return operands_of(operand)
    return [test]


def parameters_of(function: Function | ast.Lambda) -> list[ast.arg]:
    args = function.args
    every = [*args.posonlyargs, *args.args, args.vararg, *args.kwonlyargs, args.kwarg]
    return [arg for arg in every if arg]


def defaults_of(function: Function) -> dict[ast.arg, ast.expr]:
    args = function.args
    positional = zip([*args.posonlyargs, *args.args][::-1], args.defaults[::-1], strict=False)
    named = zip(args.kwonlyargs, args.kw_defaults, strict=True)
    return {arg: default for arg, default in (*positional, *named) if default}


def body_of(function: Function | ast.Lambda) -> Sequence[ast.AST]:
    return function.body if isinstance(function.body, list) else [function.body]


def items_for(targets: Sequence[ast.expr], value: ast.expr) -> list[ast.expr]:
    """What each of `targets` gets when `value` is unpacked: its own item, or else all of it."""
    items = value.elts if isinstance(value, ast.Tuple | ast.List) else []
    return items if len(items) == len(targets) else [value] * len(targets)


def indices_of(lookup: ast.Subscript) -> list[ast.expr]:
    return (isinstance(lookup.slice, ast.Tuple) and lookup.slice.elts) or [lookup.slice]


def is_literal_number(expr: ast.expr) -> bool:
    if isinstance(expr, ast.UnaryOp):
        return is_literal_number(expr.operand)
    return isinstance(expr, ast.Constant) and isinstance(expr.value, int | float)


def is_negation(expr: ast.AST) -> bool:
    return isinstance(expr, ast.UnaryOp) and isinstance(expr.op, ast.Not)


def is_text(expr: ast.expr) -> bool:
    return isinstance(expr, ast.Constant) and isinstance(expr.value, str | bytes)


def counted_by(expr: ast.expr) -> ast.expr | None:
    """`x`, for `len(x)`, `x.numel()`, `x.size(0)` and `x.shape[0]`."""
    match expr:
        case (
            ast.Subscript(ast.Attribute(rows, "shape"), ast.Constant(0))
            | ast.Call(ast.Attribute(rows, "size"), [ast.Constant(0)])
            | ast.Call(ast.Attribute(rows, "nelement" | "numel"), [], [])
            | ast.Call(ast.Name("len") | ast.Attribute(_, "numel"), [rows], [])
        ):
            return rows
    return None


def is_test_for_bool(expr: ast.AST) -> bool:
    """`flag is True` and the like, which only Python's own `bool` passes."""
    match expr:
        case ast.Compare(left, [ast.Is() | ast.IsNot()], [right]):
            return any(isinstance(getattr(side, "value", None), bool) for side in (left, right))
    return False


def same_code(first: ast.AST, second: ast.AST) -> bool:
    return ast.dump(first) == ast.dump(second)


def is_plain_read(expr: ast.expr) -> bool:
    """Whether `expr` only looks values up, so that evaluating it again or later is harmless."""
    simple = ast.Name | ast.Attribute | ast.Subscript | ast.Constant | ast.Tuple | ast.Slice
    operators = ast.UnaryOp | ast.unaryop | ast.expr_context
    return all(isinstance(node, simple | operators) for node in walk(expr))


def may_swallow(statement: ast.With | ast.AsyncWith) -> bool:
    """Whether a manager could stop an exception, or act on it. Torch's switches do neither."""
    return any(called_name(item.context_expr) not in MODE_SWITCHES for item in statement.items)


def contains_return(statement: ast.stmt) -> bool:
    return any(isinstance(node, ast.Return) for node in statements_in([statement], Definition))


def loop_jumps(block: Sequence[ast.stmt]) -> list[Jump]:
    """Each `break` and `continue` in `block` that belongs to a loop around it."""
    found: list[Jump] = []
    for node in statements_in(block, Loop):
        if isinstance(node, Jump):
            found.append(node)
        elif isinstance(node, Loop):
            found += loop_jumps(node.orelse)
    return found


def shared_names(block: Sequence[ast.stmt]) -> list[str]:
    """The names that `block`, or a function in it, declares `nonlocal` and looks for outside."""
    found: list[str] = []
    for node in statements_in(block, Function):
        if isinstance(node, ast.Nonlocal):
            found += node.names
        elif isinstance(node, Function) and (inner := shared_names(node.body)):
            found += [name for name in inner if name in free_names(node)]
    return found


def always_leaves(block: Sequence[ast.stmt]) -> bool:
    """Whether every path through `block` returns or raises."""
    last = block[-1] if block else None
    if isinstance(last, ast.If):
        return always_leaves(last.body) and always_leaves(last.orelse)
    if isinstance(last, ast.With):
        return always_leaves(last.body) and not may_swallow(last)
    return isinstance(last, ast.Return | ast.Raise)


def names_bound(nodes: ast.AST | Iterable[ast.AST], stop: tuple[type, ...] = ()) -> list[str]:
    """The names that `nodes` bind or delete in the frame that runs them, in source order."""
    found: dict[str, None] = {}
    for node in walk(nodes, stop=(_SCOPES, *stop)):
        if isinstance(node, ast.Name):
            if not isinstance(node.ctx, ast.Load):
                found[node.id] = None
        elif type(node) in _BIND_NOTHING:
            continue
        elif isinstance(node, ast.alias):
            found[node.asname or node.name.partition(".")[0]] = None
        elif isinstance(node, Comprehension):
            walruses = (inner for inner in walk_frame(node) if isinstance(inner, ast.NamedExpr))
            found.update((walrus.target.id, None) for walrus in walruses)
        elif isinstance(node, ast.MatchMapping) and node.rest:
            found[node.rest] = None
        elif isinstance(node, _BIND_THEIR_NAME) and (name := node.name):
            found[name] = None
    return list(found)


def names_read(nodes: ast.AST | Iterable[ast.AST]) -> set[str]:
    """The names that `nodes` need from their frame, through nested scopes too."""
    found: set[str] = set()
    for node in walk(nodes, stop=_CLOSURES):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Store):
            found.add(node.id)
        elif isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            found.add(node.target.id)
        elif isinstance(node, Comprehension):
            loops = node.generators
            inside = names_read(ast.iter_child_nodes(node))
            found |= inside.difference(names_bound(loop.target for loop in loops))
            found |= names_read(loops[0].iter)
        elif isinstance(node, _FUNCTIONS):
            found |= free_names(node) | names_read(evaluated_on_definition(node))
    return found


def free_names(function: Function | ast.Lambda) -> frozenset[str]:
    """The names that the body of `function` shares with the scopes around it."""
    if function not in _free_names:  # every enclosing scope asks
        body = body_of(function)
        statements = statements_in(body, Function) if isinstance(function, Function) else ()
        shared = {name for n in statements if isinstance(n, ast.Nonlocal) for name in n.names}
        own = {arg.arg for arg in parameters_of(function)}.union(names_bound(body))
        _free_names[function] = frozenset((names_read(body) - own) | shared)
    return _free_names[function]


def evaluated_on_definition(function: Function | ast.Lambda) -> list[ast.AST]:
    returns = getattr(function, "returns", None)
    return [function.args, *getattr(function, "decorator_list", ()), *filter(None, [returns])]
