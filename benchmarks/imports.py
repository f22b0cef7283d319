"""The imports that every worker needs. None of them initialises CUDA, so a fork may use it."""

import importlib
import logging
import warnings

import torch

from benchmarks import internals, models

warnings.simplefilter("ignore")
logging.disable(logging.WARNING)
torch.set_num_threads(1)

internals.import_inductor()
for _model in models.MODELS.values():
    getattr(importlib.import_module("transformers"), _model.architecture)
