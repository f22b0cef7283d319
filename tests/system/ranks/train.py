"""One of torchrun's workers.

`hooked`, `fixed` and `plain` are copies of nets.py. The hook is on for the first, and for BART.
"""

import contextlib
import datetime
import importlib.util
import io
import json
import os
import sys
from pathlib import Path

import adamw
import fixed
import hooked
import plain
import torch
import torch.distributed as dist
from support import frozen_heap
from support.shortcuts import take_shortcuts
from torch._dynamo.backends.debugging import aot_eager
from torch.nn.parallel import DistributedDataParallel

import transpile

RANK = int(os.environ["RANK"])
STEPS = 5


class Backend:
    """Counts the graphs, or parts of a split graph, that run."""

    runs, branch_is_in_graph = 0, False

    def __call__(self, graph, inputs):
        compiled = aot_eager(graph, inputs)
        selects = any("selects between arms" in node.meta for node in graph.graph.nodes)

        def run(*arguments):
            self.runs += 1
            self.branch_is_in_graph |= selects
            return compiled(*arguments)

        return run


def train(model, wrapped, backend):
    """What each step leaves behind. The last one has an input that a guard rejects."""
    optimizer, texts, tensors = torch.optim.SGD(model.parameters(), 0.1), [], []
    for step in range(STEPS):
        torch.manual_seed(2 * step + RANK)
        x = torch.randn(4, plain.WIDTH) + (-1) ** (step + RANK)
        if step == STEPS - 1:
            seen = backend.runs, backend.branch_is_in_graph
            x[0, 0] = 99
        backend.runs, backend.branch_is_in_graph = 0, False
        optimizer.zero_grad()
        with contextlib.redirect_stdout(io.StringIO()) as output:
            try:
                wrapped(x).square().mean().backward()
            except ValueError as error:
                print(error)
        texts.append(output.getvalue())
        state = [*(parameter.grad for parameter in model.parameters()), *model.buffers()]
        tensors.append([None if tensor is None else tensor.clone() for tensor in state])
        optimizer.step()
    return texts, tensors, seen


def build(nets, name):
    torch.manual_seed(0)
    return getattr(nets, name)()


def compare(name, via, order):
    original = build(plain, name)
    eager = DistributedDataParallel(original, find_unused_parameters=True)
    expected_texts, expected_tensors, _ = train(original, eager, Backend())

    torch.compiler.reset()
    model, backend = build(hooked if via == "hook" else plain, name), Backend()
    compile = torch.compile if via == "hook" else transpile.compile
    options = {"bucket_cap_mb": 1, "find_unused_parameters": name != "Collective"}
    if order == "inside":
        compiled = compile(model, backend=backend)
        wrapped = DistributedDataParallel(compiled, **options)
    else:
        wrapped = compiled = compile(DistributedDataParallel(model, **options), backend=backend)
    texts, tensors, seen = train(model, wrapped, backend)
    if via == "compile":
        transpile.undo(compiled)
    assert texts == expected_texts, (texts, expected_texts)
    torch.testing.assert_close(tensors, expected_tensors)
    return seen


def without_the_hook(module):
    """Beside the original, for its relative imports."""
    spec = importlib.util.spec_from_file_location(f"{module.__name__}_plain", module.__file__)
    sys.modules[spec.name] = copy = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(copy)
    return copy


def compare_adamw(name, via):
    if name == "bart":
        repaired = importlib.import_module("transformers.models.bart.modeling_bart")
        original = without_the_hook(repaired)
    else:
        original, repaired = plain, {"fix": fixed, "compile": plain}[via]
    build, loss_of = getattr(adamw, name), getattr(adamw, f"{name}_loss")
    made = []

    def parallel(model, backend=None):
        return DistributedDataParallel(model, find_unused_parameters=True)

    def compiled(model, backend):
        compile = transpile.compile if via == "compile" else torch.compile
        made.append(compile(parallel(model), backend=backend))
        return made[0]

    expected = adamw.train(build(original), loss_of, parallel, RANK)
    torch.compiler.reset()
    actual = adamw.train(build(repaired), loss_of, compiled, RANK)
    if via == "compile":
        transpile.undo(made[0])
    adamw.assert_same_training(expected, actual)
    return actual.graphs


if __name__ == "__main__":
    take_shortcuts()
    frozen_heap.freeze()
    store, timeout = Path("gloo-store").absolute().as_uri(), datetime.timedelta(minutes=4)
    dist.init_process_group("gloo", store, timeout, world_size=2, rank=RANK)
    scenarios, trainings = json.loads(sys.argv[1])
    results = [compare(*one) for one in scenarios], [compare_adamw(*one) for one in trainings]
    Path(f"rank{RANK}.json").write_text(json.dumps(results))
    dist.destroy_process_group()
