"""What a caller does with each call's results. A program lists these actions in `USE`.

| `backward i`  | Differentiates result `i`, or `all` of them, and frees the graph     |
| `retain i`    | The same, with `retain_graph`                                        |
| `penalty i`   | Adds the squares of its gradients to it, and differentiates that     |
| `scale i`     | Doubles it in place, where autograd sees it                          |
| `write i`     | Adds to it in place, where autograd does not                         |
| `step name`   | Takes a step of the optimiser `name`, which lives over all the calls |
| `refill ...`  | Keeps the arguments, and writes the next call's values into them     |
"""

import functools
import random
import re

import numpy
import torch
from support import programs
from support.footprints import tensors_in

from fuzz.snapshots import Snapshot

DEFAULT_USE = ["backward all"]
_OPTIMISERS = {
    # With the usual epsilon, a gradient that is only rounding would move a weight by a whole step.
    "AdamW": functools.partial(torch.optim.AdamW, lr=0.25, weight_decay=0.5, eps=0.1),
    "SGD": functools.partial(torch.optim.SGD, lr=0.125, weight_decay=0.5, momentum=0.5),
}


class Caller:
    """Makes the calls of one run, for `programs.run`.

    With a `leader`, each call starts from the state that the leader's did. So a difference in one
    call neither causes nor hides one in the next.
    """

    def __init__(self, use: list[str], leader: "Caller | None" = None) -> None:
        self._use, self._leader = use, leader
        self._optimiser: torch.optim.Optimizer | None = None
        self._starts: list[Snapshot] = []
        self._kept: tuple[torch.Tensor, ...] = ()

    def __call__(self, call, subject, args, places) -> tuple[dict, set[str]]:
        if not self._starts and (names := re.findall(r"step (\w+)", " ".join(self._use))):
            self._optimiser = _OPTIMISERS[names[0]](subject.parameters())
        if self._leader:
            self._leader._starts[len(self._starts)].restore(subject, self._optimiser)
        self._starts.append(Snapshot(subject, self._optimiser))
        for seed in (torch.default_generator.manual_seed, random.seed, numpy.random.seed):
            seed(len(self._starts))
        args = _as_views(args)
        if self._kept:
            args = tuple(map(_refilled, self._kept, args))
        self._subject, self._args = subject, args
        self._result, observed, footprint = programs.watch(call, subject, args, places)
        draws = random.random(), numpy.random.rand()
        self._leaves = programs.leaves_of(subject, args)
        for leaf in self._leaves.values():
            leaf.grad = None
        actions = [] if observed["error"] else self._use
        uses = [(action, self._act(*action.split())) for action in actions]
        return observed | {"uses": uses, "next draws": draws}, footprint

    def _act(self, verb: str, operand: str) -> dict:
        try:
            return {"error": None} | programs.frozen(getattr(self, f"_{verb}")(operand))
        except Exception as error:
            return {"error": (type(error).__name__, str(error))}

    def _chosen(self, which: str) -> list[torch.Tensor]:
        tensors = list(tensors_in("result", self._result).values())
        return tensors if which == "all" or not tensors else [tensors[int(which) % len(tensors)]]

    def _loss(self, which: str) -> torch.Tensor | None:
        terms = [n * t.sum() for n, t in enumerate(self._chosen(which), 1) if t.requires_grad]
        return sum(terms) if terms else None

    def _gradients(self) -> dict:
        return {"gradients": {name: leaf.grad for name, leaf in self._leaves.items()}}

    def _values(self) -> dict:
        state = programs.state_of(self._subject)
        return {"result": self._result, "arguments": self._args, "state": state}

    def _backward(self, which: str, retain: bool = False) -> dict:
        if (loss := self._loss(which)) is not None:
            loss.backward(retain_graph=retain)
        return self._gradients()

    def _retain(self, which: str) -> dict:
        return self._backward(which, retain=True)

    def _penalty(self, which: str) -> dict:
        if (loss := self._loss(which)) is not None:
            leaves = list(self._leaves.values())
            slopes = torch.autograd.grad(loss, leaves, create_graph=True, allow_unused=True)
            (loss + sum(slope.square().sum() for slope in slopes if slope is not None)).backward()
        return self._gradients()

    def _scale(self, which: str) -> dict:
        for tensor in self._chosen(which):
            tensor.mul_(2)
        return self._values()

    @torch.no_grad()
    def _write(self, which: str) -> dict:
        for tensor in self._chosen(which):
            tensor.add_(1)
        return self._values()

    def _refill(self, _: str) -> dict:
        self._kept = self._args
        return {}

    def _step(self, _: str) -> dict:
        self._optimiser.step()
        return {"weights": dict(self._subject.named_parameters())}


def _as_views(args: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
    """A deep copy of two views keeps their memory in common, but makes neither a view."""
    first: dict[object, torch.Tensor] = {}
    owners = [first.setdefault((t.data_ptr(), t.shape), t) for t in args]
    return tuple(t if t is one else one.view_as(t) for t, one in zip(args, owners, strict=True))


def _refilled(kept: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    """Through `data`, so that not even the version counter shows it."""
    if kept.shape != new.shape or not kept.is_leaf:
        return new
    kept.data.copy_(new.detach())
    return kept
