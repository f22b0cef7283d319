"""Spares torch.compile the work that only feeds its logs and metrics, or that it has done before.

Graphs stay the same.
"""

import functools
import gc
import logging
import os
import traceback

import torch
import torch._dynamo
from torch._decomp import decompositions_for_rng
from torch._dynamo import guards, side_effects, symbolic_convert, utils
from torch._export import utils as export_utils

_NO_SEED = torch.tensor(())


def _clear_philox_state(state):
    """Torch's own makes two fake tensors, which only CUDA's functional generator would replace."""
    state.set_state(_NO_SEED, _NO_SEED)
    state.offset_advanced_at_least_once = state.offset_advanced_alteast_once = False


def _look_up_composite_operators_once():
    """Export repeats this for every namespace, though it only fills `torch.ops` from C++."""
    export_utils._materialize_cpp_cia_ops = functools.cache(export_utils._materialize_cpp_cia_ops)


def take_shortcuts():
    _look_up_composite_operators_once()
    # It flushes the processor's caches to time each frame's guards.
    guards.profile_guard_manager = lambda *_: 0.0
    utils._get_dynamo_config_for_logging = lambda: None
    utils._scrubbed_inductor_config_for_logging = lambda: None
    utils._functorch_config_for_logging = lambda: None
    symbolic_convert.get_stack_above_dynamo = traceback.StackSummary
    side_effects.get_stack_above_dynamo = traceback.StackSummary
    decompositions_for_rng.PhiloxState.reset = _clear_philox_state
    if "TORCH_TRACE" not in os.environ:
        # With any handler here, such as pytest's, torch prints every graph and guard to it.
        trace = logging.getLogger("torch.__trace")
        trace.handlers.clear()
        trace.addHandler = lambda _: None
    gc.set_threshold(50_000, 20, 20)
