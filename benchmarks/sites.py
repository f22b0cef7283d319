"""What one rewritten site costs: in eager mode, and as a node of a compiled graph."""

from __future__ import annotations

import inspect
import logging
import sys
import time
import types
import warnings
from collections.abc import Callable

import torch

import transpile
from benchmarks import sample_sites, timing

CALLS = 100
"""Calls to each reading of the clock, which itself takes a good part of a microsecond."""

Added = dict[str, list[float]]
"""For each kind of site, the microseconds that it added in each round."""

_NODES = """
import logging
import torch

logger = logging.getLogger("benchmark")

def nothing(x: torch.Tensor):
    return x @ x

def assert_async(x: torch.Tensor):
    torch._assert_async(x.max() < 2)
    return x @ x

def guard(x: torch.Tensor):
    if x.max() >= 2:
        raise ValueError(f"{x.max()} is too large")
    return x @ x

def disabled_log(x: torch.Tensor):
    logger.debug("%s", x)
    return x @ x
"""


def in_eager_mode(rounds: int) -> Added:
    warnings.simplefilter("ignore")
    logging.disable(logging.NOTSET)
    rewritten = _load("rewritten_sites", transpile.rewrite(inspect.getsource(sample_sites)).code)
    originals = dict(inspect.getmembers(sample_sites, inspect.isfunction))
    functions = {f"{name} as written": function for name, function in originals.items()}
    for name in originals:
        functions[name] = getattr(rewritten, name)
        if "_rt" not in functions[name].__code__.co_names:
            raise RuntimeError(f"no rule rewrites `{name}` in sample_sites.py")
    times = _microseconds(functions, (torch.ones(1), torch.tensor(True)), rounds)
    added = {name: _less(times[name], times[f"{name} as written"]) for name in originals}
    for name in added:
        if name.endswith("_in_branch"):  # that is two sites, and the outer one is counted already
            added[name] = _less(added[name], added["ternary"])
    return {name.replace("_", " "): added[name] for name in added}


def in_graph(rounds: int) -> Added:
    original = _load("original_nodes", _NODES)
    rewritten = _load("rewritten_nodes", transpile.rewrite(_NODES).code)
    functions = {
        "nothing": original.nothing,
        "check by hand": original.assert_async,
        "guard": rewritten.guard,
        "guard, as a break": original.guard,
        "disabled log": rewritten.disabled_log,
        "disabled log, as a break": original.disabled_log,
    }
    compiled = {name: torch.compile(function) for name, function in functions.items()}
    times = _microseconds(compiled, (torch.ones(8, 8),), rounds)
    base = times.pop("nothing")
    return {name: _less(times[name], base) for name in times}


def _load(name: str, source: str) -> types.ModuleType:
    module = sys.modules[name] = types.ModuleType(name)
    exec(source, vars(module))
    return module


def _microseconds(
    functions: dict[str, Callable[..., object]], args: tuple[object, ...], rounds: int
) -> dict[str, list[float]]:
    times: dict[str, list[float]] = {name: [] for name in functions}
    for name in timing.interleaved(functions, rounds):

        def calls(function: Callable[..., object] = functions[name]) -> None:
            for _ in range(CALLS):
                function(*args)

        times[name].append(timing.per_call(calls, time.process_time) / CALLS * 1e6)
    return times


def _less(times: list[float], bases: list[float]) -> list[float]:
    return [total - base for total, base in zip(times, bases, strict=True)]
