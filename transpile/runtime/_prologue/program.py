"""The prologue as straight-line Python, which grows as a trace reads from tensors.

Steps on an accelerator come first, and cannot fail. One transfer brings their results to the host.
All other steps run there, so a later read may depend on an earlier one at no further sync.
"""

from __future__ import annotations

import itertools
import logging
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from transpile.runtime._private import guard_inputs, nodes
from transpile.runtime._prologue.draws import Draws
from transpile.runtime._refusal import Refusal

_NAME = re.compile(r"\b_v\d+\b")
SHARED_ELEMENTS = 4096
_FETCHED = "<fetched>"
_UNKNOWN: Any = object()
_logger = logging.getLogger("transpile.prologue")

Prologue = Callable[[dict[str, Any]], list[Any] | None]
"""A function of the frame's locals. It gives the outputs, or None if a check fails."""


@dataclass(eq=False)
class Step:
    """Statements that bind one name, and change nothing else."""

    name: str
    code: str
    operands: list[Step]
    sources: frozenset[str]
    """Dynamo's names for the inputs that it depends on. Empty for a constant."""
    is_early: bool
    """Whether it runs before the transfer."""
    is_remote: bool = False
    """Whether its value is on an accelerator."""
    elements: int = 0
    """How many it reads and writes. 0 for plain Python."""
    dtypes: list[torch.dtype] | None = None
    """As the graph has them."""
    value: Any = field(default=_UNKNOWN, repr=False)
    """In the call that is being traced."""

    def __str__(self) -> str:
        return self.name


class Program:
    def __init__(self, scope: dict[str, Any], arguments: dict[str, Any]) -> None:
        self._scope = {**scope, "torch": torch, "_fetch": _fetch}
        self._arguments = arguments
        self._steps: dict[str, Step] = {}
        self._by_code: dict[str, Step] = {}
        self._constants: dict[object, str] = {}
        self._checks: dict[Step, dict[str, None]] = {}
        self.outputs: list[Step] = []
        self.live: set[Step] = set()
        """The steps that a check or an output needs."""
        self.draws = Draws()
        """Those of the call that is being traced. A step's code names them `_draws`."""

    def text(self, value: Any, on_host: bool = False) -> str:
        """An expression for an argument, which may hold steps."""
        if isinstance(value, Step | Code):
            return str(value)
        if isinstance(value, slice):
            return f"slice{self.text((value.start, value.stop, value.step))}"
        if isinstance(value, tuple | list):
            items = "".join(self.text(item, on_host) + ", " for item in value)
            return f"[{items}]" if isinstance(value, list) else f"({items})"
        if type(value) in (bool, int, type(None)):
            return repr(value)
        if on_host and isinstance(value, torch.device):
            value = torch.device("cpu")
        return self.constant(value)

    def constant(self, value: Any) -> str:
        """A name for this very object."""
        is_plain = isinstance(value, float | str | torch.device)
        key = (type(value), repr(value)) if is_plain else id(value)
        name = self._constants.setdefault(key, f"_c{len(self._constants)}")
        self._scope[name] = value
        return name

    def call(self, target: Any, args: Sequence[Any], kwargs: dict[str, Any], on_host: bool) -> Code:
        """An expression for a call. An argument that is `Code` stands as it is."""
        spell = [self.text(one, on_host) for one in args]
        spell += [f"{name}={self.text(one, on_host)}" for name, one in kwargs.items()]
        callee = f"{spell.pop(0)}.{target}" if isinstance(target, str) else self.text(target)
        return Code(f"{callee}({', '.join(spell)})")

    def add(self, code: str, is_early: bool = False, **facts: Any) -> Step:
        """`code` is an expression, or statements that bind `_new`. The same code is one step."""
        if code not in self._by_code:
            operands = [self._steps[name] for name in dict.fromkeys(_NAME.findall(code))]
            sources = frozenset().union(*(operand.sources for operand in operands))
            self._bind(code, operands, sources, is_early, **facts)
        return self._by_code[code]

    def load(self, source: str, **facts: Any) -> Step:
        """An input of the frame, by Dynamo's name for it."""
        if source not in self._by_code:
            self._bind(source, [], frozenset([source]), True, **facts)
        return self._by_code[source]

    def _bind(self, code: str, *fields: Any, **facts: Any) -> None:
        name = f"_v{len(self._steps)}"
        bound = code.replace("_new", name) if code.startswith("_new = ") else f"{name} = {code}"
        self._steps[name] = self._by_code[code] = Step(name, bound, *fields, **facts)

    def evaluate(self, step: Step) -> Any:
        """For the call that is being traced."""
        with nodes.with_real_tensors(), guard_inputs.PLAIN_MODE[0](), guard_inputs.PLAIN_MODE[1]():
            for one in self._ordered(needed_for([step])):
                if one.value is _UNKNOWN:
                    one.value = self._run(one)
        return step.value

    def _run(self, step: Step) -> Any:
        known: dict[str, Any] = {"L": self._arguments, "_draws": self.draws}
        for operand in step.operands:
            is_fetched = operand.is_remote and not step.is_early
            known[operand.name] = operand.value.cpu() if is_fetched else operand.value
        try:
            with self.draws:
                exec(step.code, self._scope, known)
        except Refusal:
            raise
        except Exception as error:
            raise Raises(f"working it out raises {type(error).__name__}") from None
        tensors = nodes.tensors_in(known[step.name])
        if step.dtypes is not None and [tensor.dtype for tensor in tensors] != step.dtypes:
            raise Refusal("it is computed under autocast")
        if not step.is_early and step.dtypes and not all(tensor.is_cpu for tensor in tensors):
            raise Refusal("it is moved to a device that is named by a string")
        return known[step.name]

    def require(self, step: Step, test: str) -> None:
        """The graph is only for calls on which `test`, which names `step`, holds."""
        self.live |= needed_for([step])
        self._checks.setdefault(step, {})[test] = None

    def output(self, step: Step) -> int:
        """Its position among the results."""
        self.live |= needed_for([step])
        self.outputs.append(step)
        return len(self.outputs) - 1

    @property
    def has_transfer(self) -> bool:
        return any(
            one.is_remote for step in self.live if not step.is_early for one in step.operands
        )

    def build(self, settings: list[Step]) -> Prologue:
        """`settings` are inputs that seldom change. What they determine lasts as they do."""
        lasting = {source for step in settings for source in step.sources}
        fixed = {
            step
            for step in self.live
            if step.sources <= lasting and step not in settings and step not in self.outputs
        }
        saved = sum(bool(step.elements) for step in fixed)
        if saved <= len(settings):
            return self._compiled(self._lines(self.live))
        slow = self.text(self._compiled(self._lines(self.live)))
        guards = [
            f"if {step}.tolist() != {self.text(self.evaluate(step).tolist())}: return {slow}(L)"
            for step in settings
        ]
        return self._compiled(self._lines(self.live - fixed, settings, guards))

    def _lines(
        self, steps: set[Step], wanted: Sequence[Step] = (), guards: Sequence[str] = ()
    ) -> list[str]:
        """Other steps keep the values that they have now. `guards` read `wanted` on the host."""
        early = self._ordered(step for step in steps if step.is_early)
        late = self._ordered(steps.difference(early))
        used = {*wanted, *(one for step in late for one in step.operands)}
        fetched = self._ordered(one for one in used & steps if one.is_remote)
        known = self._ordered({one for step in steps for one in step.operands} - steps)
        lines = [f"{one} = {self.constant(_own(self.evaluate(one)))}" for one in known]
        lines += [line for step in early for line in self._statements(step)]
        if fetched:
            keys, names = self.text(list(map(self._identity, fetched))), self.text(fetched)
            lines.append(f"{names} = _fetch(L, {keys}, {names})")
        moved = (one for one in known if one.is_remote and one in used)
        lines += [f"{one} = {self.constant(_own(one.value).cpu())}" for one in moved]
        lines += [*guards, *(line for step in late for line in self._statements(step))]
        return [*lines, f"return {self.text(self.outputs)}"]

    def _statements(self, step: Step) -> list[str]:
        checks = (f"if not ({test}): return None" for test in self._checks.get(step, ()))
        lines = step.code.splitlines()
        if step.elements > SHARED_ELEMENTS:  # The guards of the other variants need it too.
            key = self.text(f"<{self._identity(step)}>")
            lines = [f"if ({step} := L.get({key})) is None:", *(f"    {line}" for line in lines)]
            lines.append(f"    L[{key}] = {step}")
        return [*lines, *checks]

    def _compiled(self, lines: list[str]) -> Prologue:
        modes = ", ".join(f"{self.text(mode)}()" for mode in guard_inputs.PLAIN_MODE)
        if any("_draws" in line for line in lines):
            modes += f", {self.text(Draws)}() as _draws"
        body = "".join(f"        {line}\n" for line in lines)
        source, scope = f"def prologue(L):\n    with {modes}:\n{body}", dict(self._scope)
        _logger.debug("%s", source)
        exec(compile(source, "<prologue>", "exec"), scope)
        return scope["prologue"]  # type: ignore[no-any-return]

    def _identity(self, step: Step) -> str:
        """The same for the same computation in the prologue of another graph."""
        steps = self._ordered(needed_for([step]))
        names = {one.name: f"v{at}" for at, one in enumerate(steps)}
        text = "\n".join(one.code for one in steps)
        text = _NAME.sub(lambda name: names.get(name[0], name[0]), text)
        return re.sub(r"\b_c\d+\b", lambda name: _label(self._scope.get(name[0], name[0])), text)

    def _ordered(self, steps: Iterable[Step]) -> list[Step]:
        return sorted(steps, key=lambda step: int(step.name[2:]))


