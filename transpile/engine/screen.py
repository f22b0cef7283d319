"""Tells cheaply which functions cannot hold a site, so that the analysis can pass over them.

It errs towards letting a function through, and lets all through for a rule that it does not know.
`python tests/reformatted/sweep.py FOLDER` checks on real code that it hides no finding.
"""

from __future__ import annotations

import ast
from collections.abc import Iterable

from transpile.analysis import vocabulary as known
from transpile.analysis.annotations import Kind
from transpile.analysis.constructs.messages import has_logger_method
from transpile.analysis.foreign import C_MODULES, PACKAGES
from transpile.analysis.heuristics.argument_names import guarded_lookups
from transpile.analysis.python.lift_calls import Callee
from transpile.analysis.python.module import ModuleFacts
from transpile.analysis.python.scope import Scope
from transpile.analysis.python.syntax import arguments_of, indices_of, path_of
from transpile.engine.ceilings import Ceilings, likely_callee
from transpile.engine.nodes import Nodes
from transpile.rule import Rule

SCREENED_RULES = frozenset(
    {
        *("and-or", "as-number", "assert", "branch", "buffer", "constant", "data-size"),
        *("early-return", "expert-loop", "foreign-call", "fused-call", "guard", "host-value"),
        *("log", "loop-exit", "mask", "scalar", "ternary", "torch-check", "unique", "while"),
    }
)
_SUSPECTS = (known.SCALAR_READS | known.SIZED_BY_DATA) - {"repeat_interleave"} | {
    *("Buffer", "_check_tensor_all", "_check_tensor_all_with", "pack_padded_sequence"),
    *("print", "warn"),
}
_OUTSIDE = PACKAGES | C_MODULES | {"datetime", "random", "time"}
_C_LOADERS = "CDLL", "LoadLibrary", "PyDLL", "WinDLL", "dlopen", "load_library"
_CONVERTERS = {"all", "any", "bool", "float", "int", "pow", "round"}


class Screen:
    def __init__(self, module: ModuleFacts, defined: set[str]) -> None:
        """`defined` names the module's functions and methods."""
        self._module, self._defined = module, defined

    @staticmethod
    def suits(rules: Iterable[Rule], source: str) -> bool:
        is_known = SCREENED_RULES.issuperset(rule.name for rule in rules)
        return is_known and not any(loader in source for loader in _C_LOADERS)

    def may_have_sites(self, nodes: Nodes, owner: ast.ClassDef | None) -> bool:
        """For the nodes of an outermost function."""
        if nodes[ast.ClassDef] or self._may_store_buffer(nodes, owner):
            return True
        nested = {inner.name for inner in nodes[ast.FunctionDef][1:]}
        defined = self._defined | nested if nested else self._defined
        try:
            return self._has_cue(nodes, Ceilings(nodes, self._module, owner, defined))
        except RecursionError:
            return True

    def may_be_site(self, node: ast.AST, scope: Scope) -> bool:
        """Rules out the commonest nodes of a function that was let through."""
        if type(node) is ast.Name or type(node) is ast.Attribute:
            # These stand in for an operation that cannot be written again, or for a loop.
            parent = scope.parents[node]
            if isinstance(parent, ast.Attribute | ast.Subscript):
                return isinstance(parent.ctx, ast.Store) or _has_generator(scope.parents[parent])
            return isinstance(parent, ast.For) or _has_generator(parent)
        if type(node) is ast.Call and not _is_assigned_into(node, scope):
            callee = likely_callee(node, self._module)
            return _is_suspect(node, callee) or bool(_numbers(node, callee))
        if type(node) is ast.Subscript and not _is_assigned_into(node, scope):
            return not all(isinstance(i, ast.Slice | ast.Constant) for i in indices_of(node))
        return True

    def _may_store_buffer(self, nodes: Nodes, owner: ast.ClassDef | None) -> bool:
        stores = any(isinstance(node.ctx, ast.Store) for node in nodes[ast.Attribute])
        return bool(stores and owner and self._module.class_facts(owner).buffer_objects)

    def _has_cue(self, nodes: Nodes, ceilings: Ceilings) -> bool:
        asked = _tests(nodes)
        for call in nodes[ast.Call]:
            callee = likely_callee(call, self._module)
            if _is_suspect(call, callee):
                return True
            asked += _numbers(call, callee)
        branches = (*nodes[ast.If], *nodes[ast.IfExp])
        indices = [index for lookup in nodes[ast.Subscript] for index in indices_of(lookup)]
        indices = [index for index in indices if not ceilings.is_given_slice(index)]
        return (
            any(any(guarded_lookups(branch)) for branch in branches)
            or ceilings.any_reaches(Kind.SCALAR, asked)
            or ceilings.any_reaches(Kind.LIKELY, indices)
        )


def _is_assigned_into(node: ast.AST, scope: Scope) -> bool:
    return isinstance(getattr(scope.parents[node], "ctx", None), ast.Store)


def _has_generator(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and any(type(a) is ast.GeneratorExp for a in node.args[:1])


def _is_suspect(call: ast.Call, callee: Callee) -> bool:
    """Whether the callee is enough to make a site."""
    name, full_name = callee.name, callee.full_name
    if name in _SUSPECTS or has_logger_method(call):
        return full_name not in ("math.log", "numpy.log", "torch.log")
    if name in ("as_tensor", "tensor") and call.args:
        is_setting = (path_of(call.args[0]) or "").startswith("self.config.")
        return not (is_setting or isinstance(call.args[0], ast.Constant))
    if "." in full_name and (
        full_name.partition(".")[0] in _OUTSIDE or full_name.startswith("numpy.random.")
    ):
        return True
    return name == "where" and len(arguments_of(call)) < 2


def _tests(nodes: Nodes) -> list[ast.expr]:
    """All that Python asks for its truth, and the searches, which ask it of each item."""
    testers = ast.If, ast.IfExp, ast.While, ast.Assert
    return [
        *(node.test for tester in testers for node in nodes[tester]),
        *(test for loop in nodes[ast.comprehension] for test in loop.ifs),
        *nodes[ast.BoolOp],
        *(node for node in nodes[ast.UnaryOp] if isinstance(node.op, ast.Not)),
        *(node for node in nodes[ast.Compare] if isinstance(node.ops[0], ast.In | ast.NotIn)),
    ]


def _numbers(call: ast.Call, callee: Callee) -> list[ast.expr]:
    """The arguments that are taken as Python numbers."""
    name = callee.name
    if callee.full_name in _CONVERTERS or callee.full_name.startswith("math."):
        return arguments_of(call)
    first = 0 if callee.receiver else 1
    if name == "repeat_interleave":
        return arguments_of(call)[first if call.args[1:] else 0 :]
    if name in known.CLAMPS:
        return arguments_of(call)[first:]
    named = [k.value for k in call.keywords if k.arg in known.NUMBER_KEYWORDS.get(name, ())]
    if name in known.NUMBER_POSITIONS:
        return named + call.args[known.NUMBER_POSITIONS[name] - 1 + first :]
    return named
