"""`OperatorModule`: a namespace of custom operators."""

from __future__ import annotations

import functools
import re
import threading
from collections.abc import Callable
from typing import Any, TypeVar, overload

from transpile.graph.operators.definition import Inline, Opaque
from transpile.graph.operators.entry import Entry, entries
from transpile.graph.operators.operator import Operator

_O = TypeVar("_O", bound=Operator)
_Function = Callable[..., Any]

_NAME = re.compile(r"[A-Za-z][A-Za-z0-9]*(_[A-Za-z0-9]+)*")
_lock = threading.RLock()
_modules: dict[str, OperatorModule] = {}


class OperatorModule:
    """A name belongs to one module in a process, unless `replace` hands it to a new, empty one."""

    def __init__(self, name: str, *, replace: bool = False) -> None:
        self.name = _checked(name, "an operator module")
        self._operators: dict[str, Operator] = {}
        with _lock:
            if name in _modules and not replace:
                raise ValueError(
                    f"operator module {name} exists; get it with OperatorModule.named, "
                    "or pass replace=True"
                )
            _modules[name] = self

    @staticmethod
    def named(name: str) -> OperatorModule:
        if name not in _modules:
            raise KeyError(f"no operator module {name}; there are: {_listed(_modules)}")
        return _modules[name]

    @staticmethod
    def modules() -> dict[str, OperatorModule]:
        return dict(_modules)

    def operators(self) -> dict[str, Operator]:
        return dict(self._operators)

    def __getitem__(self, name: str) -> Operator:
        if name not in self._operators:
            known = _listed(self._operators)
            raise KeyError(f"no operator {self.name}.{name}; the module has: {known}")
        return self._operators[name]

    def __contains__(self, name: object) -> bool:
        return name in self._operators

    __iter__ = None  # or Python would iterate by asking for operator 0

    def __repr__(self) -> str:
        return f"<operator module {self.name}: {_listed(self._operators)}>"

    def __reduce__(self) -> Any:
        return OperatorModule.named, (self.name,)

    def operator(
        self,
        *,
        kernel: _Function,
        pure: bool,
        backward: _Function | None = None,
        differentiable: bool = True,
        decomposition: _Function | None = None,
        name: str | None = None,
        replace: bool = False,
    ) -> Callable[[_Function], Operator]:
        """Decorates an implementation. `kernel` maps the types of its tensors to its result's."""

        def define(implementation: _Function) -> Operator:
            made = _like(implementation)
            made.implementation, made.kernel, made.pure = implementation, kernel, pure
            made.backward, made.differentiable = backward, differentiable
            made.decomposition = decomposition
            return self.register(_name_of(implementation, name), made, replace=replace)

        return define

    @overload
    def inline(
        self, function: _Function, /, *, name: str | None = None, replace: bool = False
    ) -> Operator: ...

    @overload
    def inline(
        self, /, *, name: str | None = None, replace: bool = False
    ) -> Callable[[_Function], Operator]: ...

    def inline(
        self,
        function: _Function | None = None,
        /,
        *,
        name: str | None = None,
        replace: bool = False,
    ) -> Any:
        """Decorates a function of torch operations, which is traced like any other."""
        if function is None:
            return functools.partial(self.inline, name=name, replace=replace)
        made, name = _like(function), _name_of(function, name)
        return self._add(name, made, replace, inline=function)

    def register(self, name: str, operator: _O, *, replace: bool = False) -> _O:
        """Takes an instance of a subclass of `Operator`, and gives it back."""
        if not isinstance(operator, Operator):
            raise TypeError(
                f"operator {self.name}.{name}: expected an instance of Operator, not {operator!r}"
            )
        return self._add(name, operator, replace)

    def _add(self, name: str, operator: _O, replace: bool, inline: _Function | None = None) -> _O:
        full_name = f"{self.name}.{_checked(name, 'an operator')}"
        with _lock:
            if _modules[self.name] is not self:
                raise ValueError(f"operator {full_name}: this module has been replaced")
            if name in self._operators and not replace:
                raise ValueError(f"operator {full_name} exists; pass replace=True to replace it")
            entry = entries.get(full_name) or Entry(self.name, name)
            if operator._entry not in (None, entry):
                raise ValueError(f"operator {full_name}: this instance is already {operator.name}")
            if inline is None:
                entry.adopt(Opaque(full_name, len(entry.history), operator))
            else:
                entry.adopt(Inline(full_name, inline))
            vars(operator)["_entry"] = entries[full_name] = entry  # It may be a frozen dataclass.
            entry.handle = self._operators[name] = operator
        return operator


def _like(function: _Function) -> Operator:
    made = Operator()
    functools.update_wrapper(made, function, updated=())
    del made.__wrapped__  # type: ignore[attr-defined]  # Whoever unwraps it would skip the operator.
    return made


def _name_of(function: _Function, name: str | None) -> str:
    return getattr(function, "__name__", repr(function)) if name is None else name


def _checked(name: str, role: str) -> str:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise ValueError(
            f"{name!r} cannot name {role}: give a `name` of ASCII letters and digits that starts "
            "with a letter, with single underscores between its words"
        )
    return name


def _listed(named: dict[str, Any]) -> str:
    return ", ".join(sorted(named)) or "none"
