"""What one rewritten site costs: in eager mode, and as a node of a compiled graph."""

from __future__ import annotations

import inspect
import logging
import statistics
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
    added = {}
    for name, original in inspect.getmembers(sample_sites, inspect.isfunction):
        function = getattr(rewritten, name)
        if "_rt" not in function.__code__.co_names:
            raise RuntimeError(f"no rule rewrites `{name}` in sample_sites.py")
        functions = {"original": original, name.replace("_", " "): function}
        added |= _added_to("original", functions, (torch.ones(1), torch.tensor(True)), rounds)
    branch = statistics.median(added["ternary"])
    for name in added:
        if name.endswith(" in branch"):  # that is two sites, and the outer one is counted already
            added[name] = [total - branch for total in added[name]]
    return added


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
    return _added_to("nothing", compiled, (torch.ones(8, 8),), rounds)


def _load(name: str, source: str) -> types.ModuleType:
    module = sys.modules[name] = types.ModuleType(name)
    exec(source, vars(module))
    return module


def _added_to(
    base: str, functions: dict[str, Callable[..., object]], args: tuple[object, ...], rounds: int
) -> Added:
    times: Added = {name: [] for name in functions}
    for name in timing.interleaved(functions, rounds):

        def calls(function: Callable[..., object] = functions[name]) -> None:
            for _ in range(CALLS):
                function(*args)

        times[name].append(timing.per_call(calls, time.process_time) / CALLS * 1e6)
    bases = times.pop(base)
    return {name: [t - b for t, b in zip(times[name], bases, strict=True)] for name in times}
