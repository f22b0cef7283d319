"""What must hold for a module, however it is laid out."""

import ast
import io
import re
import tokenize
from collections import Counter
from unittest import mock

import transpile
from reformatted.layouts import reformatted
from transpile.analysis.facts import functions_in
from transpile.analysis.python.text import Text
from transpile.engine.screen import Screen

_ON_A_LATE_IMPORT = "# noqa: E402"


def tree_of(source):
    return ast.parse(source.removeprefix("\ufeff"))


def comments_in(source):
    lines = io.StringIO(source.removeprefix("\ufeff"), newline=None)
    tokens = tokenize.generate_tokens(lines.readline)
    return Counter(token.string.rstrip() for token in tokens if token.type == tokenize.COMMENT)


def unscreened(source, **options):
    with (
        mock.patch.object(Screen, "has_no_site", return_value=False),
        mock.patch.object(Screen, "rules_for", lambda self, node, module: self.unscreened(node)),
    ):
        return transpile.rewrite(source, **options)


def fault_in(source, expected, seed, **options):
    """What goes wrong with one layout of `source`, whose own result is `expected`."""
    variant = reformatted(source, seed)
    assert ast.dump(tree_of(variant)) == ast.dump(tree_of(source)), "the fuzzer changed the code"
    result = transpile.rewrite(variant, **options)
    if ast.dump(tree_of(result.code)) != ast.dump(result._tree()):
        return "the text is not the tree that the hook compiles"
    if lost := comments_in(variant) - comments_in(result.code):
        return f"a comment is lost: {min(lost)}"
    # The plain style may write an operand twice, with the comments inside it.
    added = comments_in(result.code) - comments_in(variant) - Counter([_ON_A_LATE_IMPORT])
    if added and not options.get("plain"):
        return f"a comment is added: {min(added)}"
    if _form(result.code) != _form(variant):
        return f"the form went from {_form(variant)} to {_form(result.code)}"
    if not _keeps_the_rest(variant, result):
        return "text outside the repaired functions has changed"
    if transpile.rewrite(result.code, **options).code != result.code:
        return "a second run changes it again"
    # The code may differ: an arm with a comment is a function, and one without may be a lambda.
    other = _verdicts(result) - _verdicts(expected) or _verdicts(expected) - _verdicts(result)
    return f"other findings: {min(other)}" if other else None


def _verdicts(result):
    return Counter((f.rule, "fixed" if f.fixed else f.message) for f in result.findings)


def _form(source):
    newlines = sorted(set(re.findall(r"\r\n|\r|\n", source)))
    return newlines, source.startswith("\ufeff"), source.endswith(("\r", "\n"))


def _keeps_the_rest(source, result):
    """Whether what lies between the repaired functions is there, apart from the new import."""
    text, code = Text(source.removeprefix("\ufeff")), result.code.removeprefix("\ufeff")
    lines = [finding.line for finding in result.findings if finding.fixed]
    if "import runtime" not in source:
        line = r"(; |(\r\n|\r|\n){1,2}|^)from transpile import runtime as \w+"
        line += f"(  {_ON_A_LATE_IMPORT})?"
        code = re.sub(line, "", code, count=1)
    position = start = 0
    for _, function, _ in functions_in(tree_of(source).body):
        if any(function.lineno <= line <= function.end_lineno for line in lines):
            between = text.source[start : text.line_start(text.top_line(function))]
            if (position := code.find(between, position)) < 0:
                return False
            start = text.line_end(function.end_lineno)
    return code.endswith(text.source[start:])
