"""The default random generators: of the CPU, of whichever accelerator is in use, and of Python."""

from __future__ import annotations

import random
import sys
from collections.abc import Callable
from typing import Any

import torch

Accessors = tuple[Callable[[], Any], Callable[[Any], object]]


def default_of(device: torch.device) -> torch.Generator:
    if device.type in ("cpu", "meta"):
        return torch.default_generator
    return _defaults_in(torch.get_device_module(device))[device.index or 0]


def defaults() -> list[torch.Generator]:
    """Those of torch."""
    found = (one for module in _accelerators().values() for one in _defaults_in(module))
    return [torch.default_generator, *found]


def accessors() -> dict[str, Accessors]:
    """How to get and set the state of each global generator."""
    found: dict[str, Accessors] = {
        "torch": (torch.get_rng_state, torch.set_rng_state),
        "Python": (random.getstate, random.setstate),
    }
    if numpy := sys.modules.get("numpy"):
        found["numpy"] = numpy.random.get_state, numpy.random.set_state
    for name, module in _accelerators().items():
        if hasattr(module, "get_rng_state_all"):
            found[name] = module.get_rng_state_all, module.set_rng_state_all
        else:
            found[name] = module.get_rng_state, module.set_rng_state
    return found


def _accelerators() -> dict[str, Any]:
    """By device type. One that is not initialised has drawn nothing, and asking would start it."""
    device = torch.accelerator.current_accelerator(check_available=True)
    if device is None:
        return {}
    module = torch.get_device_module(device)
    is_in_use = not hasattr(module, "is_initialized") or module.is_initialized()
    return {device.type: module} if is_in_use else {}


def _defaults_in(module: Any) -> list[torch.Generator]:
    if module is torch.mps:
        return [module._get_default_mps_generator()]
    return list(getattr(module, "default_generators", ()))
