"""Compiles StableHLO text with jax's CPU client, and runs it on torch tensors."""

from __future__ import annotations

import importlib
from collections.abc import Collection, Sequence
from typing import Any

import torch

_OPTIONS = {
    # Otherwise XLA drops a cast to 16 bits and back.
    "xla_allow_excess_precision": False,
    "xla_cpu_enable_fast_min_max": False,
    # It turns x / 49 into x * (1 / 49) and log(exp(x)) into x, whatever that does to the result.
    "xla_disable_hlo_passes": "algsimp",
}


class Runner:
    def __init__(self, text: str, lasting: Collection[int]) -> None:
        """`lasting` has the places of the inputs that are the same tensors in every call."""
        try:
            self._jax: Any = importlib.import_module("jax")
            backend = importlib.import_module("jax.extend.backend")
        except ImportError as error:
            raise ImportError(
                "running StableHLO needs jax: pip install 'transpile[jax]'. "
                "The text is there without it"
            ) from error
        client = backend.get_backend("cpu")
        self._device = client.local_devices()[0]
        options = backend.get_compile_options(1, 1, env_options_overrides=dict(_OPTIONS))
        self._executable = client.compile_and_load(text, [self._device], options)
        self._lasting = lasting
        self._shared: dict[int, tuple[object, Any]] = {}

    def __call__(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        with self._jax.enable_x64(True):
            arrays = [self._array(place, tensor) for place, tensor in enumerate(tensors)]
            return [self._tensor(array) for array in self._executable.execute(arrays)]

    def _array(self, place: int, tensor: torch.Tensor) -> Any:
        """An array that shares a weight's memory sees every later write, so it can be kept."""
        identity = tensor.data_ptr(), tensor.stride(), tensor.is_conj(), tensor.is_neg()
        if place in self._shared and self._shared[place][0] == identity:
            return self._shared[place][1]
        plain = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
        if plain.dtype == torch.bfloat16:  # NumPy has none of its own.
            host = plain.view(torch.int16).numpy().view(self._jax.numpy.bfloat16)
        else:
            host = plain.numpy()
        array = self._jax.device_put(host, self._device)
        if place in self._lasting and array.unsafe_buffer_pointer() == tensor.data_ptr():
            self._shared[place] = identity, array
        return array

    def _tensor(self, array: Any) -> torch.Tensor:
        host = array.__array__().copy()
        if host.dtype == self._jax.numpy.bfloat16:
            return torch.from_numpy(host.view("int16")).view(torch.bfloat16)
        return torch.from_numpy(host)
