"""Plain PyTorch that Dynamo does not support is traced in an equivalent form.

It covers `Variable`, changes of `requires_grad`, recurrent layers, packed sequences,
`torch.autograd.grad`, and one tensor in two arguments of an `autograd.Function`.

Before:

    h = torch.autograd.Variable(x.sin())
    h.requires_grad = True

After:

    h = torch.autograd.Variable(_rt.ahead(x.sin()))
    h.requires_grad = True

One call serves the rest of the trace, so a site that is sure to follow one gets no edit.
"""

from __future__ import annotations

import ast
import re
from typing import Any

from transpile.rule import Code, Fix, Rule, Site, syntax

from .shared import explanations, never_compiled, values

_FLAG = "requires_grad"
_FUNCTIONS = {
    *("torch.autograd.Variable", "torch.autograd.variable.Variable", "torch.autograd.grad"),
    *("torch.nn.utils.rnn.pack_padded_sequence", "torch.nn.utils.rnn.pad_packed_sequence"),
    *("torch.nn.Parameter", "torch.nn.parameter.Parameter"),
}
_CALLEES = {"requires_grad_", *(name.rpartition(".")[2] for name in _FUNCTIONS)}
_LAYERS = {"torch.nn.GRU", "torch.nn.LSTM", "torch.nn.RNN"}
_LAYER_NAME = re.compile("gru|lstm|rnn", re.IGNORECASE)


def may_be_site(node: ast.Assign | ast.Attribute | ast.Call, _: object) -> bool:
    match node:
        case ast.Attribute(attr=name, ctx=ast.Store()):
            return name == _FLAG
        case ast.Attribute(ast.Name("self"), name):
            return bool(_LAYER_NAME.search(name))
        case ast.Assign([ast.Tuple([_, _])], ast.Call(ast.Attribute(ast.Name("self")))):
            return True
        case ast.Call():
            is_named = syntax.called_name(node) in _CALLEES
            return is_named or bool(_given_flag(node) or _repeated_argument(node))
    return False


def _given_flag(call: ast.Call) -> ast.expr | None:
    flag = syntax.keyword_of(call, _FLAG)
    return flag if isinstance(flag, ast.Constant) and flag.value is True else None


def _repeated_argument(call: ast.Call) -> ast.expr | None:
    paths = list(map(syntax.path_of, call.args)) if syntax.called_name(call) == "apply" else []
    return next((call.args[at] for at, p in enumerate(paths) if p and paths.count(p) > 1), None)


def first_operand(site: Site[Any]) -> ast.expr | None:
    """What Python evaluates ahead of the unsupported step."""
    match site.node:
        case ast.Attribute(owner, "requires_grad", ast.Store()):
            return None if _may_freeze_weights(site, owner) else owner
        case ast.Call(ast.Attribute(owner, "requires_grad_")):
            return None if _may_freeze_weights(site, owner) else owner
        case ast.Attribute(ast.Name("self") as owner, name, ast.Load()):
            return owner if _LAYER_NAME.search(name) and _is_layer(site, name) else None
        case ast.Assign(
            [ast.Tuple([_, _])], ast.Call(ast.Attribute(ast.Name("self") as owner, name))
        ):
            return owner if not _LAYER_NAME.search(name) and _is_layer(site, name) else None
        case ast.Call(callee) if site.resolve(callee) in _FUNCTIONS:
            first = next(iter(syntax.arguments_of(site.node)), None)
            return None if not first or isinstance(first, ast.Starred) else _size_in(first) or first
        case ast.Call(callee) if site.resolve(callee).rpartition(".")[0] == "torch":
            return _given_flag(site.node)
        case ast.Call():
            return _repeated_argument(site.node)
    return None


def _may_freeze_weights(site: Site[Any], owner: ast.expr) -> bool:
    is_in_loop = any(isinstance(node, ast.For) for node in site.ancestors())
    is_weight = is_in_loop or isinstance(owner, ast.Attribute)
    return is_weight and not never_compiled.runs_in_forward(site)


def _is_layer(site: Site[Any], name: str) -> bool:
    """Or holds one. That goes by a constructor or, if a setting chooses that, by its own name."""
    for node in syntax.walk(values.classes(site)):
        match node:
            case ast.Assign([ast.Attribute(ast.Name("self"), attr)], ast.Call(maker) as value):
                parts = syntax.walk(value) if attr == name else ()
                makers = (site.resolve(part.func) for part in parts if isinstance(part, ast.Call))
                is_chosen = attr == name and isinstance(maker, ast.Call | ast.Subscript)
                if _LAYERS.intersection(makers) or (is_chosen and _LAYER_NAME.search(name)):
                    return never_compiled.runs_in_forward(site)
    return False


def _size_in(data: ast.expr) -> ast.expr | None:
    """That of `torch.FloatTensor(x.size()).normal_()`, which Dynamo alone takes for contents."""
    match data:
        case ast.Call(
            ast.Attribute(attr=name) | ast.Name(name),
            [ast.Call(ast.Attribute(attr="size" | "ahead")) | ast.Attribute(attr="shape") as size],
        ) if name.endswith("Tensor"):
            return size
        case ast.Call(ast.Attribute(receiver)):
            return _size_in(receiver)
    return None


def pattern(site: Site[Any]) -> bool:
    return first_operand(site) is not None and explanations.is_traced(site)


def replacement(site: Site[Any]) -> Fix:
    part = first_operand(site)
    if part is None or site.runtime_function(part) == "ahead":
        return Fix(Code(""))
    return Fix(Code("{rt}.ahead({part})", rt=site.runtime, part=part), part=part)


RULE = Rule(
    name="unsupported",
    message="Dynamo does not support this, and it can be traced in an equivalent form",
    node=(ast.Assign, ast.Attribute, ast.Call),
    screen=may_be_site,
    pattern=pattern,
    never_compiled=[
        never_compiled.in_constructor,
        never_compiled.in_setup_code,
        never_compiled.in_driver,
        never_compiled.around_a_model,
    ],
    replacement=replacement,
    last_resort=True,
    priority=-40,
    advice="do this outside the compiled code",
)
