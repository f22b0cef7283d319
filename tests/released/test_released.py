"""Files that a release rewrote are in people's repositories, and must go on running.

Each folder holds programs beside what one release made of them, `first/` at commit cb5722a. They
are never to be edited or formatted, hence the suffix. A later release that writes a new runtime
function or keyword adds a folder.
"""

import functools
import inspect
import re
import sys
from pathlib import Path

import pytest
from support import programs
from support.programs import compare, load

from transpile import runtime
from transpile.runtime import _traced

sys.modules.setdefault("programs", programs)  # The name under which `first/` imports it.
FILES = sorted(Path(__file__).parent.glob("*/*.rewritten.txt"))


@functools.cache
def modules(rewritten):
    original = rewritten.with_name(rewritten.name.replace("rewritten", "original"))
    return [
        load(re.sub(r"\W", "_", label(path)), compile(path.read_text(), path, "exec"))
        for path in (original, rewritten)
    ]


def label(case):
    return f"{case.parent.name}/{case.stem}" if isinstance(case, Path) else None


def programs_of(path):
    return [program.__name__ for program in modules(path)[0].CALLS]


def case(path, name):
    old, new = modules(path)
    return getattr(old, name), getattr(new, name), old.CALLS[getattr(old, name)]


def test_the_files_use_every_function_and_keyword():
    text = "".join(path.read_text() for path in FILES)
    assert set(re.findall(r"\b_rt\.(\w+)", text)) == set(runtime.__all__)
    for name in runtime.__all__:
        for parameter in inspect.signature(getattr(runtime, name)).parameters.values():
            assert parameter.kind is not parameter.KEYWORD_ONLY or f" {parameter.name}=" in text


@pytest.mark.parametrize(
    "path, name", [(path, name) for path in FILES for name in programs_of(path)], ids=label
)
def test_it_is_still_one_graph(path, name):
    at_its_cost = getattr(modules(path)[0], "when_compiled", dict)
    compiled = compare(
        *case(path, name),
        places=False,
        when_compiled=at_its_cost,
        zeros_for_none=path.name.startswith("dense-experts"),
    )
    assert (compiled.refusals, compiled.breaks, compiled.most_graphs_in_a_call) == ([], 0, 1)


@pytest.mark.parametrize("path", FILES, ids=label)
def test_on_an_unsupported_torch_it_runs_as_the_original(path, monkeypatch):
    monkeypatch.setattr(_traced, "IS_SUPPORTED", False)
    assert compare(*case(path, programs_of(path)[0]), backend="eager", places=False).breaks
