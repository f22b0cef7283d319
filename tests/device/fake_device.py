"""Compiles and calls a program on fake cuda or mps tensors, so that no GPU is needed.

    run = simulate(program, lambda: (torch.randn(8, device="cuda"),), transpile.compile,
                   mode="reduce-overhead")
    assert len(run.partitions) == 1 and len(run.waits) <= 1, (run.waits, run.host_code)
    run = simulate(*small_models.transformer("LLaVA"), transpile.compile)

Inductor generates code for an H100. Its host code really runs, as does the Python around each
graph, but kernels do nothing. So tensors have no values, and every read gives `answer`: 0, or
False.
With `backend="eager"` there is no Inductor: that is much faster, and is the way for mps.
Gradients may be on, but `backward` cannot run, and the forward graph saves nothing for it.
In compiled code write `.to("cuda")`, since `.cuda()` asks torch for an accelerator.
"""

import contextlib
import copy
from dataclasses import dataclass, field
from unittest import mock

import torch
from device_guards import device_guards
from fake_inductor import generating_code
from torch._dynamo.output_graph import OutputGraph
from torch.utils._pytree import tree_map_only
from wait_counting import WaitCountingMode

import transpile


@dataclass
class Simulation:
    graphs: list = field(default_factory=list)
    """Dynamo's GraphModules, from all calls."""
    code: list = field(default_factory=list)
    """Inductor's `GeneratedCode` for each graph that it compiled."""
    waits: list = field(default_factory=list)
    """What made the host wait for the device in the last call, such as "item" or "copy to cpu"."""
    cuda_graphs: int = 0
    """How many CUDA graphs the last call would replay."""
    uncapturable: list = field(default_factory=list)
    """The waits and host operators inside those. Any one makes the capture fail or go stale."""
    result: object = None
    subject: object = None
    """The function, or the copy of the module that is on the device."""

    @property
    def host_code(self):
        return "\n".join(code.host for code in self.code)

    @property
    def partitions(self):
        """The source of each `partition_N` function. Only "reduce-overhead" makes them."""
        return [partition for code in self.code for partition in code.partitions]

    @property
    def kernels(self):
        """The source of each Triton kernel."""
        return [kernel for code in self.code for kernel in code.kernels]


def simulate(
    subject, inputs, compiler=torch.compile, *, device="cuda", calls=2, answer=0, **options
):
    """Calls `compiler(subject, **options)` `calls` times. With no compiler, calls `subject`.

    A module is copied to `device`. `inputs` is a function that makes a tuple of arguments, or a
    dict of keyword arguments, and puts each tensor on its device. It may also be such a tuple or
    dict of real tensors, which then all go to `device`.
    """
    run, mode = Simulation(), WaitCountingMode(answer)
    device = torch.device(device, 0)
    call_backend = OutputGraph._call_user_compiler

    def recording(output, graph, *args):
        run.graphs.append(graph)
        return call_backend(output, graph, *args)

    torch._dynamo.reset()
    with (
        device_guards(),
        generating_code(run, mode),
        mock.patch.object(OutputGraph, "_call_user_compiler", recording),
        mode.counting_python_reads(),
    ):
        is_module = isinstance(subject, torch.nn.Module)
        run.subject = _module_on(device, subject, mode) if is_module else subject
        call = compiler(run.subject, **options) if compiler else run.subject
        try:
            with mode:
                for _ in range(calls):
                    made = inputs() if callable(inputs) else _tensors_on(device, inputs)
                    mode.waits.clear()
                    run.cuda_graphs, run.uncapturable = 0, []
                    run.result = call(**made) if isinstance(made, dict) else call(*made)
        finally:
            with contextlib.suppress(TypeError):  # It is not a result of transpile.compile.
                transpile.undo(call)
            torch._dynamo.reset()
    run.waits = list(mode.waits)
    return run


def _tensors_on(device, tensors):
    def moved(tensor):
        empty = torch.empty_strided(
            tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device
        )
        if isinstance(tensor, torch.nn.Parameter):
            return torch.nn.Parameter(empty, tensor.requires_grad)
        return empty.requires_grad_(tensor.requires_grad)

    return tree_map_only(torch.Tensor, moved, tensors)


def _module_on(device, module, mode):
    """Unlike `to`, this also moves the tensors that are plain attributes."""
    held = [value for part in module.modules() for value in vars(part).values()]
    tensors = [*module.parameters(), *module.buffers(), *filter(torch.is_tensor, held)]
    with mode:
        moved = {id(tensor): _tensors_on(device, tensor) for tensor in tensors}
    return copy.deepcopy(module, moved)
