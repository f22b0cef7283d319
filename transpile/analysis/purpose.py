"""Tells code that is surely compiled from code that never is: set-up, loading, training loops."""

from __future__ import annotations

import ast
import re

from transpile.analysis.scope import Scope
from transpile.analysis.syntax import Function, called_name, path_of, walk

_FUNCTION = re.compile(
    r"^_*(assert|collate|convert|download|draw|export|extra_repr|from_(config|dict|file|pretrained)"
    r"|init|load|parse|plot|post_?process|pre_?process|read|reset|resize_(\w+_)?(bias|embeddings)"
    r"|save|show|test|to_(dict|json|list|numpy|pil)|tolist|visuali[sz]e|write)(_|$|[A-Z])"
    r"|state_dict$|^__(?!call|init)\w+__$"
)
_CLASS = re.compile(
    r"(Callback|Dataset|Extractor|Loader|Pipeline|ProcessorMixin|ImageProcessor\w*|TestCase"
    r"|Tokenizer\w*|Transform|Writer)$"
)
_CALLS = {"astype", "backward", "batch_decode", "numpy", "open", "zero_grad"}
_ENTRY_POINTS = {"forward", "step"}


def is_never_compiled(scope: Scope) -> bool:
    name = scope.function.name
    if name in _ENTRY_POINTS or scope.was_traced:
        return False
    facts = scope.class_facts
    bases = [ast.unparse(base) for node in facts.nodes for base in node.bases]
    if not facts.is_nn_module and any(map(_CLASS.search, bases)):
        return True
    called = {called_name(node) for node in scope.nodes if isinstance(node, ast.Call)}
    is_set_up = _FUNCTION.search(name) and name != "__init__"
    return bool(is_set_up or called & _CALLS)


def runs_in_forward(scope: Scope) -> bool:
    """Whether the function is compiled by a decorator, or is `forward` or a method that it uses."""
    if "torch.compile" in scope.decorators or scope.was_traced:
        return True
    if scope.outer and not scope.owner:
        return runs_in_forward(scope.outer)
    members = (member for node in scope.class_facts.nodes for member in node.body)
    methods = [member for member in members if isinstance(member, Function)]
    reached, count = {"self.forward"}, 0
    while count != len(reached):
        count = len(reached)
        for node in walk(method for method in methods if f"self.{method.name}" in reached):
            if isinstance(node, ast.Attribute):
                reached.add(path_of(node) or "")
    return f"self.{scope.function.name}" in reached
