"""Turns a fix into an edit of the text. libcst fills the holes and indents what moves."""

from __future__ import annotations

import ast
from collections.abc import Collection, Sequence

import libcst as cst

from transpile.analysis.python.text import Edit, Located, Text, is_compound, last_line
from transpile.engine.comments import (
    lost_comments,
    with_comments_in_call,
    with_comments_on_arms,
    with_header_comment,
)
from transpile.engine.source_positions import Diverged
from transpile.rule import Code

_ATOMS = (
    *(ast.Name, ast.Attribute, ast.Call, ast.Subscript, ast.JoinedStr),
    *(ast.List, ast.Dict, ast.Set, ast.ListComp, ast.DictComp, ast.SetComp, ast.GeneratorExp),
)
# Any expression can stand bare under these parents, except the ones in _LOOSEST.
_LOOSE_PARENTS = (
    cst.Arg,
    cst.Lambda,
    cst.Assign,
    cst.AugAssign,
    cst.Return,
    cst.Element,
    cst.If,
    cst.Index,
    cst.NamedExpr,
)
_LOOSEST = (ast.Tuple, ast.NamedExpr, ast.Yield, ast.YieldFrom)


def edit_for(
    code: Code,
    replaced: Sequence[Located],
    text: Text,
    indent_unit: str,
    is_whole: bool = False,
    copied: Collection[str] = (),
) -> Edit:
    """Puts `code` in place of one expression, or of a run of statements.

    The whole test or value of a statement needs no parentheses. `copied` are the comments that an
    earlier edit has already put somewhere else.
    """
    first, last = replaced[0], replaced[-1]
    newline = text.newline_at(first.lineno)
    try:
        template = cst.parse_module(text.respelt(code._text) + "\n")
        new = template.visit(_Filler(code, text, is_whole, newline))
    except (cst.ParserSyntaxError, cst.CSTValidationError) as error:
        raise Diverged from error
    has_block = any(isinstance(part, cst.BaseCompoundStatement) for part in new.body) or any(
        isinstance(hole, Sequence) for hole in code._holes.values()
    )
    has_own_lines = text.starts_line(first) and text.ends_line(last)
    if isinstance(first, ast.stmt) and (is_compound(first) or (has_block and has_own_lines)):
        return _edit_of_lines(new, first, last, text, indent_unit, copied)
    # The site may share its line, so only its own characters change.
    indent = text.indent(first.lineno)
    source = _render(new.body, indent, indent_unit, newline).lstrip()
    lost = lost_comments(text, range(first.lineno, last_line(last)), new, copied)
    comments = "".join(comment + newline + indent for comment in lost)
    if isinstance(first, ast.expr) and (lost or not (is_whole or _is_atom(code))):
        source = f"({comments and '  '}{comments}{source})"
    elif lost and not text.starts_line(first):
        source += "  " + " ".join(lost)
    else:
        source = comments + source
    follows_keyword = text.source[text.start(first) - 1].isalpha()  # as in `return(a) if ...`
    return Edit(text.start(first), text.end(last), " " * follows_keyword + source)


def without_parentheses(edit: Edit, text: Text) -> Edit:
    """Where a call replaces the `a > b` of `(a > b).any()`, it needs none around it."""
    start, end = edit.start - 1, edit.end + 1
    is_enclosed = text.source[start] + text.source[edit.end] == "()"
    if not is_enclosed or text.source[start - 1].isalpha():  # as in `return(a > b).any()`
        return edit
    return Edit(start, end, edit.text) if edit.text.endswith(")") else edit


def _is_atom(code: Code) -> bool:
    return isinstance(ast.parse(code._text, mode="eval").body, _ATOMS)


def _edit_of_lines(
    new: cst.Module, first: ast.stmt, last: Located, text: Text, unit: str, copied: Collection[str]
) -> Edit:
    indent, is_elif = text.indent(first.lineno), text.is_elif(first)
    newline = text.newline_at(first.lineno)
    top = first.lineno if is_elif else text.first_line_with_comments(first.lineno)
    if text.comments.get(first.lineno) in lost_comments(text, _lines(first, last), new, copied):
        new = with_header_comment(new, first, text.comments[first.lineno])
    lost = lost_comments(text, range(top, last_line(last) + 1), new, copied)
    new, lost = with_comments_in_call(new, first, text, lost)
    new, lost = with_comments_on_arms(new, first, last, text, lost)
    head = [indent + "else:"] if is_elif else []
    if isinstance(new.body[0], cst.FunctionDef) and (is_elif or _wants_gap(text, top)):
        head.append("")
    indent += unit if is_elif else ""
    head += [indent + comment for comment in lost]
    source = newline.join([*head, _render(new.body, indent, unit, newline)])
    return Edit(text.line_start(top), text.line_end(last_line(last)), source)


