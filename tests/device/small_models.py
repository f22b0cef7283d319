"""The benchmark's transformers models and the bundled example, as `simulate` takes them."""

import sys
from pathlib import Path

import pytest
import torch

sys.path.append(str(Path(__file__).resolve().parents[2]))
from benchmarks import models  # noqa: E402
from examples.model import Encoder  # noqa: E402


def transformer(name, training=False, device="cpu"):
    """One of `models.MODELS` with one layer, and its keyword arguments."""
    pytest.importorskip("transformers")
    model = models.build(name, 1, training, device)
    inputs = models.inputs_for(name, 2, training, device)
    model(**inputs)  # The first call may take a lock, at which Dynamo breaks.
    return model, inputs


def example(device="cpu"):
    with torch.device(device):
        return Encoder(), (torch.randn(4, 16), torch.arange(4))
