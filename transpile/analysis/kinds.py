"""Which expressions of a function are tensors, as far as its source shows."""

from __future__ import annotations

import ast
import enum
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property

from transpile.analysis import vocabulary as known
from transpile.analysis.scope import Scope
from transpile.analysis.syntax import arguments_of, called_name, parameters_of, path_of, walk


class Kind(enum.IntEnum):
    """Ordered so that combining two values gives the greater kind."""

    STATIC = enum.auto()
    """No tensor: a flag, a size, a NumPy array."""
    UNKNOWN = enum.auto()
    LIKELY = enum.auto()
    """Came from tensors through code that is out of sight."""
    SCALAR = enum.auto()
    """A Python value that was read from a tensor."""
    TENSOR = enum.auto()


_STATIC_BUILTINS = {"callable", "hasattr", "id", "isinstance", "issubclass", "len", "range", "type"}
_CONVERTERS = {"bool", "complex", "float", "format", "int", "repr", "str"}
_PASS_THROUGH = {"abs", "enumerate", "max", "min", "pow", "reversed", "round", "sum", "zip"}
_ARRAY_PACKAGES = ("numpy.", "scipy.", "pandas.", "jax.", "tensorflow.", "cv2.")
_CONTAINER = re.compile(r"(list|tuple|dict|set|sequence|mapping|iterable|callable)\[", re.I)
_NOT_TENSOR = re.compile(r"\b(bool|int|float|str|bytes|ndarray|NDArray|dtype|device|Size)\b")
_ORDERINGS = ast.Lt | ast.LtE | ast.Gt | ast.GtE


