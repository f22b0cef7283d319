"""Messages keep their text, their order and their place of origin."""

import contextlib
import datetime
import functools
import io
import logging
import sys
import warnings

import pytest
import torch
from support.programs import BOTH_SIGNS, POSITIVE, assert_kept, assert_one_graph, compare
from support.programs import rewritten as new
from torch import nn

logger = logging.getLogger("model")
adapter = logging.LoggerAdapter(logger, {})


def deprecated(x):
    warnings.warn("model: from the caller", stacklevel=2)
    logger.warning("from the caller", stacklevel=2)
    return x.sin()


def origins(x):
    logger.info("at the top")
    if x.sum() > 0:
        adapter.warning("in an arm")
        if x.max() > 4:
            logger.error("in an inner arm, %s", x.max())
            x = deprecated(x)
    return x * 2


def calls_origins(x):
    return origins(x) + (deprecated(x) if x.sum() < 0 else x)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_function_line_and_stacklevel(backend):
    assert_one_graph(calls_origins, BOTH_SIGNS, backend=backend)


class Old(nn.Module):
    def forward(self, x):
        for level in (2, 4):
            warnings.warn("model: old", stacklevel=level)
            logger.warning("old", stacklevel=level)
        return x * 2


class CallsOld(nn.Module):
    def __init__(self):
        super().__init__()
        self.plain, self.hooked, self.chain = Old(), Old(), nn.Sequential(Old())
        self.hooked.register_forward_hook(lambda *_: None)

    def directly(self, x):
        return self.plain.forward(x)

    def forward(self, x):
        return self.plain(x) + self.hooked(x) + self.chain(x) + (lambda: self.directly(x))()


def test_stacklevel_counts_the_frames_of_a_module_call():
    assert_one_graph(CallsOld, [(POSITIVE,)])


def shows_gradient_notes(x, weight):
    h = x.sin() * weight
    print(x, weight, h, h.detach())
    print(h.sum(), f"{h[:2]} {h.mean():.1f}")
    with torch.no_grad():
        print(h + 1, h)
    return h


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_tensor_shows_its_grad_fn(backend, capsys):
    torch._dynamo.reset()
    compiled = torch.compile(new(shows_gradient_notes), backend=backend, fullgraph=True)
    leaf = POSITIVE.clone().requires_grad_()
    for x in (leaf * 2, leaf.exp(), leaf):
        shows_gradient_notes(x, leaf + 1)
        expected = capsys.readouterr().out
        compiled(x, leaf + 1)
        assert capsys.readouterr().out == expected


def before_writes(x):
    h, sizes = x * 2, [1]
    print("before", h, sizes, {"x": x}, f"{h.sum():.1f}")
    h.add_(100)
    x.add_(1)
    sizes.append(2)
    print("after", h, sizes, x, end=".\n")
    return h


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_values_are_those_at_the_call(backend):
    assert_one_graph(before_writes, BOTH_SIGNS, backend=backend)


class ShowsPendingState(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.last = nn.Parameter(torch.ones(2)), torch.zeros(3)

    def describe(self):
        return "a layer"

    def forward(self, x):
        self.last = x + 1
        text = f"formatted earlier: {x}"
        print(text, self.weight, f"{self.last.tolist()} {[round(v) for v in x.tolist()]}")
        print(f"{self.describe()} of {len(x)}", file=sys.stderr)
        return x * 2


def test_state_is_that_at_the_call():
    compiled = assert_one_graph(ShowsPendingState, BOTH_SIGNS)
    assert len(compiled.graphs) == 1


def shows_numbers(x, step, rate):
    print("step", step, rate)
    logger.info(f"step {step:03d} at {rate:.2f}")
    return x.sin()


def shows_text(x, name):
    print(name)
    return x.sin()


def test_changing_numbers_do_not_compile_again():
    calls = [(POSITIVE, step, step / 7) for step in range(2, 9)]
    assert len(assert_one_graph(shows_numbers, calls).graphs) == 2


def test_changing_text_gets_its_break_back():
    compiled = assert_kept(shows_text, [(POSITIVE, f"run {n}") for n in range(12)], "changes")
    assert len(compiled.graphs) <= 4


class Named(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.logger = logging.getLogger(name)

    def forward(self, x):
        self.logger.warning("here")
        return x.sin()


def test_each_instance_uses_its_own_logger(caplog):
    torch._dynamo.reset()
    for name in ("model.a", "model.b", "model.a"):
        torch.compile(new(Named)(name), backend="aot_eager", fullgraph=True)(POSITIVE)
    names = [record.name for record in caplog.records if record.getMessage() == "here"]
    assert names == ["model.a", "model.b", "model.a"]


class OnceLogger(logging.Logger):
    @functools.cache  # noqa: B019
    def warning_once(self, message):
        self.warning(message)


def warns_once(x, logger):
    logger.warning_once("only once")
    return x.sin()


def test_warning_once():
    once, stream = OnceLogger("once"), io.StringIO()
    once.addHandler(logging.StreamHandler(stream))
    torch._dynamo.reset()
    compiled = torch.compile(new(warns_once), backend="aot_eager", fullgraph=True)
    for _ in range(3):
        compiled(POSITIVE, once)
    assert stream.getvalue() == "only once\n"


class Recorder:
    def __init__(self):
        self.lines = []

    def info(self, text):
        self.lines.append(text)


class OwnRecorder(nn.Module):
    def __init__(self):
        super().__init__()
        self.log = Recorder()

    def forward(self, x):
        self.log.info(f"{len(x)} items")
        return x * len(self.log.lines)


def test_something_that_only_looks_like_a_logger_is_traced_as_before():
    assert compare(OwnRecorder, new(OwnRecorder), BOTH_SIGNS).breaks == 0


def silenced(x):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return deprecated(x)


def redirected(x, stream):
    with contextlib.redirect_stdout(stream):
        return shows_text(x, "redirected")


def shows_history(x):
    h = x.sin()
    print(f"{h.requires_grad} {h.sum().item():.1f}")
    return h


def test_context_managers_still_apply():
    compare(silenced, new(silenced), BOTH_SIGNS, places=False)
    stream = io.StringIO()
    torch.compile(new(redirected), backend="aot_eager")(POSITIVE, stream)
    assert stream.getvalue() == "redirected\n"


def test_what_a_copy_would_lose_is_refused():
    assert_kept(shows_history, [(POSITIVE.clone().requires_grad_(),)], "another graph break")


def test_messages_that_the_user_told_dynamo_to_drop_are_dropped(caplog):
    torch._dynamo.reset()
    with torch._dynamo.config.patch(ignore_logging_functions={logging.Logger.warning}):
        torch.compile(new(Named)("model"), backend="aot_eager", fullgraph=True)(POSITIVE)
    assert "here" not in caplog.messages


def under_switches(x):
    with torch.no_grad(), torch.autocast("cpu"):
        print(f"{torch.is_grad_enabled()} {(x[None] @ torch.eye(3) / 7).tolist()}")
    return x.sin()


def test_late_arguments_see_the_switches_of_their_site():
    assert_one_graph(under_switches, BOTH_SIGNS)


def test_huge_integer():
    calls = [(POSITIVE, step, 0.5) for step in (2, 3, 2**70)]
    assert_kept(shows_numbers, calls, "64 bits")


def prints_a_date(x):
    y = x * 2
    print(f"{datetime.date(2020, 1, 1):%Y} {y.sum().item()}")
    return y + 1


def test_a_message_may_call_c_code_that_imports():
    assert_one_graph(prints_a_date, BOTH_SIGNS)
