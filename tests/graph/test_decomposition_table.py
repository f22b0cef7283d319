"""The table behaves as a plain dict does, and its rules reach the graph."""

import copy
import random

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

from transpile.graph import DecompositionTable
from transpile.graph.decompositions.table import as_table

aten = torch.ops.aten
SILU, GELU = [aten.silu.default, aten.silu.out], [aten.gelu.default, aten.gelu.out]
KEYS = {
    **{op: [op] for op in (*SILU, *GELU, aten.linear.default, aten.tanh.default)},
    "aten.silu.default": SILU[:1],
    "aten::gelu.out": GELU[1:],
    "aten.silu": SILU,
    aten.gelu: GELU,
}
RULES = [lambda x, n=n: x + n for n in range(3)]


def assert_agrees(table, model):
    assert len(table) == len(model) and bool(table) == bool(model)
    assert list(table) == list(table.keys()) == list(model)
    assert list(table.values()) == list(model.values())
    assert table == model == dict(table.items()) == table.materialize()
    for key, overloads in KEYS.items():
        rules = {model[op] for op in overloads if op in model}
        assert (key in table) == bool(rules)
        if len(rules) > 1:
            pytest.raises(ValueError, table.get, key)
        elif rules:
            assert table[key] is table.get(key) is rules.pop()
        else:
            assert table.get(key, 7) == 7
            pytest.raises(KeyError, table.__getitem__, key)


def step(rng, table, model):
    key, rule = rng.choice(list(KEYS)), rng.choice(RULES)
    present = [op for op in KEYS[key] if op in model]
    rules = {model[op] for op in present}
    action = rng.choice(["set", "register", "update", "default", "del", "pop", "last", "bad"])
    if action == "set":
        table[key] = rule
    elif action == "register":
        assert table.register(key)(rule) is rule
    elif action == "update":
        table.update(rng.choice([{key: rule}, [(key, rule)]]))
    elif action == "bad":
        bad = rng.choice([("aten.absent", rule), (key, None), (3, rule)])
        pytest.raises((TypeError, ValueError), table.update, [(key, rule), bad])
        return
    elif action == "last":
        assert not model or table.popitem() == model.popitem()
        return
    elif len(rules) > 1 and action != "del":
        pytest.raises(ValueError, table.pop if action == "pop" else table.setdefault, key, rule)
        return
    elif action == "default":
        assert table.setdefault(key, rule) is (rules.pop() if present else rule)
        if present:
            return
    else:
        if not present:
            pytest.raises(KeyError, table.pop if action == "pop" else table.__delitem__, key)
        elif action == "pop":
            assert table.pop(key) is rules.pop()
        else:
            del table[key]
        for op in present:
            del model[op]
        return
    model.update(dict.fromkeys(KEYS[key], rule))


@pytest.mark.parametrize(("preset", "seeds"), [("none", 30), ("core", 2), ("lowering", 1)])
def test_every_read_agrees_with_a_dict(preset, seeds):
    for seed in range(seeds):
        rng, table = random.Random(seed), DecompositionTable(preset)
        model = {op: table[op] for op in table}
        for _ in range(4):
            earlier = rng.choice([DecompositionTable.copy, copy.copy])(table), dict(model)
            for _ in range(15):
                step(rng, table, model)
                assert_agrees(table, model)
            assert_agrees(*earlier)
        table.clear()
        assert_agrees(table, {})


def test_presets():
    core = DecompositionTable("core")
    assert not DecompositionTable()
    assert set(core) == set(torch.export.default_decompositions().keys())
    assert set(DecompositionTable("lowering")) - set(core) > {aten.native_layer_norm.default}
    del core["aten.silu"]
    assert "aten.silu" in DecompositionTable("core")


@pytest.mark.parametrize(
    ("attempt", "error", "message"),
    [
        (lambda t: DecompositionTable("full"), ValueError, "choose from none, core, lowering"),
        (lambda t: DecompositionTable({}), TypeError, "pass it to `update`"),
        (lambda t: t.register("aten.gellu"), ValueError, "unknown operator 'aten.gellu'"),
        (lambda t: t.pop("aten.gellu", None), ValueError, "unknown operator"),
        (lambda t: t.register("gelu"), ValueError, "write 'aten.gelu'"),
        (lambda t: t.register("aten.gelu.Tensor"), ValueError, "are aten.gelu.default"),
        (lambda t: t.register("load_library.x"), ValueError, "unknown operator"),
        (lambda t: t.register(torch.tanh), TypeError, "expected an operator"),
        (lambda t: t.register("aten.gelu", None), TypeError, "remove its entry"),
        (lambda t: as_table("core"), TypeError, r"DecompositionTable\('core'\)"),
    ],
)
def test_bad_input(attempt, error, message):
    table = DecompositionTable()
    with pytest.raises(error, match=message):
        attempt(table)
    assert not table


def test_a_plain_mapping_is_a_table():
    table = as_table({"aten.silu": RULES[0]})
    assert table == dict.fromkeys(SILU, RULES[0])
    assert as_table(table.materialize())[SILU[0]] is RULES[0]


@pytest.fixture(scope="module")
def program():
    return torch.export.export(nn.Sequential(nn.Linear(3, 3), nn.SiLU()), (torch.ones(2, 3),))


def operators(graph):
    return [node.target.__name__.split(".")[0] for node in graph.nodes if callable(node.target)]


def decomposed(program, table):
    return operators(program.run_decompositions(table.materialize()).graph)


def test_what_is_removed_stays_whole(program):
    table = DecompositionTable("core")
    assert decomposed(program, table) == ["permute", "addmm", "sigmoid", "mul"]
    rule = table.pop("aten.linear")
    assert decomposed(program, table) == ["linear", "sigmoid", "mul"]
    table["aten.linear.default"] = rule
    del table[aten.silu]
    assert decomposed(program, table) == ["permute", "addmm", "silu"]


def test_rules_apply_and_may_decline(program):
    table = DecompositionTable()
    table["aten.linear"] = lambda x, w, b=None: (x[:, None] * w).sum(-1) + b
    table["aten.silu"] = lambda x: NotImplemented
    assert decomposed(program, table) == ["unsqueeze", "mul", "sum", "add", "silu"]
    table["aten.linear"] = lambda *args: NotImplemented
    assert decomposed(program, table) == ["linear", "silu"]


def test_a_cycle_is_named(program):
    table = DecompositionTable("core")
    table["aten.sigmoid"] = lambda x: aten.silu(x) / x
    with pytest.raises(RecursionError, match="silu.default -> aten.sigmoid.default -> aten.silu"):
        decomposed(program, table)
    table = as_table({"aten.linear": lambda *args: aten.linear(*args)})
    with pytest.raises(RecursionError, match="aten.linear.default -> aten.linear.default"):
        decomposed(program, table)


def test_recursion_is_a_cycle_only_if_it_does_not_end():
    def traced(rule):
        rules = as_table({"aten.tanh": rule}).materialize()
        return make_fx(torch.tanh, decomposition_table=rules)(torch.ones(1, 1, 2)).graph

    with pytest.raises(RecursionError, match="aten.tanh.default -> aten.tanh.default"):
        traced(lambda x: x[None].tanh()[0])
    graph = traced(lambda x: x[0].tanh()[None] if x.dim() > 1 else NotImplemented)
    assert operators(graph) == ["select", "select", "tanh", "unsqueeze", "unsqueeze"]
