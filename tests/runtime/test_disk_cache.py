"""Graphs with guards and messages are found in Inductor's disk cache, and still do their own."""

import json
import os
import subprocess
import sys

import pytest
import torch
from torch._dynamo.utils import counters
from torch._inductor import config
from torch._library.effects import EffectType

import transpile
from transpile import runtime as rt
from transpile.runtime._private.operators import EFFECT
from transpile.runtime._private.supported import RELEASE

# `histc` may fail on some values, so the effects before it stay inside the graph.
MODEL = """
import torch

def step(x: torch.Tensor, weight: torch.Tensor):
    print("before")
    if x.min() < 0:
        raise KeyError(f"{x.min().item()} is negative")
    print("after", x)
    return x @ weight, x.histc()

def tell(x: torch.Tensor, stream):
    if x < 0:
        raise KeyError
    print("told", file=stream)
    return x @ x, x.histc()

def say(x: torch.Tensor):
    print("WORD", x)
    if x < 0:
        raise KeyError
    return x @ x, x.histc()
"""
# Each run is a fork, since importing torch takes most of the time. For the same reason the graphs
# get no kernels of their own, where torch allows that.
PROGRAM = """
import contextlib, importlib, io, json, os, torch, torch._inductor.compile_fx
from torch._dynamo.utils import counters
from transpile.runtime._private.releases import LITE_MODE_TAKES_EFFECTS

def run(function, *args):
    counters.clear()
    with contextlib.redirect_stdout(io.StringIO()) as output:
        try:
            mode = "lite" if LITE_MODE_TAKES_EFFECTS else None
            result = torch.compile(function, fullgraph=True, mode=mode)(*args)[0]
            if result.requires_grad:
                result.backward(torch.ones_like(result))
        except KeyError as error:
            print(repr(error))
    counts = counters["inductor"] + counters["aot_autograd"]
    lookups = [name for name in counts if name.endswith(("_cache_hit", "_miss", "_bypass"))]
    return output.getvalue(), sorted(name for name in lookups if "async" not in name)

def process(folder, order):
    os.chdir(folder)
    importlib.invalidate_caches()
    import model
    x, weight, seen = torch.ones(1, 1), torch.ones(1, 1, requires_grad=True), {}
    streams = {"a": io.StringIO(), "b": io.StringIO()}
    for name in order:
        lookups = run(model.tell, x, streams[name])[1]
        seen[name] = [stream.getvalue() for stream in streams.values()], lookups
    seen["passes"], seen["fails"] = run(model.step, x * 3, weight), run(model.step, -x, weight)
    seen["says"], seen["gradient"] = run(model.say, x), weight.grad.item()
    print(json.dumps(seen), flush=True)

if not os.fork():
    process("old", "ab")
    os._exit(0)
os.wait()
process("new", "ba")
"""
HITS = ["autograd_cache_hit", "fxgraph_cache_hit"]
MISSES = ["autograd_cache_miss", "fxgraph_cache_miss"]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="the processes are forks")
def test_a_second_process_hits_the_cache_and_has_its_own_effects(tmp_path):
    for word in ("old", "new"):
        (tmp_path / word).mkdir()
        source = transpile.rewrite(MODEL.replace("WORD", word)).code
        (tmp_path / word / "model.py").write_text(source)
    settings = {"CACHE_DIR": str(tmp_path / "cache"), "VEC_ISA_OK": "1", "COMPILE_THREADS": "1"}
    environment = os.environ | {f"TORCHINDUCTOR_{name}": settings[name] for name in settings}
    command = [sys.executable, "-c", PROGRAM]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.stdout.count("\n") == 2, done.stderr
    first, second = map(json.loads, done.stdout.splitlines())

    printed = "before\nafter tensor([[3.]])\n"
    assert (first["passes"], second["passes"]) == ([printed, MISSES], [printed, HITS])
    assert first["fails"][0] == second["fails"][0] == "before\nKeyError('-1.0 is negative')\n"
    assert first["gradient"] == second["gradient"] == 3
    assert (first["says"], second["says"]) == tuple(
        [f"{word} tensor([[1.]])\n", MISSES] for word in ("old", "new")
    )
    # The two streams are described alike, so in the second process they have swapped keys.
    assert (first["a"], second["b"]) == ([["told\n", ""], MISSES], [["", "told\n"], HITS])
    assert (first["b"], second["a"]) == ([["told\n"] * 2, MISSES], [["told\n"] * 2, HITS])


@pytest.mark.skipif(RELEASE >= (2, 16), reason="torch caches them itself")
def test_other_effects_stay_uncached(capsys):
    def is_cached(function):
        counters.clear()
        torch.compile(function, fullgraph=True)(torch.ones(2, 2))
        return not counters["inductor"]["fxgraph_cache_bypass"]

    def ours(x):
        rt.defer(print)("ours")
        rt.guard(x.sum() < 0, KeyError)
        return x.histc()

    with torch.library._scoped_library("other", "FRAGMENT") as library:
        library.define("effect(Tensor x) -> ()")
        library.impl("effect", lambda x: print("theirs"), "CompositeExplicitAutograd")
        torch.library.register_fake("other::effect", lambda x: None, lib=library)
        torch.library._register_effectful_op("other::effect", EffectType.ORDERED, lib=library)
        library.define("hidden(Tensor x) -> ()")
        library.impl("hidden", torch.ops.other.effect, "CompositeImplicitAutograd")

        assert is_cached(ours)
        assert not config.unsafe_marked_cacheable_functions
        assert not is_cached(lambda x: (torch.ops.other.effect(x), ours(x)))
        assert not is_cached(lambda x: (torch.ops.other.hidden(x), ours(x)))
    assert capsys.readouterr().out.split() == ["ours", "theirs", "ours", "theirs", "ours"]


def test_a_graph_from_another_process_says_what_it_lacks():
    with pytest.raises(RuntimeError, match="line1:0.*another process traced"):
        EFFECT(None, "line1:0", [], [], None)
