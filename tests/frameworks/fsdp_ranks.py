"""Trains under FSDP2 on two spawned ranks. It calls only torch's names, as a user's script does."""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from framework_support import counting_graphs, llama, texts
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


def sharded(form, backend):
    model, mesh = llama(), init_device_mesh("cpu", (2,))
    units = [model] if form == "root" else [*model.model.layers, model]
    for unit in units:
        fully_shard(unit, mesh=mesh)
    if backend and form == "layers":
        for layer in model.model.layers:
            layer.compile(backend=backend)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)
    is_whole = backend and form != "layers"
    return model, torch.compile(model, backend=backend) if is_whole else model, optimizer


def train(graphs, form, backend, steps, save=None, load=None):
    model, call, optimizer = sharded(form, backend)
    if load:
        state = dict(zip("mo", get_state_dict(call, optimizer), strict=True))
        dcp.load(state, checkpoint_id=load)
        set_state_dict(call, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"])
    graphs.steps.clear()
    for step in steps:
        tokens = texts()[2 * step + dist.get_rank()]["input_ids"][None]
        call(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        graphs.end_step()
        if save and step == 1:
            state = dict(zip("mo", get_state_dict(call, optimizer), strict=True))
            assert state["m"].keys() == llama().state_dict().keys()
            dcp.save(state, checkpoint_id=save)
    return {name: weight.full_tensor() for name, weight in model.state_dict().items()}


def work(rank, folder, backend):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    counts = {}
    for form in ("root", "layers", "nested"):
        torch.compiler.reset()
        with counting_graphs() as graphs:
            expected = train(graphs, form, None, range(4))
            trained = train(graphs, form, backend, range(4), save=folder / form)
            counts[form] = list(graphs.steps)
            resumed = train(graphs, form, backend, range(2, 4), load=folder / form)
        for weights in (trained, resumed):
            torch.testing.assert_close(weights, expected, rtol=1e-4, atol=1e-4)
    (folder / f"rank{rank}.json").write_text(json.dumps(counts))
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.spawn(work, (Path.cwd(), sys.argv[1]), nprocs=2)
