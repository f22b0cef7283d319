"""A pickled model, an exported program and a report that an earlier release saved still open."""

import importlib
import pickle
from pathlib import Path

import pytest
import torch
from support.torch_releases import RELEASE

import transpile
from transpile.saved_report import breaks_by_file

STORED = Path(__file__).with_name("stored")
INPUTS = torch.ones(3), -torch.ones(3)


@pytest.fixture
def model(monkeypatch):
    monkeypatch.syspath_prepend(STORED)
    return importlib.import_module("stored_model").Model()


def assert_is_the_model(loaded, model, error):
    for x in INPUTS:
        torch.testing.assert_close(loaded(x), model(x))
    with pytest.raises(error, match="NaN in the input"):
        loaded(torch.full((3,), torch.nan))


def test_a_compiled_model_with_a_pipeline_and_an_operator(model):
    compiled = pickle.loads((STORED / "compiled.pickle").read_bytes())  # with `fullgraph=True`
    assert_is_the_model(compiled, model, ValueError)
    transpile.undo(compiled)


@pytest.mark.skipif(RELEASE < (2, 13), reason="torch 2.13 saved it")
def test_an_exported_program_with_a_guard_a_branch_and_an_operator(model):
    assert_is_the_model(torch.export.load(STORED / "program.pt2").module(), model, RuntimeError)


def test_a_report():
    by_file = breaks_by_file(STORED / "report.json")
    assert [(path, site.source) for path, sites in by_file.items() for site in sites] == [
        (STORED.resolve() / "stored_model.py", "if x.isnan().any():"),
        (STORED.resolve() / "stored_model.py", "if x.sum() > 0:"),
    ]
