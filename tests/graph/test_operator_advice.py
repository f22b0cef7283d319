"""Diagnostics point to the registry, and what the docs then say works."""

import re
import sys
import types
from pathlib import Path

import pytest
import torch
from scipy.optimize import linear_sum_assignment
from support.living import imported
from support.programs import as_if_from_layers

import transpile
from transpile.live.compiled import verdicts_of

DOCS = Path(__file__).parents[2] / "docs"
REGISTRY = "`transpile.graph.OperatorModule`"
HEAD = """
import ctypes, ctypes.util, zlib

libm = ctypes.CDLL(ctypes.util.find_library("m"))
libm.j0.restype, libm.j0.argtypes = ctypes.c_double, [ctypes.c_double]

def forward(x):
    x = x + 1
"""
FIRST_LINE = HEAD.count("\n") + 2


@pytest.fixture
def verdicts(tmp_path, monkeypatch):
    def of(body):
        torch.compiler.reset()
        program = imported(tmp_path / "model.py", HEAD + body, monkeypatch)
        wanted = program.forward(torch.ones(3))
        compiled = transpile.compile(program.forward, backend="eager")
        torch.testing.assert_close(compiled(torch.ones(3)), wanted)
        found = verdicts_of(compiled)
        transpile.undo(compiled)
        return found

    return of


@pytest.mark.parametrize(
    "call",
    [
        "libm.j0(x.sum().item())",
        "zlib.crc32(x.numpy())",
    ],
)
def test_a_foreign_call_is_one_break_that_points_to_the_registry(verdicts, call):
    body = f"    return x * {call}"
    (verdict,) = verdicts(body)
    assert (verdict.status, verdict.found.line) == ("kept", FIRST_LINE)
    assert REGISTRY in verdict.advice
    findings = transpile.rewrite("import torch\n" + HEAD + body).findings
    assert [one.line for one in findings if REGISTRY in one.advice] == [FIRST_LINE]


def test_explain_points_to_the_registry(tmp_path, monkeypatch):
    body = "    return x * zlib.crc32(x.numpy())"
    program = imported(tmp_path / "explained.py", HEAD + body, monkeypatch)
    assert REGISTRY in str(transpile.explain(program.forward, torch.ones(3)))


def test_a_data_dependent_result_points_to_fullgraph(verdicts):
    body = """\
    return distinct(x).sum() * zlib.crc32(b"")

from transpile.graph import OperatorModule, TensorType

@OperatorModule("advised", replace=True).operator(
    kernel=lambda x: TensorType([TensorType.data_dependent()], x.dtype),
    pure=True,
    differentiable=False,
)
def distinct(x):
    return x.unique()
"""
    (verdict,) = verdicts(body)
    assert "`fullgraph=True`" in verdict.advice


def test_an_iterator_that_a_break_left_behind_is_no_break(verdicts):
    body = """\
    for _ in range(2):
        x = x * zlib.crc32(b"")
        parts = [x + value for value in x.numpy()]
    return parts
"""
    assert [verdict.found.line for verdict in verdicts(body)] == [FIRST_LINE + 1]


def test_a_reason_is_made_of_sentences(verdicts):
    (verdict,) = verdicts("    return x * len(numpy.asanyarray([1]))\nimport numpy")
    assert verdict.reason.startswith("no rule repairs this. Dynamo cannot trace NumPy's `asany")


def test_a_break_in_torch_names_the_line_that_called_it(verdicts):
    body = """\
    counts = torch.distributions.Binomial(x, torch.ones(3) / 2, validate_args=False)
    return counts.enumerate_support().tolist()
"""
    with as_if_from_layers():
        verdict = verdicts(body)[0]
    assert Path(verdict.found.file).name == "binomial.py"
    assert verdict.reason.endswith(f"(called from model.py:{FIRST_LINE + 1})")


def blocks(page):
    return re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


def test_the_manual_runs(monkeypatch):
    page = types.ModuleType("operators_page")
    monkeypatch.setitem(sys.modules, page.__name__, page)  # An older Dynamo imports it.
    scope = vars(page)
    exec("\n".join(blocks("operators.md")), scope)
    x = scope["x"]
    torch.testing.assert_close(x.grad, torch.autograd.grad(torch.special.i1(x * 2).sum(), x)[0])


def test_the_repair_by_hand_works():
    (block,) = (block for block in blocks("by-hand.md") if "OperatorModule" in block)
    scope = {"torch": torch, "linear_sum_assignment": linear_sum_assignment}
    exec(block, scope)
    compiled = torch.compile(scope["assign"], fullgraph=True, backend="aot_eager")
    assert compiled(torch.tensor([[5.0, 1, 9], [1, 5, 9]])).tolist() == [1, 0]
