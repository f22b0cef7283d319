"""What `transpile.explain` finds, and that it leaves no trace."""

import itertools
import json
import logging
import random
import sys
import threading

import numpy
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import transpile
from transpile import runtime
from transpile.live import compiled as live

X = torch.ones(3)


def explained(model, *args, **options):
    report = transpile.explain.with_options(**options)(model, *args)
    (found,) = json.loads(report.to_json())["models"]
    return found


def statuses(found):
    return {part: check["status"] for part, check in found["checks"].items()}


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(3, 3), nn.Linear(3, 3)

    def forward(self, x):
        if (x > 9).any():
            raise ValueError("too large")
        print("saw", x * self.up.bias)
        h = self.up(x) if x.sum() > 0 else self.down(x)
        h = h * x.max().item()
        if h.mean() > 50:
            h = h[:2]
        return h + 1


def test_lists_each_break_with_its_verdict_and_arms():
    found = explained(Mixed(), X, more_inputs=[-X, X * 10])
    assert [(one["source"], one["kind"], one["status"]) for one in found["breaks"]] == [
        ("if (x > 9).any():", "branch", "repaired"),
        ('print("saw", x * self.up.bias)', "message", "repaired"),
        ("h = self.up(x) if x.sum() > 0 else self.down(x)", "branch", "repaired"),
        ("h = h * x.max().item()", "scalar", "repaired"),
        ("if h.mean() > 50:", "branch", "kept"),
    ]
    first, *_, kept = found["breaks"]
    assert __file__.endswith(first["file"]) and not first["installed"]
    assert first["line"] == Mixed.forward.__code__.co_firstlineno + 1
    assert "shape" in kept["reason"] and "torch.where" in kept["advice"]
    assert found["graphs"] == {"before": 6, "after": 2}
    assert set(statuses(found).values()) == {"matched"}
    assert found["checks"]["outputs"]["detail"] == "2 tensors, 1 exception"
    ternary = [(1, 1)] if sys.version_info >= (3, 11) else []
    assert [(one["true"], one["false"]) for one in found["branches"]] == [(1, 2), *ternary, (0, 2)]
    assert found["latency"] is None


