"""`transpile.patch_torch` with the real torch. tests/hook/test_children.py has other processes."""

import functools
import inspect

import pytest
import torch
from support.living import Counting
from support.programs import NEGATIVE, POSITIVE
from torch import nn
from torch.nn.attention.flex_attention import flex_attention

import transpile
from transpile.live import compiled as live

ORIGINAL = torch.compile


class Net(nn.Module):
    def forward(self, x):
        h = x.sin()
        if h.sum() > 0:
            h = h * 2
        return h.tanh()


def in_place(**options):
    (model := Net()).compile(**options)
    return model


FORMS = {
    "call": lambda **options: torch.compile(Net(), **options),
    "keyword": lambda **options: torch.compile(model=Net(), **options),
    "decorator": lambda **options: torch.compile(**options)(Net().forward),
    "torch.compiler": lambda **options: torch.compiler.compile(Net(), **options),
    "Module.compile": in_place,
}


def graphs_of(make):
    compiled = make(backend=(backend := Counting()))
    try:
        for x in (POSITIVE, NEGATIVE):
            torch.testing.assert_close(compiled(x), Net()(x))
        return backend.runs_in(compiled, POSITIVE)
    finally:
        if live._find_driver(compiled):
            transpile.undo(compiled)


@pytest.fixture(params=["patch_torch", "assignment"])
def patched(request, monkeypatch):
    if request.param == "assignment":
        monkeypatch.setattr(torch, "compile", live.compile)
        yield
    else:
        with transpile.patch_torch():
            yield


@pytest.mark.parametrize("form", FORMS)
def test_each_form_is_repaired(form, patched):
    assert graphs_of(FORMS[form]) == 1


def test_the_last_handle_restores_torch():
    first, second = transpile.patch_torch(), transpile.patch_torch()
    kept = torch.compile
    assert inspect.signature(kept) == inspect.signature(ORIGINAL)
    first.uninstall()
    assert torch.compile is kept
    second.uninstall()
    assert torch.compile is ORIGINAL
    assert graphs_of(functools.partial(kept, Net())) == 2


def test_another_wrapper_may_lie_on_top(monkeypatch):
    with transpile.patch_torch(), monkeypatch.context() as patch:
        ours = torch.compile
        patch.setattr(torch, "compile", lambda *args, **options: ours(*args, **options))
        assert graphs_of(FORMS["call"]) == 1


def test_a_replacement_that_has_lost_the_original_gets_a_clear_error(monkeypatch):
    def replacement(*args, **options):
        return live.compile(*args, **options)

    monkeypatch.setattr(torch, "compile", replacement)
    assert graphs_of(FORMS["call"]) == 1
    monkeypatch.setattr("transpile.live.torchs_compile._AT_IMPORT", replacement)
    with pytest.raises(RuntimeError, match=r"Call transpile.patch_torch\(\) instead"):
        torch.compile(Net())


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_what_torch_compiles_for_itself_is_left_to_it(patched, monkeypatch):
    monkeypatch.setattr(live, "Driver", None)
    assert torch.cond(POSITIVE.sum() > 0, torch.sin, torch.cos, (POSITIVE,)).equal(POSITIVE.sin())
    q = torch.rand(1, 1, 4, 16)
    attention = nn.functional.scaled_dot_product_attention(q, q, q)
    torch.testing.assert_close(flex_attention(q, q, q), attention)


def test_compiled_code_may_itself_compile(patched):
    def outer(x):
        return torch.compile(lambda y: y.cos(), backend="eager")(x.sin()) + 1

    compiled = torch.compile(outer, backend="eager")
    for _ in range(3):
        torch.testing.assert_close(compiled(POSITIVE), POSITIVE.sin().cos() + 1)


def test_opt_in_rules_are_passed_on(capsys):
    def talk(x):
        print("seen", x.sum())
        return x + 1

    with transpile.patch_torch(enable=["drop-log"]):
        torch.compile(talk, backend="eager")(POSITIVE)
    assert not capsys.readouterr().out
    with pytest.raises(ValueError, match="absent"):
        transpile.patch_torch(enable=["absent"])


def test_a_call_inside_a_trace_is_no_graph_break():
    def nested(x):
        return torch.compile(torch.sin)(x) + torch.compile(dynamic=True)(torch.cos)(x)

    with transpile.patch_torch():
        result = torch.compile(nested, backend="eager", fullgraph=True)(POSITIVE)
    torch.testing.assert_close(result, POSITIVE.sin() + POSITIVE.cos())
