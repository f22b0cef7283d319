"""Importing this pays the costs that every process has once, whatever it goes on to compile.

They are imports, Inductor's probe of the CPU, its patterns and its precompiled header.
"""

import torch

from benchmarks import imports, internals  # noqa: F401

for _size in (1, 32):  # kernels with and without vectors have different headers
    torch.compile(lambda x: (x @ x).sin().sum(), dynamic=False, options={"fx_graph_cache": False})(
        torch.ones(_size, _size, requires_grad=True)
    ).backward()
internals.forget_compilations()
