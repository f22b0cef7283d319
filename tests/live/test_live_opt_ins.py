"""An opt-in rule is for the compiled object that names it, and for no other caller."""

import logging
import threading

import pytest
import torch
from support.living import Counting
from support.programs import POSITIVE
from torch import nn

import transpile

logger = logging.getLogger("model")


def logs(x):
    logger.warning("here")
    return x + 1


class Inner(nn.Module):
    def forward(self, x):
        logger.warning("here")
        return x + 1


class Broken(nn.Module):
    """Its frames are compiled one by one, on code objects that all of its callers share."""

    def __init__(self):
        super().__init__()
        self.inner = Inner()

    def forward(self, x):
        torch._dynamo.graph_break()
        return self.inner(x * 2)


def counting_closure():
    calls = 0

    def step(x):
        nonlocal calls
        logger.warning("here")
        calls = 1
        return x + calls

    return step


@pytest.mark.parametrize("make", [lambda: logs, Broken, counting_closure])
def test_other_callers_keep_their_messages(make, caplog):
    def messages(call):
        caplog.clear()
        call(POSITIVE)
        return caplog.messages.count("here")

    backend = Counting()
    quiet = transpile.compile(make(), backend=backend, enable=["drop-log"])
    assert [messages(quiet) for _ in range(3)][-1] == 0
    others = [compile(make(), backend=backend) for compile in (torch.compile, transpile.compile)]
    assert [messages(call) for call in (*others, make(), quiet)] == [1, 1, 1, 0]


def test_another_thread_keeps_its_messages_meanwhile(caplog):
    def backend(graph, inputs):
        def run(*args):
            if "sin" in graph.code:
                thread = threading.Thread(target=torch.compile(logs, backend="eager"), args=args)
                thread.start()
                thread.join()
            return graph(*args)

        return run

    transpile.compile(lambda x: logs(x).sin(), backend=backend, enable=["drop-log"])(POSITIVE)
    assert caplog.messages.count("here") == 1


def checks(x):
    if x.sum() > 0:
        raise ValueError("positive")
    return x + 1


def test_other_callers_keep_their_exceptions():
    with pytest.raises(RuntimeError):
        transpile.compile(checks, backend="eager", enable=["device-assert"])(POSITIVE)
    with pytest.raises(ValueError, match="positive"):
        torch.compile(checks, backend="eager")(POSITIVE)
