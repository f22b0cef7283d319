"""What a rewritten site costs in eager mode, and what a repair gains under Inductor.

Variants are timed in turn, round after round, and compared within each round.
"""

import statistics
import sys
import timeit
import types
from pathlib import Path

import torch

import transpile

ROUNDS = 21
EXAMPLE = Path(__file__).parents[1] / "examples" / "model.py"
SITES = """
import logging
import torch

logger = logging.getLogger("benchmark")

def branch(x: torch.Tensor, flag: torch.Tensor):
    return x if flag else x

def guard(x: torch.Tensor, flag: torch.Tensor):
    if not flag:
        raise ValueError

def log(x: torch.Tensor, flag: torch.Tensor):
    logger.debug("%s", x)
"""


def load(name, source):
    """The module as written, and as rewritten."""
    for suffix, code in (("before", source), ("after", transpile.rewrite(source).code)):
        module = sys.modules[f"{name}_{suffix}"] = types.ModuleType(f"{name}_{suffix}")
        exec(code, vars(module))
        yield module


def rounds(functions, args, calls):
    """For each round, the seconds per call of each function."""
    timers = [timeit.Timer(lambda function=function: function(*args)) for function in functions]
    for timer in timers:
        timer.timeit(5)
    return [[timer.timeit(calls) / calls for timer in timers] for _ in range(ROUNDS)]


def spread(values):
    low, median, high = statistics.quantiles(values, n=4)
    return f"{median:.2f} ({low:.2f} to {high:.2f})"


def main():
    torch.set_num_threads(1)
    print(f"torch {torch.__version__}; median and quartiles of {ROUNDS} rounds")
    modules = list(load("sites", SITES))
    for name in ("branch", "guard", "log"):
        args = torch.ones(1), torch.tensor(True)
        times = rounds([getattr(module, name) for module in modules], args, 20_000)
        print(f"eager {name}, microseconds added: {spread([(b - a) * 1e6 for a, b in times])}")

    for rows in (8, 8192):
        torch.compiler.reset()
        models = [torch.compile(module.Encoder()) for module in load("model", EXAMPLE.read_text())]
        with torch.no_grad():
            times = rounds(models, (torch.randn(rows, 16), torch.arange(rows)), 200)
        print(f"Inductor, {rows} rows, times as fast: {spread([a / b for a, b in times])}")


if __name__ == "__main__":
    main()
