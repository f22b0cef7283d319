"""What the fragments on a page take for granted. Each example gets these names afresh.

A page that is not listed starts with no names. The current directory is empty, and on `sys.path`.
"""

import logging
import random
from pathlib import Path

import torch
from support.projects import STEP, write

import transpile
from transpile import runtime


class Model(torch.nn.Module):
    def forward(self, x, mask=None):
        return x + 1 if x.sum() > 0 else x - 1


def usual():
    modules = {"logging": logging, "torch": torch, "transpile": transpile, "_rt": runtime}
    return modules | {"model": Model(), "x": torch.rand(4, 3) + 1, "y": torch.ones(4, 3)}


def layers():
    return [torch.nn.Linear(3, 3), torch.nn.Linear(3, 3)]


def by_hand():
    from scipy.optimize import linear_sum_assignment

    return usual() | {
        **dict.fromkeys("qkv", torch.rand(1, 4, 3)),
        "attention": torch.nn.functional.scaled_dot_product_attention,
        "choice": torch.tensor([0, 1, 1, 0]),
        "counts": torch.tensor([1, 3]),
        "experts": layers(),
        "length": torch.tensor(2),
        "linear_sum_assignment": linear_sum_assignment,
        "mask": torch.eye(4, dtype=torch.bool),
        "random": random,
    }


def with_a_mask():
    return usual() | {"mask": torch.ones(4, 3), "shapes": None}


def import_hook():
    # A stand-in, since a cold hooked import of the real library takes many seconds.
    library = {"transformers/__init__.py": STEP + "AutoModel = step\n"}
    write(Path(), library | {"my_models/__init__.py": "", "my_models/decoder.py": STEP})
    return usual()


SETUPS = {
    **dict.fromkeys(["README.md", "codemod.md", "compile.md", "gpu.md", "runtime.md"], usual),
    "by-hand.md": by_hand,
    "explain.md": with_a_mask,
    "export.md": with_a_mask,
    "import-hook.md": import_hook,
    "rules.md": lambda: usual() | {"layers": layers()},
}
