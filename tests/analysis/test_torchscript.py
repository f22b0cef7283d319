import ast
from textwrap import dedent

import pytest

from transpile.analysis.torchscript.compiled_code import Reference, ScriptGraph, scripted_names

LIBRARY = """
import torch
from torch import nn

def leaf(x): return x
def helper(x): return leaf(x)
def bystander(x): return helper(x)

class Block(nn.Module):
    def forward(self, x): return helper(x)

class Model(nn.Module):
    def __init__(self): self.blocks = nn.ModuleList([Block()])
    def forward(self, x): return x
"""
HELPER = {"helper", "leaf"}
BLOCK = HELPER | {"Block", "Block.forward"}
MODEL = BLOCK | {"Model", "Model.__init__", "Model.forward"}


def scripted(source):
    return scripted_names(ast.parse(LIBRARY + dedent(source)))


@pytest.mark.parametrize(
    "source",
    [
        "",
        "traced = torch.jit.trace(Model(), x)",
        "def f(x): return torch.jit.is_tracing()",
        "import numba\n@numba.jit\ndef f(x): return helper(x)",
        "@torch.jit.ignore\ndef f(x): return helper(x)",
    ],
)
def test_nothing_is_scripted(source):
    assert scripted(source) == set()


@pytest.mark.parametrize(
    "header",
    [
        "@torch.jit.script",
        "@torch.jit.script_if_tracing",
        "@torch.jit._overload",
        "@torch.jit.export",
        "from torch import jit as J\n@J.script",
        "from torch.jit import script as compiled\n@compiled",
        "from torch.jit import *\n@script",
        "maybe = torch.jit.script if FAST else (lambda f: f)\n@maybe",
        "def maybe(fn): return torch.jit.script(fn)\n@maybe",
        "import triton\n@triton.jit",
        "import triton as tr\n@tr.jit(debug=True)",
        "from triton import autotune\n@autotune(configs=[], key=[])",
        "from .compat import triton\n@triton.heuristics({})",
    ],
)
def test_decorators(header):
    assert scripted(f"{header}\ndef f(x): return helper(x)") == HELPER | {"f"}


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("fast = torch.jit.script(helper)", HELPER),
        ("helper = torch.jit.script(obj=helper)", HELPER),
        ("torch.jit.script(Model().eval())", MODEL),
        ("torch.jit.script(nn.Sequential(Block(), nn.ReLU()))", BLOCK),
        ("m = Model(); m = m.eval(); torch.jit.script(m)", MODEL),
        ("def main():\n m = Model()\n torch.jit.script(m)", MODEL),
        ("m = Model()\ndef main():\n m = Block()\n torch.jit.script(m)", BLOCK),
        ("def save(m: Model): torch.jit.script(m)", MODEL),
        ("def save(m): torch.jit.script(m)\nsave(Model())", MODEL),
        ("for kind in (Block, Model): torch.jit.script(kind())", MODEL),
        ("m = nn.Sequential(); m.append(Block()); torch.jit.script(m)", BLOCK),
        ("def build(): return Model()\ntorch.jit.script(build())", MODEL | {"build"}),
        (
            "class App:\n def a(self): self.m = Block()\n def b(self): torch.jit.script(self.m)",
            BLOCK,
        ),
        ("def outer():\n @torch.jit.script\n def f(x): return leaf(x)", {"outer.f", "leaf"}),
        ("@torch.jit.script\ndef f(helper): return helper", {"f"}),
        ("def f(x): return torch.jit.annotate(int, helper(x))", HELPER | {"f"}),
    ],
)
def test_calls_and_scopes(source, expected):
    assert scripted(source) == expected


@pytest.mark.parametrize(
    "member",
    [
        "__constants__ = ['n']",
        "n: torch.jit.Final[int]",
        "@torch.jit.export\n def g(self): pass",
        "@torch.jit.script_method\n def g(self): pass",
        "@torch.jit.unused\n def g(self): bystander(1)",
        "def g(self): return torch.jit.is_scripting()",
    ],
)
def test_classes_that_are_meant_for_scripting(member):
    names = scripted(f"class Net(Block):\n {member}")
    assert names - {"Net.g"} == BLOCK | {"Net"}


def test_script_modules_and_their_subclasses():
    source = """
        class Base(torch.jit.ScriptModule): pass
        class Net(Base):
            def forward(self, x): return leaf(x)
    """
    assert scripted(source) == {"Base", "Net", "Net.forward", "leaf"}


def test_roots():
    roots = map(Reference, ["Block", "missing"])
    assert ScriptGraph(ast.parse(LIBRARY)).reach(roots).defined == BLOCK


def test_recursion_ends():
    source = """
        def odd(n): return even(n)
        @torch.jit.script
        def even(n): return odd(n)
        class Loop(Loop): pass
    """
    assert scripted(source) == {"odd", "even"}
