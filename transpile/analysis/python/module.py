"""What a module as a whole says about the functions in it."""

from __future__ import annotations

import ast
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

from transpile.analysis.annotations import Kind, annotated
from transpile.analysis.memo import Memo
from transpile.analysis.python.imports import Imports, imports_on_load
from transpile.analysis.python.syntax import (
    Definition,
    Function,
    called_name,
    path_of,
    statements_in,
    walk,
)
from transpile.analysis.vocabulary import TENSOR_METHODS, is_tensor_function, makes_buffer

Caller = tuple[ast.Call, Function | None, ast.ClassDef | None]
"""A call, with the function and the class that it stands in."""
_LAYER = re.compile(r"torch\.nn\.(Linear|Conv\w+|Embedding|\w+Norm(\dd)?|\w+Loss|Sigmoid)")
_LOGGER_FACTORIES = {"getLogger", "get_logger", "getChild", "LoggerAdapter"}


@dataclass
class ClassFacts:
    """What a class does with its attributes, named as `self.name`."""

    is_nn_module: bool = False
    tensors: set[str] = field(default_factory=set)
    buffer_objects: set[str] = field(default_factory=set)
    """Those that were made by `nn.Buffer`."""
    counters: set[str] = field(default_factory=set)
    """Those that have no dimensions."""
    layers: set[str] = field(default_factory=set)
    """Those of torch's own modules that give one tensor."""
    properties: set[str] = field(default_factory=set)
    """The bare names of its properties."""
    nodes: list[ast.ClassDef] = field(default_factory=list)
    """The class, and those of its bases that this module defines."""

    def methods(self) -> Iterator[tuple[Function, ast.ClassDef]]:
        return ((m, node) for node in self.nodes for m in node.body if isinstance(m, Function))

    def defines(self, name: str) -> bool:
        return any(method.name == name for method, _ in self.methods())