def _lines(first: Located, last: Located) -> range:
    return range(first.lineno, last_line(last) + 1)


def _wants_gap(text: Text, line: int) -> bool:
    """Black puts a blank line before a nested function, unless that opens its parent."""
    previous = text.line(line - 1).strip()
    opens_function = previous.startswith(("def ", "async def ", ")")) and previous.endswith(":")
    return bool(previous) and not opens_function


def _render(body: Sequence[cst.BaseStatement], indent: str, unit: str, newline: str) -> str:
    block = cst.If(cst.Integer("1"), cst.IndentedBlock(body, indent=indent or unit))
    module = cst.Module([block], default_indent=unit, default_newline=newline)
    return module.code.removeprefix("if 1:" + newline).rstrip("\r\n")


class _Filler(cst.CSTTransformer):
    """Replaces each placeholder of a template with the source that it stands for."""

    def __init__(self, code: Code, text: Text, is_whole: bool, newline: str) -> None:
        self._holes, self._text, self._is_whole = code._holes, text, is_whole
        self._newline = newline
        self._parents: list[cst.CSTNode] = []

    def on_visit(self, node: cst.CSTNode) -> bool:
        self._parents.append(node)
        return True

    def on_leave(self, original_node: cst.CSTNode, updated_node: cst.CSTNode):  # type: ignore[no-untyped-def]
        self._parents.pop()
        match updated_node:
            case cst.Name(value=name) if isinstance(hole := self._holes.get(name), ast.expr):
                return self._expression(hole)
            case cst.SimpleStatementLine(body=[cst.Expr(value=cst.Name(value=name))]) if isinstance(
                hole := self._holes.get(name), Sequence
            ):
                first, *rest = self._statements(hole)
                leading = [*updated_node.leading_lines, *getattr(first, "leading_lines", ())]
                return cst.FlattenSentinel([first.with_changes(leading_lines=leading), *rest])
            case cst.EmptyLine(comment=None):
                return updated_node.with_changes(indent=False)
            case cst.IndentedBlock():
                return updated_node.with_changes(indent=None)
        return updated_node

    def _expression(self, node: ast.expr) -> cst.BaseExpression:
        source = self._text.segment(node)
        config = cst.PartialParserConfig(default_newline=self._newline)
        parsed = cst.parse_expression(f"({source})", config)
        if self._needs_parentheses(node, parsed):
            return parsed
        # A lone generator shares the parentheses of its call.
        is_lone = isinstance(node, ast.GeneratorExp) and self._is_only_argument()
        pairs = 2 if is_lone and "#" not in source else 1
        return parsed.with_changes(lpar=parsed.lpar[pairs:], rpar=parsed.rpar[:-pairs])

    def _is_only_argument(self) -> bool:
        match self._parents:
            case [*_, cst.Call(args=[_]), cst.Arg(keyword=None, star="")]:
                return True
        return False

    def _needs_parentheses(self, node: ast.expr, parsed: cst.BaseExpression) -> bool:
        parent = self._parents[-1]
        if isinstance(node, _LOOSEST):
            return len(parsed.lpar) == 1  # only the pair that we added
        if node.lineno != node.end_lineno and not any(
            isinstance(p, cst.Arg | cst.SubscriptElement) for p in self._parents
        ):
            return True
        if isinstance(node, _ATOMS) or isinstance(parent, _LOOSE_PARENTS):
            return False
        if self._is_whole and isinstance(parent, cst.Expr):
            return False
        if isinstance(parent, cst.Slice):
            return isinstance(node, ast.Lambda)
        if isinstance(node, ast.Constant):
            return isinstance(parent, cst.Attribute)
        if isinstance(parent, cst.Comparison | cst.ComparisonTarget):
            return not isinstance(node, ast.BinOp)
        binds_tighter = isinstance(node, ast.BinOp | ast.Compare | ast.UnaryOp)
        return not (binds_tighter and isinstance(parent, cst.BooleanOperation))

    def _statements(self, statements: Sequence[ast.stmt]) -> Sequence[cst.BaseStatement]:
        source = self._text.block(statements)
        wrapper = cst.parse_module(f"if 1:{self._newline}{source}{self._newline}")
        explicit = wrapper.visit(_ExplicitIndents(wrapper.default_indent))
        block = cst.ensure_type(explicit.body[0], cst.If).body
        return cst.ensure_type(block, cst.IndentedBlock).body


class _ExplicitIndents(cst.CSTTransformer):
    """Keeps each block's own indentation when it moves to a module with another default."""

    def __init__(self, default: str) -> None:
        self._default = default

    def leave_IndentedBlock(
        self, original_node: cst.IndentedBlock, updated_node: cst.IndentedBlock
    ) -> cst.IndentedBlock:
        return updated_node.with_changes(indent=updated_node.indent or self._default)