class Passing(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.spare = (nn.Parameter(torch.ones(3)) for _ in range(2))
        self.total = nn.Buffer(torch.zeros(3))

    def forward(self, x):
        return x * self.scale, x


def zero_for_none(model, results):
    return results[0] + model.spare * 0, results[1]


def copy_for_alias(model, results):
    return results[0], results[1].clone()


def needless_history(model, results):
    return results[0], results[1].detach().requires_grad_()


def needless_write(model, results):
    model.total += 0
    return results


def replaced_buffer(model, results):
    model.total = model.total.clone()
    return results


def early_cache(model, results):
    model.table = X * 2
    return results


@pytest.mark.parametrize(
    ("change", "part", "detail"),
    [
        (zero_for_none, "gradients", "the gradient of model.spare is zero, not None"),
        (copy_for_alias, "outputs", "output[1] is a copy, not an alias"),
        (needless_history, "gradients", "output[1] needs a gradient"),
        (needless_write, "state", "model.total is written"),
        (replaced_buffer, "state", "model.total is replaced by a copy"),
        (early_cache, "state", "model.table is"),
    ],
)
def test_equal_values_are_not_enough(monkeypatch, change, part, detail):
    """The two compilers are stood in for, so that each has just the fault that it is given."""
    model = Passing()

    def checked(plain, repaired):
        monkeypatch.setattr(live, "watched", lambda *_, **__: plain)
        monkeypatch.setattr(live, "compile", lambda *_, **__: repaired)
        return explained(model, X)["checks"][part]

    def faulty(x):
        return change(model, model(x))

    for name in ("undo", "verdicts_of", "changes_of"):
        monkeypatch.setattr(live, name, lambda _: [])
    monkeypatch.setattr(live, "handlings_of", lambda _: {})
    check = checked(model, faulty)
    assert (check["status"], check["also_without_repairs"]) == ("differed", False)
    assert detail in check["detail"]
    check = checked(faulty, faulty)
    assert check["status"] == "matched" or check["also_without_repairs"]


@pytest.fixture
def swapped_arms(monkeypatch):
    real = runtime.where
    monkeypatch.setattr(runtime, "where", lambda test, a, b, *rest: real(test, b, a, *rest))


class Everything(nn.Module):
    def forward(self, x):
        y = x * 2 if x.sum() > 0 else x * 3
        self.last.copy_(y.detach())
        print(y.detach())
        return y


def test_every_check_fails_for_a_wrong_repair(swapped_arms):
    model = Everything()
    model.last = nn.Buffer(torch.zeros(3))
    checks = explained(model, X.clone().requires_grad_())["checks"]
    assert {(one["status"], one["also_without_repairs"]) for one in checks.values()} == {
        ("differed", False)
    }
    assert checks["outputs"]["detail"].startswith("output differs in 3 of 3 elements, by up to 1")
    assert checks["gradients"]["detail"].startswith("the gradient of args[0] differs")
    assert checks["state"]["detail"].startswith("model.last differs")
    assert "[3., 3., 3.]" in checks["messages"]["detail"]


def test_compares_the_gradients_of_a_step_that_runs_its_own_backward_pass():
    weight = torch.ones(3, requires_grad=True)

    def step(x):
        loss = (x * weight * (2 if torch.compiler.is_compiling() else 3)).sum()
        loss.backward()
        return loss

    assert explained(step, X)["checks"]["gradients"]["detail"].startswith("weight.grad differs")
    assert weight.grad is None


def test_what_torch_compile_changes_does_not_excuse_a_repair(swapped_arms):
    def both(x):
        return x + torch.compiler.is_compiling(), (x * 2 if x.sum() > 0 else x * 3)

    def only_torch(x):
        return x + torch.compiler.is_compiling()

    ours, theirs = (explained(model, X)["checks"]["outputs"] for model in (both, only_torch))
    assert ours["detail"].startswith("output[1] differs") and not ours["also_without_repairs"]
    assert theirs["status"] == "differed" and theirs["also_without_repairs"]


def test_state_that_cannot_be_set_back_is_no_fault():
    numbers = itertools.count()
    draw = torch.compiler.disable(lambda: torch.tensor(next(numbers)))
    check = explained(lambda x: x + draw(), X)["checks"]["outputs"]
    assert check["status"] == "skipped" and "two eager runs" in check["detail"]


class Restless(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.lazy = nn.BatchNorm1d(3), nn.LazyLinear(3)
        self.lock, self.history = threading.Lock(), []

    def forward(self, x, cache):
        x.add_(1)
        cache["seen"] = x
        self.history[:] = [x]
        logging.getLogger("restless").warning("called")
        h = nn.functional.dropout(self.lazy(self.norm(x)))
        return (h * 2 if h.sum() > 0 else h * 3), random.random()


def test_leaves_everything_as_it_was(capsys, caplog):
    def generators():
        return torch.get_rng_state().tolist(), random.getstate(), numpy.random.get_state()[2]

    model, x, cache = Restless(), torch.randn(4, 3), {}
    gradient = model.norm.weight.grad = torch.ones(3)
    pending = model.norm.weight.square().sum()
    before = x.tolist(), generators(), Restless.forward.__code__
    flags = torch._dynamo.config.get_config_copy()

    found = json.loads(transpile.explain(model, x, cache=cache).to_json())["models"][0]

    assert "repaired" in [one["status"] for one in found["breaks"]]
    assert (x.tolist(), generators(), Restless.forward.__code__) == before
    assert torch._dynamo.config.get_config_copy() == flags
    assert (cache, model.history, model.norm.num_batches_tracked) == ({}, [], 0)
    assert not model.norm.running_mean.any() and model.lazy.has_uninitialized_params()
    assert model.norm.weight.grad is gradient and model.norm.bias.grad is None
    assert capsys.readouterr() == ("", "") and "called" not in caplog.text
    pending.backward()
    assert gradient.tolist() == [3, 3, 3]
    assert model(x, cache)[0].shape == (4, 3)


def test_sees_through_a_model_that_is_already_repaired_and_times_it():
    def gate(x):
        return (x * 2 if x.sum() > 0 else x * 3) + 1

    compiled = transpile.compile(gate, backend="aot_eager")
    compiled(X)
    repaired = gate.__code__
    found = explained(compiled, X, latency=True, backend="eager")
    assert (found["name"], found["graphs"]) == ("gate", {"before": 2, "after": 1})
    for side in (found["latency"]["before"], found["latency"]["after"]):
        assert 0 < side["low_ms"] <= side["median_ms"] <= side["high_ms"]
    assert gate.__code__ is repaired
    transpile.undo(compiled)


def test_finds_the_breaks_that_an_earlier_one_hides_in_a_loop():
    def layers(x):
        for _ in range(2):
            x = x + 1 if x.sum() > 3 else x * 2
            x = x / x.min().item()
        return x

    found = explained(layers, X)
    assert [(one["kind"], one["status"]) for one in found["breaks"]] == [
        ("branch", "repaired"),
        ("scalar", "repaired"),
    ]
    assert found["graphs"] == {"before": 0, "after": 1}


class SetsUp(nn.Module):
    def __init__(self):
        super().__init__()
        self.lock, self.is_ready = threading.Lock(), False

    def forward(self, x):
        x = x + 1
        if not self.is_ready:
            with self.lock:
                self.is_ready = True
        return x * 2


def test_set_up_counts_as_a_break_of_the_first_call_only():
    found = explained(SetsUp(), X, more_inputs=[-X])
    assert [(one["source"], one["status"]) for one in found["breaks"]] == [
        ("with self.lock:", "vanished")
    ]
    assert found["graphs"]["after"] == 1


def test_what_dynamo_notes_on_a_function_is_not_the_state_of_the_model():
    def saving(x):
        return checkpoint(torch.sin, x, use_reentrant=True)

    found = statuses(explained(saving, X.clone().requires_grad_()))
    assert (found["gradients"], found["state"]) == ("matched", "matched")


def test_names_a_file_of_an_installed_package_from_its_root():
    breaks = explained(nn.GaussianNLLLoss(), X, X, X)["breaks"]
    (found,) = (one for one in breaks if one["file"] == "torch/nn/functional.py")
    assert (found["installed"], found["status"]) == (True, "repaired")


@pytest.mark.parametrize(
    ("model", "options", "error", "message"),
    [
        (3, {}, TypeError, "a module or a function is needed, not int"),
        (nn.Linear(2, 2), {}, RuntimeError, "cannot be multiplied"),
        (abs, {"latancy": True}, TypeError, "unknown option 'latancy'"),
        (abs, {"more_inputs": X}, TypeError, "one entry for each call"),
        (abs, {"backend": "none"}, ValueError, "unknown backend 'none'"),
    ],
)
def test_bad_input_names_its_cause(model, options, error, message):
    with pytest.raises(error, match=message):
        explained(model, X, **options)