class ModuleFacts(Memo):
    def __init__(self, tree: ast.Module, runtime_name: str, runtime_line: int | None) -> None:
        self.imports = Imports(tree)
        self.runtime_name = runtime_name
        """The name under which rewritten code reaches `transpile.runtime`."""
        self._runtime_line = runtime_line
        self.globals: dict[str, ast.expr | None] = {}
        """Names that the module defines itself, with the value assigned if there is one."""
        self.torch_names = list(_names_for_torch(tree))
        """The global names of the `torch` package itself."""
        statements = list(statements_in(tree.body, Definition))
        self.functions = {n.name: n for n in statements if isinstance(n, Function)}
        self._tree = tree
        self._classes = {n.name: n for n in statements if isinstance(n, ast.ClassDef)}
        for node in statements:
            if isinstance(node, Definition):
                self.globals[node.name] = None
            elif isinstance(node, ast.Assign):
                names = (target.id for target in node.targets if isinstance(target, ast.Name))
                self.globals.update(dict.fromkeys(names, node.value))

    def resolve(self, path: str) -> str:
        """The full name of an import or a builtin, if no variable hides it; else empty."""
        root, dot, rest = path.partition(".")
        if root == self.runtime_name:
            return f"transpile.runtime{dot}{rest}"
        if imported := self.imports.names.get(root):
            return f"{imported}{dot}{rest}"
        if root in self.imports.c_libraries:
            return f"ctypes.CDLL{dot}{rest}"
        return "" if dot or root in self.globals else root

    @cached_property
    def calls(self) -> dict[str, list[Caller]]:
        """Every call in the module, by the last name of its callee."""
        found = defaultdict(list)
        stack: list[tuple[ast.AST, Function | None, ast.ClassDef | None]]
        stack = [(self._tree, None, None)]
        while stack:
            top, function, owner = stack.pop()
            if isinstance(top, Function) and not (function and top.name.startswith("_")):
                function = top  # an arm, such as `_then`, counts as part of its function
            elif isinstance(top, ast.ClassDef):
                function, owner = None, top
            for node in walk(ast.iter_child_nodes(top), stop=Definition):
                if isinstance(node, ast.Call):
                    found[called_name(node)].append((node, function, owner))
                elif isinstance(node, Definition):
                    stack.append((node, function, owner))
        return found

    def has_runtime_at(self, line: int) -> bool:
        """Whether the module imports the runtime above `line`. If not, the function there must."""
        return self._runtime_line is not None and self._runtime_line < line

    def is_logger(self, expr: ast.expr) -> bool:
        """Whether `expr` fetches a logger, or is a global that was given one."""
        return called_name(self.globals.get(path_of(expr) or "") or expr) in _LOGGER_FACTORIES

    def class_facts(self, node: ast.ClassDef) -> ClassFacts:
        return self.once(ModuleFacts._read_class, node)

    def _read_class(self, node: ast.ClassDef, heir: ClassFacts | None = None) -> ClassFacts:
        """A base class adds to the facts of its `heir`."""
        facts = heir or ClassFacts()
        facts.nodes.append(node)
        for base in node.bases:
            facts.is_nn_module |= (self.imports.resolve(base) or "").startswith("torch.nn.")
            if (local := self._classes.get(path_of(base) or "")) and local not in facts.nodes:
                self._read_class(local, facts)
        self._read_attributes(node, facts)
        facts.is_nn_module |= facts.defines("forward")
        return facts

    def _read_attributes(self, node: ast.ClassDef, facts: ClassFacts) -> None:
        for statement in statements_in(node.body):
            if not isinstance(value := getattr(statement, "value", None), (ast.Call, ast.BinOp)):
                continue
            if isinstance(value, ast.Call) and called_name(value) == "register_buffer":
                facts.is_nn_module = True
                if value.args and isinstance(value.args[0], ast.Constant):
                    facts.tensors.add(path := f"self.{value.args[0].value!s}")
                    facts.counters.update(path for e in value.args[1:2] if _has_no_dimensions(e))
            paths = (path_of(target) or "" for target in getattr(statement, "targets", ()))
            if attributes := [path for path in paths if path.startswith("self.")]:
                maker = self.imports.resolve(getattr(value, "func", value)) or ""
                facts.is_nn_module |= maker.startswith("torch.nn.")
                if self._makes_tensor(value):
                    facts.tensors.update(attributes)
                if _has_no_dimensions(value):
                    facts.counters.update(attributes)
                if _LAYER.fullmatch(maker):
                    facts.layers.update(attributes)
                if makes_buffer(maker):
                    facts.buffer_objects.update(attributes)
        for member in node.body:
            if isinstance(member, Function) and "property" in map(path_of, member.decorator_list):
                facts.properties.add(member.name)
            if isinstance(member, ast.AnnAssign) and annotated(member.annotation) is Kind.TENSOR:
                facts.tensors.add(f"self.{path_of(member.target)}")

    def _makes_tensor(self, expr: ast.expr) -> bool:
        match expr:
            case ast.BinOp(left, _, right):
                return self._makes_tensor(left) or self._makes_tensor(right)
            case ast.Call(callee) if maker := self.imports.resolve(callee):
                # A plain rewrite writes `torch.where`, and must not create evidence for a next run.
                return is_tensor_function(maker) and maker != "torch.where"
            case ast.Call(ast.Attribute(receiver, name)) if name in TENSOR_METHODS:
                return name in ("clone", "detach") or self._makes_tensor(receiver)
        return False


def _has_no_dimensions(maker: ast.expr) -> bool:
    """`torch.tensor(0)` or `torch.zeros(())`, perhaps inside `nn.Buffer`."""
    if not (isinstance(maker, ast.Call) and maker.args):
        return False
    name, first = called_name(maker), maker.args[0]
    if name in ("ones", "zeros"):
        return isinstance(first, ast.Tuple | ast.List) and not first.elts
    if name == "Buffer":
        return _has_no_dimensions(first)
    return name == "tensor" and isinstance(first, ast.Constant | ast.UnaryOp)


def _names_for_torch(tree: ast.Module) -> Iterator[str]:
    for statement in imports_on_load(tree.body):
        for alias in statement.names if isinstance(statement, ast.Import) else ():
            if alias.name == "torch" or (alias.name.startswith("torch.") and not alias.asname):
                yield alias.asname or "torch"
