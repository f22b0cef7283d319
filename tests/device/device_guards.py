"""Lets a torch that was built without CUDA or MPS index and differentiate their fake tensors."""

import contextlib
import ctypes
from pathlib import Path

import torch

_CPU, _CUDA, _MPS = 0, 1, 13  # c10::DeviceType
_REGISTRY = "_ZN3c104impl26device_guard_impl_registryE"


@contextlib.contextmanager
def device_guards():
    """Lends the CPU's DeviceGuardImpl, which does nothing, to the devices that have none."""
    library = next(Path(torch.__file__).with_name("lib").glob("libc10.*"))
    registry = (ctypes.c_void_p * (_MPS + 1)).in_dll(ctypes.CDLL(str(library)), _REGISTRY)
    missing = [kind for kind in (_CUDA, _MPS) if not registry[kind]]
    for kind in missing:
        registry[kind] = registry[_CPU]
    try:
        yield
    finally:
        for kind in missing:
            registry[kind] = None