class Kinds:
    """A variable has one kind in the whole function: the greatest that anything suggests."""

    def __init__(self, scope: Scope, outer: Kinds | None = None) -> None:
        self._scope, self._outer = scope, outer

    def of(self, expr: ast.expr) -> Kind:
        return self._of(expr, self._variables)

    def of_variable(self, path: str) -> Kind:
        return self._variables.get(path) or self._outside(path)

    @cached_property
    def handles_tensors(self) -> bool:
        if self._scope.function.name == "forward" or Kind.TENSOR in self._variables.values():
            return True
        annotations = filter(None, (arg.annotation for arg in parameters_of(self._scope.function)))
        calls = (node for node in self._scope.nodes if isinstance(node, ast.Call))
        return any("Tensor" in ast.unparse(annotation) for annotation in annotations) or any(
            self.of(call) is Kind.TENSOR for call in calls
        )

    @cached_property
    def _variables(self) -> dict[str, Kind]:
        declared = dict(self._parameters())
        sources: defaultdict[str, list[ast.expr]] = defaultdict(list)
        for path, value in self._assignments():
            sources[path].append(value)
        used_as = self._uses()
        kinds = dict.fromkeys(sources, Kind.STATIC) | used_as | declared
        for _ in range(4):  # enough for values that travel backwards through loops
            before = dict(kinds)
            for path in {**declared, **sources}:
                given = [self._of(value, kinds) for value in sources[path]]
                if path in declared:
                    given.append(declared[path])
                elif "." in path:
                    given.append(self._outside(path))
                kind = max(given)
                kinds[path] = used_as.get(path, kind) if _is_open(kind) else kind
            if kinds == before:
                break
        return kinds

    def _parameters(self) -> Iterator[tuple[str, Kind]]:
        function = self._scope.function
        is_forward = function.name == "forward" and self._scope.owner is not None
        required = function.args.args[1 : len(function.args.args) - len(function.args.defaults)]
        for arg in parameters_of(function):
            if arg.annotation and arg not in (function.args.vararg, function.args.kwarg):
                yield arg.arg, _annotated(ast.unparse(arg.annotation))
            elif is_forward and arg in required:
                yield arg.arg, Kind.LIKELY
            else:
                yield arg.arg, Kind.UNKNOWN
        for node in self._scope.nodes:
            if isinstance(node, ast.AnnAssign) and (path := path_of(node.target)):
                yield path, _annotated(ast.unparse(node.annotation))

    def _assignments(self) -> Iterator[tuple[str, ast.expr]]:
        for node in self._scope.nodes:
            if isinstance(node, ast.Assign):
                for target in node.targets:
                    yield from _unpack(target, node.value)
            elif isinstance(node, ast.AnnAssign | ast.AugAssign | ast.NamedExpr) and node.value:
                yield from _unpack(node.target, node.value)
            elif isinstance(node, ast.For | ast.comprehension):
                yield from _unpack(node.target, self._items(node.iter))

    def _items(self, iterable: ast.expr) -> ast.expr:
        """An expression of the same kind, and the same tuple shape, as the items."""
        if isinstance(iterable, ast.Call) and iterable.args:
            maker, items = self._scope.resolve(iterable.func), map(self._items, iterable.args)
            if maker == "enumerate":
                return ast.Tuple([ast.Constant(0), next(items)])
            if maker == "zip":
                return ast.Tuple(list(items))
        return iterable

    def _uses(self) -> dict[str, Kind]:
        """Variables that are used as only a tensor, or only an array, can be."""
        tensors, arrays = [], []
        for node in walk(self._scope.function.body):
            if isinstance(node, ast.Attribute) and node.attr in {"shape", "requires_grad"}:
                tensors.append(node.value)
            elif isinstance(node, ast.Call):
                full_name, name = self._scope.resolve(node.func), called_name(node)
                if full_name.startswith(_ARRAY_PACKAGES) or full_name == "torch.from_numpy":
                    arrays += node.args[:1]
                elif known.is_tensor_function(full_name):
                    tensors += node.args[:1] if name not in known.SIZE_FIRST_FUNCTIONS else []
                elif isinstance(node.func, ast.Attribute) and not full_name:
                    if name in known.TENSOR_METHODS or name in {"dim", "item", "numel"}:
                        tensors.append(node.func.value)
                    elif name == "astype":
                        arrays.append(node.func.value)
        uses = {path_of(expr): Kind.TENSOR for expr in tensors}
        uses.update((path_of(expr), Kind.STATIC) for expr in arrays)
        return {path: kind for path, kind in uses.items() if path and path != "self"}

    def _outside(self, path: str) -> Kind:
        if path in self._scope.class_facts.tensors:
            return Kind.TENSOR
        if self._outer and path.partition(".")[0] not in self._scope.locals:
            return self._outer.of_variable(path)
        return Kind.UNKNOWN

    def _of(self, expr: ast.expr, kinds: dict[str, Kind]) -> Kind:
        def greatest(parts: Iterable[ast.expr]) -> Kind:
            return max((self._of(part, kinds) for part in parts), default=Kind.STATIC)

        if (path := path_of(expr)) in kinds:
            return kinds[path]
        if path and (outside := self._outside(path)) is not Kind.UNKNOWN:
            return outside
        match expr:
            case ast.Call():
                return self._of_call(expr, kinds, greatest(arguments_of(expr)))
            case ast.Attribute(value=owner, attr=name):
                if name in known.METADATA_ATTRIBUTES:
                    return Kind.STATIC
                return self._of(owner, kinds) if name in known.VIEW_ATTRIBUTES else Kind.UNKNOWN
            case ast.Compare(left=left, ops=ops, comparators=rights):
                return _compared(expr, greatest([left, *rights]), greatest(rights), ops[0])
            case ast.BinOp(left=left, right=right):
                is_text = isinstance(left, ast.JoinedStr) or _is_text(left)
                return Kind.STATIC if is_text else greatest([left, right])
            case ast.BoolOp(values=parts):
                return greatest(parts)
            case ast.IfExp(body=first, orelse=second):
                return greatest([first, second])
            case ast.UnaryOp(operand=inner) | ast.Subscript(value=inner):
                return self._of(inner, kinds)
            case ast.NamedExpr(value=inner):
                return self._of(inner, kinds)
            case ast.Constant() | ast.JoinedStr():
                return Kind.STATIC
            case ast.GeneratorExp(elt=item):
                return self._of(item, kinds)
        return Kind.UNKNOWN

    def _of_call(self, call: ast.Call, kinds: dict[str, Kind], arguments: Kind) -> Kind:
        full_name, name = self._scope.resolve(call.func), called_name(call)
        if runtime_function := self._scope.runtime_function(call):
            is_result = runtime_function in {"where", "both", "either", "negate"}
            return Kind.TENSOR if is_result else Kind.STATIC
        if known.is_tensor_function(full_name):
            return Kind.TENSOR
        if full_name.startswith("torch."):
            return Kind.SCALAR if name in known.SCALAR_READS else Kind.STATIC
        if full_name in _STATIC_BUILTINS or full_name.startswith(_ARRAY_PACKAGES):
            return Kind.STATIC
        if full_name in _CONVERTERS | {"all", "any"} or full_name.startswith("math."):
            return Kind.SCALAR if arguments >= Kind.SCALAR else Kind.STATIC
        if full_name in _PASS_THROUGH:
            return arguments
        if isinstance(call.func, ast.Attribute) and not full_name:
            receiver = self._of(call.func.value, kinds)
            if name in known.METADATA_METHODS or receiver is Kind.STATIC:
                return Kind.STATIC
            if name in known.SCALAR_READS or receiver is Kind.SCALAR:
                return Kind.SCALAR
            is_self = path_of(call.func.value) == "self"
            if receiver is Kind.TENSOR or (name in known.TENSOR_METHODS and not is_self):
                return Kind.TENSOR
        return Kind.LIKELY if arguments in (Kind.LIKELY, Kind.TENSOR) else Kind.UNKNOWN


def _is_open(kind: Kind) -> bool:
    return kind in (Kind.UNKNOWN, Kind.LIKELY)


def _is_text(expr: ast.expr) -> bool:
    return isinstance(expr, ast.Constant) and isinstance(expr.value, str | bytes | None)


def _compared(node: ast.Compare, operands: Kind, right: Kind, op: ast.cmpop) -> Kind:
    if isinstance(op, ast.Is | ast.IsNot) or any(map(_is_text, [node.left, *node.comparators])):
        return Kind.STATIC
    if isinstance(op, ast.In | ast.NotIn):
        return Kind.SCALAR if right is Kind.TENSOR else Kind.STATIC
    if operands is Kind.LIKELY:
        return Kind.TENSOR if isinstance(op, _ORDERINGS) else Kind.UNKNOWN
    return operands


def _annotated(annotation: str) -> Kind:
    if "Tensor" in annotation:
        return Kind.LIKELY if _CONTAINER.search(annotation) else Kind.TENSOR
    return Kind.STATIC if _NOT_TENSOR.search(annotation) else Kind.UNKNOWN


def _unpack(target: ast.expr, value: ast.expr) -> Iterator[tuple[str, ast.expr]]:
    if isinstance(target, ast.Tuple | ast.List):
        paired = isinstance(value, ast.Tuple | ast.List) and len(value.elts) == len(target.elts)
        for index, element in enumerate(target.elts):
            yield from _unpack(element, value.elts[index] if paired else value)  # type: ignore[attr-defined]
    elif path := path_of(target):
        yield path, value
