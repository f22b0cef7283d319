"""A wrapper may run the model under a context manager that has nothing to do on most calls."""

import contextlib

import pytest
from support.living import Counting, statuses
from support.programs import NEGATIVE, POSITIVE

import transpile

events = []


@contextlib.contextmanager
def optional(hooks=()):
    if not hooks:
        yield
        return
    events.append("set up")
    yield
    events.append("torn down")


@contextlib.contextmanager
def nested(inner):
    with inner:
        yield


@contextlib.contextmanager
def swallowing():
    try:
        yield
    except ValueError:
        return


@contextlib.contextmanager
def finishing():
    try:
        yield
    finally:
        events.append("finished")


MANAGERS = {
    "idle": (lambda: optional(), True),
    "around an idle one": (lambda: nested(optional()), True),
    "with work after it": (lambda: optional([1]), False),
    "except": (lambda: swallowing(), False),
    "finally": (lambda: finishing(), False),
    "around an except": (lambda: nested(swallowing()), False),
    "around suppress": (lambda: nested(contextlib.suppress(ValueError)), False),
}


@pytest.mark.parametrize("name", MANAGERS)
def test_a_check_and_a_message_are_deferred_only_past_an_idle_one(name, capsys, without_prologue):
    manager, is_idle = MANAGERS[name]

    def checked(h):
        print("peak", h.max())
        if h.sum() < 0:
            raise ValueError("negative")
        return h * 2

    def model(x):
        h = x.sin()
        with manager():
            h = checked(h)
        return h.cos()

    def outcome(function, x):
        events.clear()
        try:
            result = function(x).tolist()
        except ValueError as error:
            result = str(error)
        return result, list(events), capsys.readouterr().out

    compiled = transpile.compile(model, backend=(backend := Counting()))
    for x in (POSITIVE, NEGATIVE, POSITIVE):
        assert outcome(compiled, x) == outcome(model, x)
    assert (set(statuses(compiled)) == {"repaired"}) is is_idle
    assert not is_idle or (backend.compiled, backend.runs) == (1, 3)
