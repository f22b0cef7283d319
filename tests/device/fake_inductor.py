"""Has Inductor generate code for an H100, and loads that code with kernels that do nothing."""

import ast
import contextlib
import functools
import re
import types
from dataclasses import dataclass
from unittest import mock

import torch
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import config
from torch._inductor.fx_passes.joint_graph import UniformValueConstantFolder
from torch.fx.experimental import proxy_tensor
from torch.utils._pytree import tree_leaves, tree_map_only

_CPU = torch.device("cpu")
_H100 = types.SimpleNamespace(
    name="NVIDIA H100",
    gcnArchName="",
    major=9,
    minor=0,
    multi_processor_count=132,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    regs_per_multiprocessor=1 << 16,
    warp_size=32,
    L2_cache_size=50 << 20,
    total_memory=80 << 30,
)


@dataclass
class GeneratedCode:
    source: str

    @functools.cached_property
    def _statements(self):
        return ast.parse(self.source).body

    @property
    def host(self):
        """The functions that launch the kernels, without comments."""
        return "\n".join(map(ast.unparse, self._host_definitions()))

    @property
    def partitions(self):
        definitions = self._host_definitions()
        return [ast.unparse(d) for d in definitions if re.search(r"partition_\d+$", d.name)]

    @property
    def kernels(self):
        return re.findall(
            r"^@triton\.jit\n(def triton_(?!helper).*?)^'''", self.source, re.M | re.S
        )

    def _host_definitions(self):
        definitions = (s for s in self._statements if isinstance(s, ast.FunctionDef | ast.ClassDef))
        return [d for d in definitions if d.name not in {"get_args", "benchmark_compiled_module"}]

    def load(self, constants):
        module = types.ModuleType("generated")
        stand_ins = _stand_ins()
        for statement in self._statements:
            vars(module).update(stand_ins)
            # Triton and CUDA's parts of torch._C may be absent.
            with contextlib.suppress(ImportError):
                exec(compile(ast.Module([statement], []), "<generated>", "exec"), vars(module))
        vars(module).update(constants)
        return module


class _Kernel:
    def __call__(self, *args, **kwargs):
        pass

    run = __call__


def _stand_ins():
    def empty_on(device):
        return lambda size, stride, dtype: torch.empty_strided(
            size, stride, dtype=dtype, device=device
        )

    def reinterpret(tensor, size, stride, offset=0):
        return tensor.detach().as_strided(size, stride, tensor.storage_offset() + offset)

    def kernel(*args, **kwargs):
        return _Kernel()

    return {
        "async_compile": types.SimpleNamespace(triton=kernel, cpp_pybinding=kernel, wait=kernel),
        "empty_strided_cuda": empty_on("cuda:0"),
        "empty_strided_cpu": empty_on("cpu"),
        "empty_strided_cpu_pinned": empty_on("cpu"),
        "reinterpret_tensor": reinterpret,
        "get_raw_stream": lambda index: 0,
        "assert_alignment": lambda *args: None,
        "copy_if_misaligned": lambda tensor: tensor,
    }


class _OnCpu(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        args, kwargs = tree_map_only(torch.device, lambda _: _CPU, (args, kwargs or {}))
        return func(*args, **kwargs)


def _fold_on_cpu(folder, run=UniformValueConstantFolder.run):
    """It runs real kernels on one element."""
    with _OnCpu():
        return run(folder)


def _proxy_call(mode, func, pre_dispatch, args, kwargs, call=proxy_tensor.proxy_call):
    """It follows the values of small constants with real kernels, so not onto a device."""
    if all(leaf == _CPU for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.device)):
        return call(mode, func, pre_dispatch, args, kwargs)
    with mock.patch.object(proxy_tensor, "CONSTANT_NUMEL_LIMIT", -1):
        return call(mode, func, pre_dispatch, args, kwargs)


def _zero_gradients(outputs, inputs, *args, **kwargs):
    """Autograd's engine needs a device's streams. Without it, the forward graph saves less."""
    return tuple(map(torch.zeros_like, inputs))


@contextlib.contextmanager
def generating_code(run, mode):
    def compile_to_module(graph):
        run.code.append(GeneratedCode(graph.codegen()[0].value))
        return run.code[-1].load(graph.constants)

    def cudagraphify(function, *args, **kwargs):
        def replay(inputs):
            run.cuda_graphs += 1
            waits, operators = len(mode.waits), len(mode.host_operators)
            if any(torch.is_tensor(one) and one.is_cpu for one in inputs):
                run.uncapturable.append("a CPU tensor")
            results = function(inputs)
            run.uncapturable += dict.fromkeys(mode.waits[waits:] + mode.host_operators[operators:])
            return results

        return replay

    def answering(value):
        return lambda *args, **kwargs: value

    replacements = {
        "torch._inductor.graph.GraphLowering.compile_to_module": compile_to_module,
        "torch._inductor.compile_fx.cudagraphify": cudagraphify,
        "torch._inductor.fx_passes.joint_graph.UniformValueConstantFolder.run": _fold_on_cpu,
        "torch._inductor.graph.GraphLowering.constant_name": lambda graph, name, device: name,
        "torch.fx.experimental.proxy_tensor.proxy_call": _proxy_call,
        "torch.autograd.grad": _zero_gradients,
        "torch.cuda.amp.common.amp_definitely_not_available": answering(False),
        "torch._inductor.scheduler.has_triton": answering(True),
        "torch.utils._triton.triton_hash_with_backend": answering("FAKE"),
        "torch.cuda.get_device_properties": answering(_H100),
        "torch.cuda.get_device_capability": answering((_H100.major, _H100.minor)),
        "torch.cuda.is_bf16_supported": answering(True),
        "torch.cuda.default_generators": (torch.Generator(),),
        "torch.cuda.current_device": answering(0),
        "torch.cuda.set_device": answering(None),
        "torch.cuda._DeviceGuard": contextlib.nullcontext,
    }
    with contextlib.ExitStack() as stack:
        for target, replacement in replacements.items():
            stack.enter_context(mock.patch(target, replacement))
        stack.enter_context(
            mock.patch.object(CudaInterface, "get_device_properties", answering(_H100))
        )
        stack.enter_context(mock.patch.object(CudaInterface, "is_bf16_supported", answering(True)))
        stack.enter_context(config.patch(fx_graph_cache=False, compile_threads=1))
        stack.enter_context(torch._functorch.config.patch(enable_autograd_cache=False))
        yield
