import ast

import pytest

from transpile.analysis.python.imports import Imports

SOURCE = """
import os.path
import torch.nn.functional as F
from torch import nn, Tensor as T
from . import sibling
from ..models.base import Block
from shapes import *

try:
    import fast_json as json
except ImportError:
    import json

def late():
    if True:
        import numpy as np
"""


@pytest.mark.parametrize(
    ("expr", "expected"),
    [
        ("os.path.join", "os.path.join"),
        ("F.relu", "torch.nn.functional.relu"),
        ("nn.Module", "torch.nn.Module"),
        ("T", "torch.Tensor"),
        ("sibling.f", ".sibling.f"),
        ("Block", "..models.base.Block"),
        ("json.loads", "fast_json.loads"),
        ("np.sum", "numpy.sum"),
        ("torch.relu", None),
        ("late", None),
        ("F.relu(x).sum", None),
    ],
)
def test_resolve(expr, expected):
    assert Imports(ast.parse(SOURCE)).resolve(ast.parse(expr, mode="eval").body) == expected


def test_roots_leave_out_relative_imports():
    roots = Imports(ast.parse(SOURCE)).roots
    assert roots == {"os", "torch", "shapes", "fast_json", "json", "numpy"}
