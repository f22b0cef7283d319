"""Every program of tests/fixtures that exports runs in onnxruntime, on each of its calls."""

import collections
import copy
import importlib.util
import sys
from pathlib import Path

import pytest
import torch
from deployed_programs import expect_limit_of_release
from runtimes import ONNX_ERRORS, assert_close, in_onnxruntime, results_of
from support import data_dependent
from torch.utils._pytree import tree_flatten

import transpile
from transpile.live.export.errors import SiteError, StateError
from transpile.runtime._export.gradient_reach import draws

FIXTURES = Path(__file__).parents[1] / "fixtures"


def imported(path):
    name = f"deployed_{path.parent.name}_{path.stem}"
    spec = importlib.util.spec_from_file_location(name, path)
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


CASES = [
    pytest.param(program, calls, id=f"{path.parent.name}/{path.stem}/{program.__name__}")
    for path in sorted(FIXTURES.glob("*/*before.py"))
    for program, calls in imported(path).CALLS.items()
]


def built(program):
    """torch exports batch norm to ONNX only with its running statistics."""
    model = data_dependent.built(program)
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm1d):
            layer.eval()
    return model


def by_signature(calls):
    """One program serves the calls with the same shapes and constants."""
    groups = collections.defaultdict(list)
    for args in calls:
        leaves, structure = tree_flatten(args)
        kinds = [(one.shape, one.dtype) if torch.is_tensor(one) else one for one in leaves]
        groups[repr((kinds, structure))].append(args)
    return groups.values()


def in_eager_mode(program, args):
    """The result, or the exception."""
    try:
        return built(program)(*copy.deepcopy(args))
    except Exception as error:
        return error


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("program", "calls"), CASES)
def test_fixture(program, calls):
    expect_limit_of_release(program)
    for group in by_signature(calls):
        outcomes = [(args, in_eager_mode(program, args)) for args in group]
        valid = [args for args, outcome in outcomes if not isinstance(outcome, Exception)]
        if not valid:
            continue
        try:
            exported = transpile.export(built(program), copy.deepcopy(valid[0]))
        except (SiteError, StateError) as error:
            assert str(FIXTURES) in str(error) and "What to do" in str(error)
            pytest.skip(f"it does not export: {error}")
        run, is_random = in_onnxruntime(exported), any(map(draws, exported.graph.nodes))
        is_specialized = "specialized" in exported.graph_module.meta.get("custom", {})
        for args, outcome in outcomes:
            if is_specialized and args is not valid[0]:
                refusal = in_eager_mode(exported.module().forward, args)
                outcome = refusal if "differs from the example" in str(refusal) else outcome
            if isinstance(outcome, Exception):
                with pytest.raises(ONNX_ERRORS):
                    run(*args)
            elif is_random:
                assert len(run(*args)) == len(results_of(outcome))
            else:
                assert_close(run(*args), outcome)
