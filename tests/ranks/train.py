"""One of torchrun's workers. `hooked` and `plain` are copies of nets.py; the first has the hook."""

import contextlib
import datetime
import io
import json
import os
import sys
from pathlib import Path

import hooked
import plain
import torch
import torch.distributed as dist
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


def compare(name, via, order, find_unused):
    original = build(plain, name)
    eager = DistributedDataParallel(original, find_unused_parameters=True)
    expected_texts, expected_tensors, _ = train(original, eager, Backend())

    torch.compiler.reset()
    model, backend = build(hooked if via == "hook" else plain, name), Backend()
    compile = torch.compile if via == "hook" else transpile.compile
    options = {"bucket_cap_mb": 1, "find_unused_parameters": find_unused}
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


if __name__ == "__main__":
    store, timeout = Path("gloo-store").absolute().as_uri(), datetime.timedelta(minutes=4)
    dist.init_process_group("gloo", store, timeout, world_size=2, rank=RANK)
    results = [compare(*scenario) for scenario in json.loads(sys.argv[1])]
    Path(f"rank{RANK}.json").write_text(json.dumps(results))
    dist.destroy_process_group()
