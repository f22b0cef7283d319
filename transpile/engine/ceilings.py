"""The greatest kind that the analysis could find for an expression, worked out far more cheaply.

The order of statements is ignored, nested scopes are merged, and each doubt counts as a tensor.
"""

from __future__ import annotations

import ast
from collections.abc import Iterable

from transpile.analysis import vocabulary as known
from transpile.analysis.annotations import Kind, annotated
from transpile.analysis.heuristics.naming import MASK_NAME, TIMESTEP_NAME
from transpile.analysis.python.lift_calls import Callee
from transpile.analysis.python.module import ModuleFacts
from transpile.analysis.python.syntax import arguments_of, called_name, path_of
from transpile.analysis.tensors import calls
from transpile.analysis.tensors.usage import entry_of, is_text
from transpile.engine.nodes import Nodes

_ORDERINGS = ast.Lt, ast.LtE, ast.Gt, ast.GtE
_SHOW_A_TENSOR = known.TENSOR_METHODS | {"dim", "item", "numel", "requires_grad", "shape"}
_ZERO = ast.Constant(0)


class Ceilings:
    """Whatever may serve as a mask or a position is at least `LIKELY`."""

    def __init__(
        self, nodes: Nodes, module: ModuleFacts, owner: ast.ClassDef | None, defined: set[str]
    ) -> None:
        """`defined` names the module's functions and methods, whose results are followed."""
        self._nodes, self._module, self._owner, self._defined = nodes, module, owner, defined
        self._sources: dict[str, list[ast.AST]] = {}
        self._kinds: dict[str, Kind] = {}
        self._visited: set[str] = set()
        self._has_risen = False
        self._used_as_tensors: set[str | None] | None = None
        for node in nodes[ast.arg]:
            self._sources.setdefault(node.arg, []).append(node)
        for node in nodes[ast.Assign]:
            for target in node.targets:
                self._assign(target, node.value)
        for node in (*nodes[ast.AugAssign], *nodes[ast.NamedExpr], *nodes[ast.AnnAssign]):
            self._assign(node.target, node if isinstance(node, ast.AnnAssign) else node.value)
        for node in (*nodes[ast.For], *nodes[ast.AsyncFor], *nodes[ast.comprehension]):
            match node.target, node.iter:
                case ast.Tuple([count, item]), ast.Call(ast.Name("enumerate")):
                    self._assign(count, _ZERO)
                    self._assign(item, node.iter)
                case _:
                    self._assign(node.target, node.iter)
        for node in nodes[ast.Call]:
            if (name := called_name(node)) == "append" and node.args:
                self._assign(getattr(node.func, "value", node.func), node.args[0])
            elif name == "isinstance" and len(node.args) == 2:
                self._assign(node.args[0], ast.arg("", node.args[1]))

    def _assign(self, target: ast.expr, source: ast.AST) -> None:
        if isinstance(target, ast.Name):
            self._sources.setdefault(target.id, []).append(source)
        elif isinstance(target, ast.Tuple | ast.List):
            for element in target.elts:
                self._assign(element, source)
        elif path := path_of(target):
            self._sources.setdefault(path, []).append(source)

    def any_reaches(self, floor: Kind, expressions: list[ast.expr]) -> bool:
        while True:  # Variables that feed each other rise until they agree.
            self._visited, self._has_risen = set(), False
            if any(self._of(expr) >= floor for expr in expressions):
                return True
            if not self._has_risen:
                return False

    def is_given_slice(self, index: ast.expr) -> bool:
        """Whether `index` is a variable that holds a slice, or else an argument as it came."""
        if not isinstance(index, ast.Name):
            return False
        match self._sources.get(index.id):
            case [ast.IfExp(_, ast.Call(ast.Name("slice")), ast.Name(name))]:
                return not (MASK_NAME.search(name) or TIMESTEP_NAME.fullmatch(name)) and all(
                    isinstance(source, ast.arg) and "Bool" not in ast.unparse(source)
                    for source in self._sources.get(name, [index])
                )
        return False

    def _greatest(self, parts: Iterable[ast.AST]) -> Kind:
        greatest = Kind.STATIC
        for part in parts:
            if (kind := self._of(part)) is Kind.TENSOR:
                return kind
            greatest = max(greatest, kind)
        return greatest

    def _of(self, node: ast.AST) -> Kind:
        match node:
            case ast.Name(name):
                return self._variable(name)
            case ast.Attribute(owner, name):
                if name in known.METADATA_ATTRIBUTES:
                    return Kind.STATIC
                kind = self._variable(path_of(node) or f".{name}")
                return max(kind, self._of(owner)) if name in known.VIEW_ATTRIBUTES else kind
            case ast.Constant() | ast.JoinedStr():
                return Kind.STATIC
            case ast.Compare():
                return self._comparison(node)
            case ast.Call():
                return self._call(node)
            case ast.Subscript(whole, index):
                kind = self._of(whole)
                if kind is Kind.STATIC or not isinstance(index, ast.Constant):
                    return kind
                if (entry := entry_of(node)) and self._is_used_as_tensor(entry):
                    return Kind.TENSOR
                return max(kind, _by_name(str(index.value)))
            case ast.UnaryOp(ast.Invert(), operand):
                return max(self._of(operand), Kind.LIKELY)
            case ast.UnaryOp(_, operand) | ast.NamedExpr(_, operand):
                return self._of(operand)
            case ast.BinOp(left, _, right) | ast.IfExp(_, left, right):
                return self._greatest((left, right))
            case ast.BoolOp(_, parts):
                return self._greatest(parts)
            case ast.Tuple(parts) | ast.List(parts):
                return max(self._greatest(parts), Kind.UNKNOWN)
            case ast.GeneratorExp(item) | ast.ListComp(item) | ast.SetComp(item):
                return max(self._of(item), Kind.UNKNOWN)
            case ast.DictComp():
                return Kind.LIKELY
            case ast.arg(name, None):
                return Kind.LIKELY if name in ("self", "kwargs") else Kind.TENSOR
            case ast.arg(_, ast.expr() as annotation):
                kind = annotated(annotation)
                return Kind.LIKELY if kind is Kind.UNKNOWN else kind
            case ast.AnnAssign(_, annotation, value):
                return max(annotated(annotation), self._of(value or _ZERO))
        return Kind.UNKNOWN

    def _variable(self, path: str) -> Kind:
        if path not in self._visited:
            self._visited.add(path)
            sources = self._sources.get(path, ())
            kind = self._greatest(sources)
            if "." in path or not sources:
                kind = max(kind, self._inherited(path))
            if Kind.STATIC < kind < Kind.TENSOR:
                is_tensor = self._is_used_as_tensor(path)
                kind = Kind.TENSOR if is_tensor else max(kind, _by_name(path.rpartition(".")[2]))
            self._has_risen |= kind > self._kinds.get(path, Kind.STATIC)
            self._kinds[path] = kind
        return self._kinds.get(path, Kind.STATIC)

    def _inherited(self, path: str) -> Kind:
        if self._owner and "." in path:
            facts = self._module.class_facts(self._owner)
            if path in facts.tensors or path.rpartition(".")[2] in facts.properties:
                return Kind.TENSOR
        return Kind.UNKNOWN

    def _is_used_as_tensor(self, path: str) -> bool:
        if self._used_as_tensors is None:
            nodes = self._nodes
            used = [node.value for node in nodes[ast.Attribute] if node.attr in _SHOW_A_TENSOR]
            for call in nodes[ast.Call]:
                if call.args and (name := likely_callee(call, self._module).full_name).startswith(
                    "torch."
                ):
                    used += call.args[: 2 if name.endswith(("close", "equal")) else 1]
                elif called_name(call) in ("all", "any"):
                    used += [part.left for part in call.args if isinstance(part, ast.Compare)]
            for node in nodes[ast.Compare]:
                if isinstance(node.left, ast.Constant | ast.UnaryOp) and not is_text(node.left):
                    used += node.comparators
            self._used_as_tensors = {path_of(expr) or entry_of(expr) for expr in used}
        return path in self._used_as_tensors

    def _comparison(self, node: ast.Compare) -> Kind:
        operator, operands = node.ops[0], [node.left, *node.comparators]
        if isinstance(operator, ast.Is | ast.IsNot) or any(map(is_text, operands)):
            return Kind.STATIC
        if isinstance(operator, ast.In | ast.NotIn):
            return Kind.TENSOR if self._of(operands[1]) >= Kind.LIKELY else Kind.STATIC
        kind = self._greatest(operands)
        if kind is Kind.LIKELY and isinstance(operator, _ORDERINGS):
            return Kind.TENSOR
        return Kind.LIKELY if kind is Kind.UNKNOWN else kind

    def _call(self, call: ast.Call) -> Kind:
        callee = likely_callee(call, self._module)
        # Many callees settle it alone, which spares following the inputs.
        least = calls.known_result(callee, Kind.UNKNOWN, Kind.STATIC)
        if least and least is calls.known_result(callee, Kind.TENSOR, Kind.TENSOR):
            return least
        arguments = self._greatest(arguments_of(call))
        receiver = self._of(callee.receiver) if callee.receiver else Kind.UNKNOWN
        if kind := calls.known_result(callee, receiver, arguments):
            return kind
        layers = self._module.class_facts(self._owner).layers if self._owner else ()
        if callee.name in self._defined or path_of(call.func) in layers:
            return Kind.TENSOR
        guess = calls.guessed_result(callee, Kind.TENSOR if arguments > Kind.LIKELY else arguments)
        return max(guess, _by_name(callee.name))


def likely_callee(call: ast.Call, module: ModuleFacts) -> Callee:
    """As if no variable hid an import or a builtin. It lacks the inputs."""
    function, name = call.func, called_name(call)
    if full_name := module.imports.resolve(function):
        return Callee(full_name.rpartition(".")[2], full_name, None, [])
    if isinstance(function, ast.Attribute):
        return Callee(name, "", function.value, [])
    return Callee(name, "" if name in module.globals else name, None, [])


def _by_name(name: str) -> Kind:
    return Kind.LIKELY if MASK_NAME.search(name) else Kind.UNKNOWN
