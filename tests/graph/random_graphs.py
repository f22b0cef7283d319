"""Random graphs, full of what the passes look for and of its near misses.

python tests/graph/random_graphs.py START COUNT
"""

import collections
import random
import sys

import torch
from passing import SPECIALS, assert_identical, trace

from transpile.graph import Pipeline

SIZE = 64
DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
NUMBERS = [0, 1, 2, 3, 0.0, -0.0, 1.0, -1.0, 0.5, 2.0, 4.0, 0.1, 1 + 1e-9, 2.0**-14, 2.0**15]

UNARY = [
    *(torch.neg, torch.abs, torch.relu, torch.exp, torch.log, torch.sqrt, torch.tanh, torch.clone),
    lambda x: x.neg().neg(),
    lambda x: x.log().exp(),
    lambda x: x + x,
    lambda x: x - x,
    lambda x: x / x,
    lambda x: x.t(),
    lambda x: x.t().t(),
    lambda x: x.t().contiguous(),
    lambda x: x.reshape(-1).view(SIZE, SIZE),
    lambda x: x[None].expand(1, -1, -1)[0],
    lambda x: x[:1].expand(SIZE, SIZE),
    lambda x: x[:, :],
    lambda x: x.detach(),
    lambda x: x.to(x.dtype, copy=True),
    lambda x: x.float().to(x.dtype),
    lambda x: x.half().to(x.dtype),
    lambda x: x.softmax(1),
    lambda x: x.sort(0).values,
    lambda x: torch.cat([x]),
    lambda x: torch.nn.functional.layer_norm(x, (SIZE,)),
    lambda x: x + torch.rand_like(x),
    lambda x: x * (torch.arange(SIZE) % 3).to(x.dtype),
    lambda x: ((x > 0).long() * 1 + 0 - (x < 0).long() * 0).to(x.dtype),
    lambda x: x.clone().add_(1),
    lambda x: x[x.nan_to_num().argmax(1)],
]
BINARY = [torch.add, torch.sub, torch.mul, torch.div, torch.maximum, torch.mm, torch.mm]
WITH_NUMBER = [
    *(torch.add, torch.sub, torch.mul, torch.div, torch.pow),
    lambda x, n: n - x,
    lambda x, n: torch.add(x, 0, alpha=n),
    lambda x, n: x * torch.full((), n, dtype=x.dtype),
    lambda x, n: torch.full_like(x, n) + x,
    lambda x, n: x - torch.tensor(n),
    lambda x, n: x / torch.full((SIZE,), n, dtype=x.dtype),
]


def step(draw):
    """A function of the values so far. Drawing it apart from running it lets it be repeated."""
    i, j = (-1 - min(int(draw.expovariate(0.5)), 2) for _ in range(2))
    kind = draw.random()
    if kind < 0.4:
        unary = draw.choice(UNARY)
        return lambda values: unary(values[i])
    if kind < 0.55:
        weight = draw.randrange(3)
        return lambda values: values[i] @ values[weight].t()
    if kind < 0.7:
        binary = draw.choice(BINARY)
        return lambda values: binary(values[i], values[j])
    function, number = draw.choice(WITH_NUMBER), draw.choice(NUMBERS)
    return lambda values: function(values[i], number)


def condition(draw, flags, values):
    flag = draw.choice(flags)
    return draw.choice(
        [
            *[lambda: flag, lambda: ~flag, lambda: flag != 0, lambda: flag.view(1, 1) == 0] * 3,
            lambda: values[-1].nan_to_num().sum() > 0,
            lambda: values[-1] > 0,
            lambda: torch.tensor(True),
        ]
    )()


def block(draw, values, flags, depth):
    values = list(values)
    for _ in range(draw.randint(1, 4)):
        kind = draw.random()
        if kind < 0.35 and depth:
            values += branch(draw, values, flags, depth - 1)
        elif kind < 0.5:
            repeated = step(draw)
            values += [repeated(values), repeated(values)]
        else:
            values.append(step(draw)(values))
    return values


def branch(draw, values, flags, depth):
    test, shared = condition(draw, flags, values), [step(draw) for _ in range(draw.randint(0, 3))]
    is_gated, arms = draw.random() < 0.5, []
    for taken in (test, ~test):
        own = [torch.where(taken, v, v.detach()) if is_gated else v for v in values]
        if draw.random() < 0.7:
            own = block(draw, own, flags, depth)
        for one in shared if draw.random() < 0.9 else reversed(shared):
            own.append(one(own))
        arms.append(block(draw, own, flags, 0) if draw.random() < 0.4 else own)
    leak = [arms[0][-2]] if draw.random() < 0.1 else []
    return [*leak, torch.where(test, arms[0][-1], arms[1][-1])]


def program(seed):
    def run(x, y, z, p, q):
        draw = random.Random(seed)
        values = block(draw, block(draw, [x, y, z], [p, q], 2), [p, q], 1)
        if draw.random() < 0.2:
            old = x.clone()
            x.copy_(values[-1].detach().clone())
            values += [old, x * 1, step(draw)([y, old, x])]
        return [values[-1], *draw.sample(values, 2)]

    return run


def inputs(seed):
    generator = torch.Generator().manual_seed(seed)
    for flags in ((True, True), (True, False), (False, True), (False, False)):
        tensors = torch.randn(3, SIZE, SIZE, generator=generator) / 4
        if flags[0] == (seed % 8 < 4):  # in few rows, or a product would be NaN throughout
            picks = torch.randint(len(SPECIALS), (3, 2, SIZE), generator=generator)
            tensors[:, :2] = torch.tensor(SPECIALS)[picks]
        tensors[:, 2, ::2], tensors[:, 2, 1::2] = 0.0, -0.0
        yield [*(t.clone().to(DTYPES[seed % 4]) for t in tensors), *map(torch.tensor, flags)]


def check(seed):
    """Returns the rewrites of each pass."""
    cases = list(inputs(seed))
    before, rewrites = trace(program(seed), *cases[0]), collections.Counter()
    pipeline = Pipeline(freeze=seed % 3 > 0)  # without it, gradient gates stay
    after = pipeline.run(before)
    for args in cases:
        assert_identical(before, after, args)
    (report,) = pipeline.reports
    assert report.converged
    rewrites.update({one.name: one.rewrites for one in report.passes})
    return rewrites


if __name__ == "__main__":
    start, count = map(int, sys.argv[1:])
    total, failures = collections.Counter(), 0
    for seed in range(start, start + count):
        try:
            total += check(seed)
        except Exception as error:
            failures += 1
            print(f"seed {seed}: {type(error).__name__}: {str(error)[:200]}", flush=True)
    print(f"{count} graphs, {failures} failures; rewrites: {dict(total)}")
    sys.exit(bool(failures))
