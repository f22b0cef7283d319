"""State that the program would drop is an error at its line, and the model is left as it was."""

import array
import collections
import functools
import random
import sys

import numpy
import pytest
import torch
from support.exports import Calling, assert_right, both_modes, built, exported, marked_line
from support.programs import POSITIVE, load
from support.torch_releases import fails_before
from torch import nn

import transpile

CALLS, TOTAL = 0, torch.zeros(3)
elsewhere = load("counted_elsewhere", "calls = 0")


class Slotted:
    __slots__ = ("calls",)


class Stateful(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step, self.calls, self.seen, self.cache = step, 0, [], {}
        self.total, self.array, self.steps = torch.zeros(3), numpy.zeros(1), iter([1, 2, 3])
        self.slotted = Slotted()
        self.slotted.calls = 0
        self.register_buffer("mean", torch.zeros(3))
        self.first_mean = self.mean

    def forward(self, x):
        self.step(self, x)
        return x * self.mean

    def summary(self):
        tensors = [t.tolist() for t in (self.total, self.array, self.mean, TOTAL)]
        held = self.calls, self.seen[:], dict(self.cache), self.slotted.calls, CALLS
        places = id(self.seen), id(self.mean), self.steps.__length_hint__()
        return tensors, held, places, elsewhere.calls, list(vars(self)), random.getstate()


def counts(self, x):
    self.calls += 1  # here


def counts_in_an_arm(self, x):
    if x.sum() > 0:  # here
        self.calls += 1


def appends(self, x):
    self.seen.append(x)  # here


def fills_a_cache(self, x):
    if 3 not in self.cache:
        self.cache[3] = torch.arange(3)  # here


def counts_globally(self, x):
    global CALLS
    CALLS += 1  # here


def counts_in_another_module(self, x):
    elsewhere.calls += 1  # here


def replaces_a_shared_buffer(self, x):
    self.mean = self.mean + x  # here


def writes_an_attribute(self, x):
    self.total.add_(1)  # here


def sets_data(self, x):
    self.mean.data = self.mean + x  # here


def writes_a_global(self, x):
    TOTAL.add_(1)  # here


def counts_in_a_slot(self, x):
    self.slotted.calls += 1  # here


def writes_an_array(self, x):
    self.array[0] += 1  # here


def advances_an_iterator(self, x):
    next(self.steps)  # here


def draws_in_python(self, x):
    random.random()  # here


def assert_refused(step, name, strict):
    model = Stateful(step)
    before = model.summary()
    with pytest.raises(RuntimeError) as raised:
        transpile.export(model, (POSITIVE,), strict=strict)
    assert marked_line(step) in str(raised.value)
    assert name in str(raised.value).partition("\n")[0]
    assert model.summary() == before
    return str(raised.value)


@both_modes
@pytest.mark.parametrize(
    ("step", "name"),
    [
        (counts, "`self.calls`"),
        (counts_in_an_arm, "`calls`"),
        (appends, "`self.seen`"),
        (fills_a_cache, "`self.cache[3]`"),
        (counts_globally, "`CALLS`"),
        (counts_in_another_module, "elsewhere.calls`"),
        (replaces_a_shared_buffer, "`self.mean`"),
        (writes_an_attribute, "`self.total` in place"),
        (sets_data, "`.data`"),
    ],
)
def test_dropped_state(step, name, strict):
    assert "What to do: keep the state in a buffer" in assert_refused(step, name, strict)


@pytest.mark.parametrize(
    ("step", "name"),
    [
        (writes_a_global, "not a buffer"),
        (counts_in_a_slot, "`self.slotted.calls`"),
        (writes_an_array, "`self.array`"),
        (advances_an_iterator, "`self.steps`"),
        (draws_in_python, "repeat one draw"),
    ],
)
def test_state_that_non_strict_export_changes_for_real(step, name):
    assert_refused(step, name, strict=False)


def rotates(held):
    held.move_to_end(next(iter(held)))


def reinserts(held):
    first = next(iter(held))
    held[first] = held.pop(first)


def increments(held):
    held[0] += 1


def negates(held):
    held[0] = -held[0]


def sets_a_gradient(held):
    held.grad = torch.ones(1)


@pytest.mark.parametrize(
    ("held", "change"),
    [
        (collections.OrderedDict(a=1, b=2), rotates),
        ({"a": 1, "b": 2}, reinserts),
        (bytearray(1), increments),
        (array.array("i", [0]), increments),
        (numpy.array([0, [1]], dtype=object), increments),
        ([0.0], negates),
        (nn.Parameter(torch.ones(1)), sets_a_gradient),
    ],
)
def test_state_in_other_containers(held, change):
    model = Stateful(lambda self, x: change(self.held))
    model.held, before = held, repr(held)
    with pytest.raises(RuntimeError, match="the model changes `self.held"):
        transpile.export(model, (POSITIVE,))
    assert (repr(held), getattr(held, "grad", None)) == (before, None)


class CountingCalls(nn.Identity):
    calls = 0

    def __call__(self, x):
        self.calls += 1  # here
        return x * self.calls


@both_modes
def test_state_in_a_call_method(strict):
    call = CountingCalls.__call__
    with pytest.raises(RuntimeError, match="`self.calls`") as raised:
        exported(CountingCalls, strict)
    assert marked_line(CountingCalls) in str(raised.value)
    assert CountingCalls.__call__ is call


class Restoring(nn.Module):
    def __init__(self):
        super().__init__()
        self.depth, self.lstm = 0, nn.LSTM(3, 3)

    def forward(self, x):
        self.depth += 1
        offset = torch.tensor([1.0, 2.0, 3.0]).add_(x)
        y = self.lstm(offset[None])[0] * self.depth
        self.depth -= 1
        return y


@both_modes
def test_what_is_no_state(strict):
    assert_right(Restoring, strict)


@functools.lru_cache
def positions(count):
    return torch.arange(count)


def noisy(x):
    y = x * positions(3) + torch.rand(3)
    return y if x.sum() > 0 else -y


def test_export_leaves_no_trace():
    model, code, tracer = built(noisy), noisy.__code__, sys.gettrace()
    state = torch.get_rng_state()
    transpile.export(model, (POSITIVE,))
    assert torch.equal(torch.get_rng_state(), state)
    assert (noisy.__code__, sys.gettrace()) == (code, tracer)
    assert not (model._forward_hooks or model._forward_pre_hooks)
    assert type(positions(3)) is torch.Tensor


def test_a_lazy_module_is_not_initialised():
    model = nn.LazyLinear(3)
    with pytest.raises(RuntimeError, match="`weight` is not initialised"):
        transpile.export(model, (POSITIVE,), strict=True)
    assert model.has_uninitialized_params()


@both_modes
@pytest.mark.parametrize("compile", [torch.compile, transpile.compile])
def test_a_compiled_model_is_exported_as_written(compile, strict):
    model = compile(Calling(lambda x: x * 2 if x.sum() > 0 else x))
    module = transpile.export(model, (POSITIVE,), strict=strict).module()
    assert [module(x).tolist() for x in (POSITIVE, -POSITIVE)] == [[2, 4, 6], [-1, -2, -3]]


def test_bad_arguments():
    model = nn.Identity()
    with pytest.raises(ValueError, match="instance of `torch.nn.Module`"):
        transpile.export(noisy, (POSITIVE,))
    with pytest.raises(RuntimeError, match="tuple"):
        transpile.export(model, POSITIVE)
    with pytest.raises(TypeError, match="fullgraph"):
        transpile.export(model, (POSITIVE,), fullgraph=True)
    with pytest.raises(ZeroDivisionError):
        exported(lambda x: x * (1 / 0))


class Three(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("held", torch.ones(3))

    def forward(self, a, b, *, c):
        return a + 10 * b + 100 * c + 1000 * self.held


@both_modes
def test_an_example_that_is_given_twice_is_two_arguments(strict):
    model, one = Three(), torch.ones(3)
    program = transpile.export(model, (POSITIVE, POSITIVE), {"c": model.held}, strict=strict)
    assert program.module()(one * 2, one * 3, c=one * 4).tolist() == [1432] * 3


def test_an_example_that_is_also_a_global():
    module = transpile.export(Calling(lambda x: x + POSITIVE), (POSITIVE,), strict=True).module()
    assert module(POSITIVE * 10).tolist() == [11, 22, 33]


def test_a_repeated_example_keeps_its_dynamic_shape():
    shapes, x = torch.export.ShapesCollection(), torch.ones(4, 3)
    shapes[x] = {0: torch.export.Dim("rows")}
    module = transpile.export(Three(), (x, x), {"c": x}, dynamic_shapes=shapes).module()
    assert module(x[:2] * 2, x[:2] * 3, c=x[:2] * 4).tolist() == [[1432] * 3] * 2


class Drawing(nn.Module):
    def __init__(self, prepare):
        super().__init__()
        self.prepare, self.generator = prepare, torch.Generator().manual_seed(1)

    def forward(self, x):
        return x + torch.rand(3, generator=self.prepare(self.generator))


def seeds_the_default(own):
    torch.manual_seed(1)


passes_a_generator = fails_before((2, 13), "export cannot record a generator")


@pytest.mark.parametrize(
    "prepare",
    [
        seeds_the_default,
        pytest.param(lambda own: own.manual_seed(1), marks=passes_a_generator),
        pytest.param(lambda _: torch.Generator().manual_seed(1), marks=passes_a_generator),
    ],
)
def test_seeding_in_the_model(prepare):
    model = Drawing(prepare)
    before = model.generator.get_state()
    with pytest.raises(RuntimeError, match="the model changes the seed of .* outside the model"):
        transpile.export(model, (POSITIVE,))
    assert torch.equal(model.generator.get_state(), before)


@passes_a_generator
def test_seeding_the_default_generator_directly():
    model = Drawing(lambda _: torch.default_generator.manual_seed(1))
    torch.manual_seed(1)
    before = torch.get_rng_state()
    with pytest.raises(RuntimeError, match="changes the seed of `torch.default_generator`"):
        transpile.export(model, (POSITIVE,))
    assert torch.equal(torch.get_rng_state(), before)


def test_the_model_reads_the_real_seed():
    class Reading(nn.Module):
        def forward(self, x):
            return x + torch.initial_seed()

    torch.manual_seed(5)
    assert torch.equal(transpile.export(Reading(), (POSITIVE,)).module()(POSITIVE), POSITIVE + 5)


@passes_a_generator
def test_a_generator_of_the_model_runs_on():
    module, twin = transpile.export(Drawing(lambda own: own), (POSITIVE,)).module(), Drawing(None)
    for _ in range(2):
        assert torch.equal(module(POSITIVE), POSITIVE + torch.rand(3, generator=twin.generator))
    transpile.export(Drawing(lambda _: torch.default_generator), (POSITIVE,))


def test_a_refused_export_leaves_no_hook_on_other_modules():
    with pytest.raises(RuntimeError):
        transpile.export(Stateful(counts), (POSITIVE,))
    assert not nn.modules.module._global_buffer_registration_hooks
