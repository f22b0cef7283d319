"""Lays a module out anew, at random, without changing its syntax tree."""

import ast
import collections
import io
import itertools
import keyword
import random
import re
import tokenize
from dataclasses import dataclass, field

from transpile.analysis.python.text import Edit, Text

HEADERS = {"@", "async", "case", "class", "def", "elif", "else", "except", "finally", "for", "if"}
HEADERS |= {"match", "try", "while", "with"}
HABITS = (
    *("backslashes", "blank lines", "comments", "form feeds", "line breaks", "one-liners"),
    *("parentheses", "semicolons", "tight"),
)


@dataclass
class Line:
    """A logical line. Each token comes with the space before it."""

    depth: int
    tokens: list = field(default_factory=list)
    above: list = field(default_factory=list)
    comment: str = ""

    @property
    def is_simple(self):
        return self.tokens[0][1] not in HEADERS


def with_accent(source):
    """Renames the commonest variable, so that columns in bytes and in characters differ."""
    names = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Name))
    counts = collections.Counter(node.id for node in names if isinstance(node.ctx, ast.Store))
    for name, _ in counts.most_common(1):
        return re.sub(rf"""(?<![\w\\]){name}\b(?!["'])""", f"{name}_µ", source)
    return source


def reformatted(source, seed):
    return _Writer(random.Random(seed)).write(source)


class _Writer:
    def __init__(self, rng):
        self._rng, self._numbers = rng, itertools.count()
        self._rates = {habit: rng.choice([0, 0, 0.1, 0.5]) for habit in HABITS}
        self._unit = rng.choice(["    ", "  ", "\t", "   ", " ", " " * 8])
        self._newlines = rng.choice([["\n"], ["\n"], ["\r\n"], ["\r"], ["\n", "\r\n"]])

    def _chance(self, habit, scale=1.0):
        return self._rng.random() < self._rates[habit] * scale

    def _comment(self):
        return f"# note {next(self._numbers)}" + self._rng.choice(["", " é'", ' "(', " \\", ":"])

    def write(self, source):
        lines, tail = _logical_lines(self._with_parentheses(source))
        text = "".join(map(self._line, self._joined(lines))) + "".join(f"{c}\n" for c in tail)
        text = re.sub("\n", lambda _: self._rng.choice(self._newlines), text)
        if self._rng.random() < 0.3:
            text = text.rstrip("\r\n")
        return "\ufeff" * (self._rng.random() < 0.2) + text

    def _with_parentheses(self, source):
        text, edits, stack = Text(source), [], [ast.parse(source)]
        while stack:
            node = stack.pop()
            if isinstance(node, ast.JoinedStr | ast.pattern):
                continue
            annotated = node.target if isinstance(node, ast.AnnAssign) else None
            stack += (child for child in ast.iter_child_nodes(node) if child is not annotated)
            kinds = ast.BinOp | ast.BoolOp | ast.Call | ast.Compare | ast.IfExp | ast.Name
            is_read = isinstance(getattr(node, "ctx", ast.Load()), ast.Load)
            if isinstance(node, kinds) and is_read and self._chance("parentheses", 0.4):
                start, end = text.start(node), text.end(node)
                edits += [Edit(start, start, "("), Edit(end, end, ")")]
        return text.edited(edits).source

    def _joined(self, lines):
        done = []
        for line in lines:
            last = done[-1] if done else None
            fits = last and line.is_simple and not (last.comment or line.above or line.comment)
            if fits and last.is_simple and last.depth == line.depth and self._chance("semicolons"):
                last.tokens += [("", ";")] * (last.tokens[-1][1] != ";")
                last.tokens += [(" ", line.tokens[0][1]), *line.tokens[1:]]
            else:
                done.append(line)
        for index in reversed(range(1, len(done))):
            header, body, *after = done[index - 1 : index + 2]
            is_whole = header.depth < body.depth and not any(a.depth >= body.depth for a in after)
            is_bare = not (header.comment or body.above or body.comment)
            if is_whole and is_bare and body.is_simple and self._chance("one-liners", 1.5):
                header.tokens += [(" ", body.tokens[0][1]), *body.tokens[1:]]
                del done[index]
        return done

    def _line(self, line):
        indent, text = self._unit * line.depth, ""
        if self._chance("blank lines", 0.5):
            text += self._rng.choice(["", indent, " "]) + "\n"
        if self._chance("form feeds", 0.2):
            text += self._rng.choice(["\f\n", "\f" * (not line.above)])
        if self._chance("comments", 0.5):
            text += self._rng.choice([indent, "", indent + self._unit]) + self._comment() + "\n"
        text += "".join(f"{indent}{comment}\n" for comment in line.above) + indent
        brackets, previous = 0, ""
        for space, token in line.tokens:
            if previous.startswith("#"):
                text += f"\n{indent}{self._unit}"
            elif previous:
                text += self._space(space, previous, token, brackets, indent)
            text += token
            brackets += (token in "([{") - (token in ")]}")
            previous = token
        if line.is_simple and previous != ";" and self._chance("semicolons", 0.2):
            text += ";"
        comment = line.comment or (self._comment() if self._chance("comments") else "")
        return text + (f"  {comment}" if comment else "") + "\n"

    def _space(self, space, previous, token, brackets, indent):
        margin = self._rng.choice([indent + self._unit, indent, ""])
        if token.startswith("#"):
            return "  "
        if brackets and self._chance("line breaks", 0.3):
            return (f"  {self._comment()}" if self._chance("comments") else "") + f"\n{margin}"
        if self._chance("backslashes", 0.1):
            return f" \\\n{margin}"
        ends = previous[-1] + token[0]
        can_touch = re.search(r"[\]\[(){},]", ends) or (
            re.fullmatch(r"\w[-+*/<>=]|[-+*/<>=]\w", ends) and not keyword.iskeyword(previous)
        )
        return "" if can_touch and self._chance("tight", 2) else space.replace("\n", "\n" + indent)


def _logical_lines(source):
    """Also gives the comments that follow the last."""
    text, lines, line = Text(source), [], Line(0)
    depth = position = nesting = start = 0
    for token in tokenize.generate_tokens(io.StringIO(source).readline):
        kind = tokenize.tok_name[token.type]
        if kind in ("INDENT", "DEDENT", "ENDMARKER", "NL"):
            depth += (kind == "INDENT") - (kind == "DEDENT")
            continue
        begin, end = (text.line_start(row) + column for row, column in (token.start, token.end))
        start = start if nesting else begin
        nesting += kind.endswith("STRING_START") - kind.endswith("STRING_END")
        if nesting:
            continue
        if kind == "NEWLINE":
            if line.tokens[-1][1].startswith("#"):
                line.comment = line.tokens.pop()[1]
            line.depth = depth
            lines.append(line)
            line = Line(0)
        elif kind == "COMMENT" and not line.tokens:
            line.above.append(token.string)
        else:
            space = re.sub(r"\n[ \t]*", "\n    ", source[position:start])
            line.tokens.append((space, source[start:end]))
        position = end
    return lines, line.above
