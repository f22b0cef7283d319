"""A test, a number or a size that the call's inputs determine is worked out ahead of the graph.

It takes the reads that no other rule repairs. Only the arm that a call takes is traced, so an arm
may do anything, and sizes may differ from call to call.

Before:

    if x.any():
        self.seen.append(x.nonzero())
    return x[: x.count_nonzero()]

After:

    if _rt.ahead(x.any()):
        self.seen.append(x.nonzero())
    return x[: x.count_nonzero()]

One call serves every later read, so a read that is sure to follow a call of the runtime gets no
edit. What depends on a layer's output or on a random draw cannot be known ahead.
"""

from __future__ import annotations

import ast
from typing import Any

from transpile.rule import BreakKind, Code, Fix, Kind, MayBeTensor, Rule, Site, syntax

from .shared import explanations, messages, never_compiled, reads, scalars, values

_MAKERS = "as_tensor", "tensor"
_TESTS = ast.Assert, ast.BoolOp, ast.If, ast.IfExp, ast.UnaryOp, ast.While
_COMPREHENSIONS = ast.DictComp, ast.GeneratorExp, ast.ListComp, ast.SetComp
_CALLEES = {*scalars.METHODS, *scalars.FUNCTIONS, *reads.SIZED_BY_DATA, *reads.TAKE_SIZES}
_CALLEES |= {"range", *_MAKERS}


def may_read(node: Any, may_be_tensor: MayBeTensor) -> bool:
    match node:
        case ast.Subscript():
            indices = syntax.indices_of(node)
            slices = (index for index in indices if isinstance(index, ast.Slice))
            parts = [*indices, *(b for s in slices for b in (s.lower, s.upper, s.step) if b)]
        case ast.Call():
            return call_may_read(node, may_be_tensor)
        case ast.BoolOp():
            parts = node.values[:-1]
        case ast.UnaryOp() | ast.Compare():
            is_search = isinstance(node, ast.Compare) and isinstance(
                node.ops[0], ast.In | ast.NotIn
            )
            parts = [node] if is_search or syntax.is_negation(node) else []
        case _ if isinstance(node, _COMPREHENSIONS):
            parts = [test for loop in node.generators for test in loop.ifs]
        case _:
            parts = [node.test]
    return any(map(may_be_tensor, parts))


def call_may_read(call: ast.Call, may_be_tensor: MayBeTensor) -> bool:
    name, parts = syntax.called_name(call), call.args
    if name not in _CALLEES:
        given = (part.elts for part in syntax.arguments_of(call) if isinstance(part, ast.Tuple))
        is_helper = (syntax.path_of(call.func) or "").removeprefix("self.") == name
        return is_helper and any(may_be_tensor(item) for items in given for item in items)
    if name in ("one_hot", "where"):
        return len(parts) == 1 and not call.keywords
    if name in scalars.METHODS or (name in reads.SIZED_BY_DATA and name != "repeat_interleave"):
        return True
    if name in _MAKERS:
        return any(not isinstance(part, ast.Constant) for part in parts[:1])
    if name in reads.SIZE_POSITIONS:
        # As a method, it has one argument fewer.
        parts = parts[reads.SIZE_POSITIONS[name] - (name == "new_full") :][:1]
    elif name in reads.TAKE_SIZES and name not in reads.TAKE_NO_TENSOR_FIRST:
        is_function = syntax.path_of(call.func) in (f"torch.{name}", f"F.{name}")
        parts = parts[1:] if is_function and (parts[1:] or call.keywords) else parts
    named = [word.value for word in call.keywords if word.arg in reads.SIZE_KEYWORDS]
    items = (item for part in (*parts, *named) for item in getattr(part, "elts", [part]))
    return any(may_be_tensor(e.value if isinstance(e, ast.Starred) else e) for e in items)


def makes_sizes(site: Site[Any]) -> bool:
    """Whether Python's sizes go into a tensor for code that may read them back out of sight."""
    call = site.node
    if not (isinstance(call, ast.Call) and call.args):
        return False
    if site.callee(call).full_name not in (f"torch.{name}" for name in _MAKERS):
        return False
    dtype = syntax.keyword_of(call, "dtype")
    if dtype and not any(word in ast.unparse(dtype) for word in ("int", "long")):
        return False
    return values.holds_sizes(site, call.args[0]) and values.is_handed_on(site)


def pattern(site: Site[Any]) -> bool:
    is_read = bool(reads.operands(site)) or makes_sizes(site)
    return is_read and explanations.is_traced(site) and not messages.is_in_message(site)


def replacement(site: Site[Any]) -> Fix:
    """A test of a number needs no edit, since the read that gave the number is a site too."""
    parts = reads.operands(site) or [site.node]
    part = next((part for part in parts if site.kind(part) is not Kind.SCALAR), None)
    if part is None or site.runtime_function(site.at(part).parent) == "ahead":
        return Fix(Code(""))
    return Fix(Code("{rt}.ahead({part})", rt=site.runtime, part=part), part=part)


RULE = Rule(
    name="ahead",
    message="this read of a tensor can be decided ahead of the graph",
    breaks=BreakKind.SCALAR,
    node=(*_TESTS, *_COMPREHENSIONS, ast.Call, ast.Compare, ast.Subscript),
    screen=may_read,
    pattern=pattern,
    heuristics=[reads.has_graph_around, reads.is_no_float, reads.comes_from_inputs],
    never_compiled=[
        never_compiled.in_constructor,
        never_compiled.in_setup_code,
        never_compiled.around_a_model,
    ],
    replacement=replacement,
    last_resort=True,
    priority=-50,
    advice="work the value out before the compiled code, and pass it in as a Python value",
)
