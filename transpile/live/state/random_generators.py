"""Holders for the state of a random generator."""

from __future__ import annotations

import functools
import random
import sys
from typing import Any

import torch

from transpile.live.state.holders import WHOLE, Copied
from transpile.runtime._private import generators, recording

_ODD_SEED = 7_305_194_826_451


class RandomState(Copied):
    def restore(self) -> None:
        self._write(self.held[WHOLE])


class Seed(Copied):
    """A generator of torch. Tracing draws nothing from it, so any change is a seeding."""

    def __init__(self, path: str, target: torch.Generator) -> None:
        with recording.unrecorded():
            self._first = target.get_state()
        super().__init__(path, target, self._seed, target.set_state)

    def _seed(self) -> object:
        return self.target.initial_seed()

    def perturb(self) -> None:
        """Or else the model could give it the seed that it has, unseen."""
        self.target.manual_seed(_ODD_SEED)
        self.held = self.contents()

    def restore(self) -> None:
        self._write(self._first)


class DefaultSeed(Seed):
    """Keeps its seed, which the model may read. A draw perturbs it, and a seeding undoes that."""

    def _seed(self) -> object:
        seed = self.target.initial_seed()
        with recording.unrecorded():
            fresh = torch.Generator().manual_seed(seed).get_state()
            return seed, torch.equal(self.target.get_state(), fresh)

    def perturb(self) -> None:
        with recording.unrecorded():
            torch.rand((), generator=self.target, device="cpu")
        self.held = self.contents()


def holder_of(path: str, value: Any) -> Copied | None:
    """None unless `value` is a random generator of torch, Python or NumPy."""
    kind, numpy = type(value), sys.modules.get("numpy.random")
    if issubclass(kind, torch.Generator):
        return (DefaultSeed if value is torch.default_generator else Seed)(path, value)
    if issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
        return RandomState(path, value, value.getstate, value.setstate)
    if numpy and issubclass(kind, numpy.RandomState):
        return RandomState(path, value, lambda: value.get_state(legacy=False), value.set_state)
    if numpy and issubclass(kind, numpy.Generator):
        bits = value.bit_generator
        return RandomState(
            path, value, lambda: bits.state, functools.partial(setattr, bits, "state")
        )
    return None


def outlives_call(generator: torch.Generator) -> bool:
    """Whether it is perturbed or a default. An exported program holds it as another object."""
    defaults = generators.defaults()
    with recording.unrecorded():
        state = generator.get_state()
        try:
            generator.manual_seed(_ODD_SEED + 1)
            is_default = any(one.initial_seed() == _ODD_SEED + 1 for one in defaults)
        finally:
            generator.set_state(state)
    return is_default or generator.initial_seed() == _ODD_SEED