class Raises(Refusal):
    """A step fails on the values of the call that is being traced."""


class Code(str):
    """Text that is an expression already."""


def needed_for(steps: Iterable[Step]) -> set[Step]:
    found, waiting = set[Step](), list(steps)
    while waiting:
        if (step := waiting.pop()) not in found:
            found.add(step)
            waiting += step.operands
    return found


def _own(value: Any) -> Any:
    """A tensor may be a view of an input, which can change."""
    return value.clone() if torch.is_tensor(value) else value


def _label(constant: object) -> str:
    is_plain = isinstance(constant, float | str | torch.device | torch.dtype)
    return repr(constant) if is_plain else f"#{id(constant)}"


def _fetch(arguments: dict[str, Any], keys: list[str], tensors: list[torch.Tensor]) -> list[Any]:
    """Copies on the host. The guards of a frame's graphs share `arguments`, for one call."""
    known = arguments.setdefault(_FETCHED, {})
    missing = [(key, tensor) for key, tensor in zip(keys, tensors, strict=True) if key not in known]
    for _, group in itertools.groupby(missing, lambda pair: pair[1].device):
        # The widest items go first, so that each tensor is aligned.
        pairs = sorted(group, key=lambda pair: -pair[1].element_size())
        flat = [_as_bytes(tensor) for _, tensor in pairs]
        parts = torch.cat(flat).cpu().split([len(part) for part in flat])
        for (key, tensor), part in zip(pairs, parts, strict=True):
            known[key] = part.view(tensor.dtype).view(tensor.shape)
    return [known[key] for key in keys]


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    flat = tensor.reshape(-1)
    dense = flat if flat.stride(0) == 1 else flat.clone(memory_format=torch.contiguous_format)
    return dense.view(torch.uint8)
