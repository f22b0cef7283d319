"""The examples of docs/recipes.md. Each gets these names afresh, and must run a graph."""

import importlib.util
import sys
from pathlib import Path

import diffusers
import lightning
import pytest
import torch
import transformers
from framework_support import llama, texts
from test_framework_diffusers import small_unet, unet
from test_framework_lightning import Classifier, loader

import transpile

ROOT = Path(__file__).parents[2]
_spec = importlib.util.spec_from_file_location("examples", ROOT / "tests/manual/manual_examples.py")
_spec.loader.exec_module(_manual := importlib.util.module_from_spec(_spec))
EXAMPLES = [code for code, runs in _manual.examples(ROOT / "docs/recipes.md") if runs]


def names():
    (scheduler := diffusers.DDIMScheduler()).set_timesteps(3)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    return {
        "Trainer": transformers.Trainer,
        "TrainingArguments": transformers.TrainingArguments,
        "conditional_unet": unet(),
        "dataset": texts(16),
        "latents": torch.randn(1, 3, 8, 8),
        "lightning_module": Classifier(),
        "loader": loader(3),
        "model": llama(),
        "prompt": torch.tensor([[5, 9, 13]]),
        "scheduler": scheduler,
        "torch": torch,
        "trainer": lightning.Trainer(accelerator="cpu", max_epochs=1, **quiet),
        "transpile": transpile,
        "unet": small_unet(),
    }


@pytest.fixture(autouse=True)
def _quick_backend(monkeypatch):
    """The other tests use Inductor."""
    monkeypatch.setattr(torch._TorchCompileInductorWrapper, "__call__", lambda _, g, *a, **k: g)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("number", "graphs_run"), list(enumerate([2, 3, 3, 3, 3])))
def test_an_example_runs(number, graphs_run, tmp_path, monkeypatch, graphs):
    assert len(EXAMPLES) == 5
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "meta_path", sys.meta_path[1:])  # Only the example patches torch.
    (source := tmp_path / "example.py").write_text(EXAMPLES[number])
    exec(
        compile(EXAMPLES[number], str(source), "exec"), given := {"__name__": "example", **names()}
    )
    if "conditional_unet" in EXAMPLES[number]:
        given["conditional_unet"](torch.randn(1, 4, 8, 8), 1, torch.randn(1, 5, 8))
    assert graphs.runs == graphs_run
