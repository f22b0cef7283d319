"""Runs an exported program where it is deployed. Each runner takes the program's arguments."""

import onnxruntime
import torch
from onnxruntime.capi import onnxruntime_pybind11_state as states
from torch.export.graph_signature import InputKind
from torch.utils._pytree import tree_leaves

ONNX_ERRORS = states.Fail, states.InvalidArgument, states.RuntimeException
onnxruntime.set_default_logger_severity(4)


def results_of(value):
    """As a flat list of tensors. ONNX has no None."""
    return [torch.as_tensor(leaf).detach() for leaf in tree_leaves(value) if leaf is not None]


def in_onnxruntime(program):
    model = torch.onnx.export(program, verbose=False).model_proto
    session = onnxruntime.InferenceSession(model.SerializeToString())
    specs = program.graph_signature.input_specs
    names = [spec.arg.name for spec in specs if spec.kind is InputKind.USER_INPUT]

    def run(*args, **kwargs):
        given = dict(zip(names, tree_leaves((args, kwargs)), strict=True))
        feed = {one.name: given[one.name].detach().numpy() for one in session.get_inputs()}
        return [torch.as_tensor(result) for result in session.run(None, feed)]

    return run


def in_aot_inductor(program, folder):
    path = str(folder / "model.pt2")
    torch._inductor.aoti_compile_and_package(program, package_path=path)
    loaded = torch._inductor.aoti_load_package(path)
    return lambda *args, **kwargs: results_of(loaded(*args, **kwargs))


def assert_close(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(
        actual, results_of(expected), atol=tolerance, rtol=0, equal_nan=True, check_dtype=False
    )
