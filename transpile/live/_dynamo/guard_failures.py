"""Works out which values made a graph's guards fail, and where the program read them.

Dynamo names only the first guard that fails, often without a line, and never with the new value.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch._dynamo import guards

from transpile.runtime._private import guard_inputs
from transpile.runtime._private.values import spelled

Line = tuple[str, int]

_CONSTANTS = {
    **dict.fromkeys(("CONSTANT_MATCH", "EQUALS_MATCH"), (int, float, str)),
    "SEQUENCE_LENGTH": (list, tuple),
}
"""By the kind of guard. Flags are left out, or `eval()` would list every layer's."""
_MOST_FAILURES, _LONGEST = 4, 60
_CITED_LINE = re.compile(r"(?:# |: |, )([^#:,]*(?::\\[^#:,]*)?\.py):(\d+)")
_ALIASING = re.compile(r"Duplicate tensor|\S+ is (not )?(?!None$|True$|False$)\S+$")
_READ_AHEAD = "a value that is read ahead of the graph"


class Failure(NamedTuple):
    subject: str
    """What has changed, such as "the length of `self.cache`"."""
    old: str | None
    new: str | None
    """Both are None if they are not known."""
    stack: tuple[Line, ...]
    """Where it was read. The last line that is the user's says most. It may be empty."""


class _Guarded(NamedTuple):
    aspects: dict[str, str]
    stack: tuple[Line, ...]
    is_constant: bool
    """Whether the graph holds its value or its length, so that any change fails a guard."""


class GuardedValues:
    """What the guards of one graph were built from. It keeps none of the objects alive."""

    def __init__(self, output: Any) -> None:
        self._globals = output.global_scope
        self._guarded: dict[str, _Guarded] = {}
        scope = self._scope(output.local_scope)
        for guard in output.guards:
            with contextlib.suppress(Exception):  # Some sources exist only inside the guards.
                self._add(guard, scope)

    def _add(self, guard: Any, scope: dict[str, Any]) -> None:
        value, known = eval(guard.name, scope), self._guarded.get(guard.name)
        stack = tuple((frame.filename, frame.lineno) for frame in guard.user_stack or ())
        compared = _CONSTANTS.get(getattr(guard.inner_create_fn(), "__name__", ""), ())
        self._guarded[guard.name] = _Guarded(
            known.aspects if known else _aspects(value),
            (known and known.stack) or stack,
            type(value) in compared or bool(known and known.is_constant),
        )

    def failures(self, reason: str, frame_locals: Any) -> list[Failure]:
        """`reason` is Dynamo's. The guard that it names comes first, then the other constants."""
        scope = self._scope(frame_locals)
        test = reason.partition("\n")[0].partition("  #")[0].strip()
        named = [name for name in self._guarded if _is_named(name, test)]
        changes = () if _ALIASING.match(test) else self._changes(named, scope, test)
        first = [*changes] or [self._as_given(reason, test, named)]
        constants = [n for n, one in self._guarded.items() if one.is_constant and n not in named]
        return [*first, *self._changes(constants, scope, test)][:_MOST_FAILURES]

    def _changes(self, names: list[str], scope: dict[str, Any], test: str) -> Iterator[Failure]:
        for name in (name for name in names if not guard_inputs.is_own(name)):
            was = self._guarded[name]
            try:
                now = _aspects(eval(name, scope))
            except Exception:  # What held it has changed, too.
                continue
            changed = [key for key, old in was.aspects.items() if now.get(key, old) != old]
            # A dynamic shape may have changed as well, and be no cause.
            blamed = [key for key in changed if f"{key.strip('`')} mismatch" in test]
            for aspect in (blamed or changed)[:1]:
                subject = spelled(name) if aspect == "value" else f"the {aspect} of {spelled(name)}"
                old, new = (_shortened(side[aspect]) for side in (was.aspects, now))
                yield Failure(subject, old, new, was.stack)

    def _as_given(self, reason: str, test: str, named: list[str]) -> Failure:
        """For a guard on something other than a plain value."""
        named = [n for n in named if not any(n != other and n in other for other in named)]
        stack = self._cited(reason) + tuple(at for n in named for at in self._guarded[n].stack)
        if guard_inputs.is_own(test) or test.startswith(_READ_AHEAD):
            subject = _READ_AHEAD
        elif setting := re.match(r"GLOBAL_STATE changed: (.+)", test):
            subject = f"torch's global state ({', '.join(setting[1].split())})"
        elif test.startswith("transpile withdrew"):
            subject = "the set of repairs"
        elif named and _ALIASING.match(test):
            subject = f"the aliasing of {' and '.join(sorted(map(spelled, named)))}"
        elif named and test.startswith(("___check_obj_id", "___check_type_id", "Cache line")):
            subject = f"the identity of {spelled(named[0])}"
        else:  # An address would make two reports of the same code differ.
            subject = f"the outcome of the guard {spelled(re.sub(r'[0-9]{9,}', '...', test))}"
        return Failure(subject, None, None, stack)

    def _cited(self, reason: str) -> tuple[Line, ...]:
        """Dynamo cuts a file's name short, by what it has in common with torch's."""
        files = {file for one in self._guarded.values() for file, _ in one.stack}
        for name, line in _CITED_LINE.findall(reason.partition("\n")[0]):
            whole = [name] if os.path.isabs(name) else sorted(f for f in files if f.endswith(name))
            if whole:
                return ((whole[0], int(line)),)
        return ()

    def _scope(self, frame_locals: Any) -> dict[str, Any]:
        return {**guards._get_closure_vars(), "G": self._globals, "L": frame_locals}


def _is_named(source: str, test: str) -> bool:
    name = guards.strip_local_scope(source)
    return name in test and bool(re.search(rf"(?<![\w.]){re.escape(name)}(?!\w)", test))


def _aspects(value: Any) -> dict[str, str]:
    """What a guard may compare, with what says most first. It runs none of the model's code."""
    kind = type(value)
    found: dict[str, object] = {}
    if value is None or kind in (bool, int, float, str, torch.dtype, torch.device, torch.Size):
        found["value"] = repr(value)
    found["type"] = "None" if value is None else kind.__name__
    if issubclass(kind, torch.Tensor):
        with torch._C.DisableTorchFunction():
            found.update(dtype=value.dtype, device=value.device)
            found["`requires_grad`"] = value.requires_grad
            if value.layout == torch.strided and not value.is_nested:
                found.update(shape=tuple(value.shape), stride=value.stride())
    for container in (dict, list, tuple, set):
        if issubclass(kind, container):
            found["length"] = container.__len__(value)
    if issubclass(kind, dict):
        found["keys"] = [key for key in dict.keys(value) if type(key) in (int, str)]
    return {aspect: str(part) for aspect, part in found.items()}


def _shortened(text: str) -> str:
    return text if len(text) <= _LONGEST else f"{text[: _LONGEST // 2]}...{text[-_LONGEST // 2 :]}"
