"""Readies the sweep's process, so that the workers that it forks check programs quickly."""

import gc
import logging
import shutil

import torch
from support.shortcuts import take_shortcuts

from fuzz.check import check

# It reaches most of what torch and the runtime import lazily.
_WARM_UP = """\
import torch
class program(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(3, 3)
    def forward(self, x: torch.Tensor):
        assert x.max() < 9, "too large"
        a = self.linear(x).sin() if x.sum() > 0 else x * x.min().item()
        return a + a[x > 0].mean()
CALLS = [(torch.ones(3, requires_grad=True),)]
USE = ["retain 0", "penalty 0", "step AdamW"]
"""


def prepare(backend: str, via: str) -> None:
    torch.set_num_threads(1)
    logging.getLogger("torch._dynamo").setLevel(logging.ERROR)
    take_shortcuts()
    if backend == "inductor":
        _build_kernels_quickly()
    check(_WARM_UP, backend, via)
    gc.freeze()  # Workers inherit all this, and need not scan it for garbage.
    # Every program is made after this, so `transpile.compile` need not search what is frozen.
    gc.get_freeze_count = lambda: 0


def _build_kernels_quickly() -> None:
    """The C++ is the same, and so are the flags that decide rounding."""
    from torch._inductor import cpp_builder

    usual = cpp_builder._get_optimization_cflags
    linker = ["fuse-ld=gold"] if shutil.which("ld.gold") else []

    def quick(*args, **options):
        compiling, linking = usual(*args, **options)
        return [*compiling, "O0", "g0", "w", "pipe", *linker], linking

    cpp_builder._get_optimization_cflags = quick
