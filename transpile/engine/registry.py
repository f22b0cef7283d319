"""Finds the built-in rules, and those that other packages add."""

from __future__ import annotations

import dataclasses
import functools
import importlib
import pkgutil
from collections.abc import Collection
from importlib.metadata import entry_points
from types import ModuleType

from transpile.errors import UsageError
from transpile.rule import Rule
from transpile.settings import suggestion

ENTRY_POINT_GROUP = "transpile.rules"


@functools.cache
def load_rules() -> tuple[Rule, ...]:
    """All rules, by name."""
    package = importlib.import_module("transpile.rules")
    names = (found.name for found in pkgutil.iter_modules(package.__path__) if not found.ispkg)
    modules = [f"{package.__name__}.{name}" for name in names]
    modules += [entry.module for entry in entry_points(group=ENTRY_POINT_GROUP)]
    rules: dict[str, Rule] = {}
    for name in dict.fromkeys(modules):
        try:
            rule = _rule_of(importlib.import_module(name))
        except Exception as error:
            raise UsageError(f"cannot load a rule from {name}: {error}") from error
        if rules.setdefault(rule.name, rule) is not rule:
            raise UsageError(f"cannot load a rule from {name}: the name {rule.name!r} is taken")
    return tuple(rules[name] for name in sorted(rules))


def rule_named(name: str) -> Rule:
    return next(rule for rule in load_rules() if rule.name == name)


def select_rules(ignore: Collection[str], enable: Collection[str]) -> list[Rule]:
    """The rules that are on, highest priority first. Raises ValueError for a wrong name."""
    rules = load_rules()
    if unknown := set(ignore) - {rule.name for rule in rules}:
        names = ", ".join(rule.name for rule in rules)
        raise ValueError(f"unknown rule {min(unknown)!r}; the rules are {names}")
    check_enable(enable)
    chosen = (r for r in rules if r.name not in ignore and (not r.cost or r.name in enable))
    return sorted(chosen, key=lambda rule: -rule.priority)


def check_enable(names: Collection[str]) -> None:
    """Raises ValueError unless each name is that of an opt-in rule."""
    if isinstance(names, str):
        raise TypeError(f"enable takes a list of names, such as [{names!r}]")
    known = [rule.name for rule in load_rules() if rule.cost]
    for name in names:
        if name not in known:
            raise ValueError(f"{name!r} is not an opt-in rule{suggestion(str(name), known)}")


def _rule_of(module: ModuleType) -> Rule:
    rule = getattr(module, "RULE", None)
    if not isinstance(rule, Rule):
        raise TypeError("its RULE is missing, or is not a transpile.rule.Rule")
    return dataclasses.replace(rule, doc=rule.doc or (module.__doc__ or rule.message).strip())
