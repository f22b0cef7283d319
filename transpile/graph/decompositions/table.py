"""The decomposition table."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any, TypeAlias, TypeVar, overload

from transpile.graph._private.schemas import Overload
from transpile.graph.decompositions.cycles import Watched
from transpile.graph.decompositions.names import Key, expand
from transpile.graph.decompositions.presets import PRESETS

Rule: TypeAlias = Callable[..., Any]
Decompositions: TypeAlias = Mapping[Any, Rule]
_AnyRule = TypeVar("_AnyRule", bound=Rule)


class DecompositionTable(MutableMapping[Any, Rule]):
    """Maps operator overloads to rules. One with no rule is not decomposed.

    A rule takes its operator's arguments and returns its result, or `NotImplemented` to leave
    that call as it is. A key is an overload, a packet of overloads, or the name of either.

    `preset` is "none", "core" (down to core ATen) or "lowering" (what `to_stablehlo` needs).
    """

    def __init__(self, preset: str = "none") -> None:
        if not isinstance(preset, str):
            raise TypeError(
                f"preset must be a name, not {type(preset).__name__}. "
                "To start from a mapping, pass it to `update`"
            )
        if preset not in PRESETS:
            raise ValueError(f"unknown preset {preset!r}: choose from {', '.join(PRESETS)}")
        self._rules = PRESETS[preset]()

    @overload
    def register(self, operator: Key) -> Callable[[_AnyRule], _AnyRule]: ...

    @overload
    def register(self, operator: Key, rule: _AnyRule) -> _AnyRule: ...

    def register(self, operator: Key, rule: Any = ...) -> Any:
        """Sets an operator's rule, and returns the rule. Without `rule` it is a decorator."""
        expand(operator)

        def add(rule: _AnyRule) -> _AnyRule:
            self[operator] = rule
            return rule

        return add if rule is ... else add(rule)

    def copy(self) -> DecompositionTable:
        table = DecompositionTable()
        table._rules = dict(self._rules)
        return table

    __copy__ = copy

    def materialize(self) -> dict[Any, Rule]:
        """A plain dict for `run_decompositions` or `make_fx`, whose rules report cycles by name."""
        return {operator: Watched(operator, rule) for operator, rule in self._rules.items()}

    def update(self, other: Any = (), /, **named: Rule) -> None:
        """As `dict.update`, but one bad entry leaves the whole table unchanged."""
        pairs = dict(other).items() if hasattr(other, "keys") else other
        checked: dict[Overload, Rule] = {}
        for key, rule in (*pairs, *named.items()):
            operators = expand(key)
            if not callable(rule):
                raise TypeError(
                    f"the rule for {key} must be callable, not {type(rule).__name__}. "
                    "To leave an operator as it is, remove its entry"
                )
            bare = rule.__wrapped__ if isinstance(rule, Watched) else rule
            checked.update(dict.fromkeys(operators, bare))
        self._rules.update(checked)

    def popitem(self) -> tuple[Any, Rule]:
        return self._rules.popitem()

    def __setitem__(self, key: Key, rule: Rule) -> None:
        self.update([(key, rule)])

    def __getitem__(self, key: Key) -> Rule:
        present = self._present(key)
        if not present:
            raise KeyError(key)
        rule = self._rules[present[0]]
        if any(self._rules[operator] != rule for operator in present[1:]):
            raise ValueError(
                f"{key} has several rules: name one of {', '.join(map(str, present))}. "
                "`del` removes them all"
            )
        return rule

    def __delitem__(self, key: Key) -> None:
        present = self._present(key)
        if not present:
            raise KeyError(key)
        for operator in present:
            del self._rules[operator]

    def __contains__(self, key: object) -> bool:
        return bool(self._present(key))

    def __iter__(self) -> Iterator[Any]:
        return iter(self._rules)

    def __len__(self) -> int:
        return len(self._rules)

    def __repr__(self) -> str:
        return f"<DecompositionTable of {len(self)} overloads>"

    def _present(self, key: object) -> list[Overload]:
        return [op for op in expand(key) if op in self._rules] if isinstance(key, Key) else []


def as_table(value: Decompositions | None, default: str = "none") -> DecompositionTable:
    """The table that a `decompositions` argument stands for; None is the preset `default`."""
    if value is None:
        return DecompositionTable(default)
    if isinstance(value, DecompositionTable):
        return value
    if not isinstance(value, Mapping):
        raise TypeError(
            "decompositions must be a DecompositionTable or a mapping from operators to rules, "
            f"such as DecompositionTable('core'), not {value!r}"
        )
    table = DecompositionTable()
    table.update(value)
    return table
