"""A prologue waits for the device once, however many reads it has."""

import contextlib
from unittest import mock

import pytest
import torch
from fake_device import simulate
from torch._subclasses.fake_tensor import unset_fake_temporarily
from wait_counting import WaitCountingMode

from transpile import runtime as rt
from transpile.runtime._prologue import program as prologue


@pytest.fixture(autouse=True)
def _reads_while_tracing(monkeypatch):
    """The fake device answers reads only outside a compilation, and a prologue makes some."""

    mode = WaitCountingMode(answer=2)
    monkeypatch.setattr("fake_device.WaitCountingMode", lambda _: mode)

    @contextlib.contextmanager
    def outside():
        with torch._guards.compile_context(None), unset_fake_temporarily(), mode:
            yield

    build = prologue.Program.build
    monkeypatch.setattr(prologue.Program, "build", lambda *args: outside()(build(*args)))
    monkeypatch.setattr("transpile.runtime._private.nodes.with_real_tensors", outside)
    monkeypatch.setattr("transpile.runtime._private.nodes.is_plain_input", lambda _: True)


def several_reads(x, mask, lengths):
    longest = rt.ahead(lengths).max()
    if (mask[:, 0] * 2).sum() > 0:
        x = x[:, :longest]
    inside = torch.arange(longest, device=x.device) < lengths[:, None]
    return x.sum() * inside.nonzero(), x[mask[:, 0]]


def inputs():
    mask, lengths = torch.ones(4, 6, dtype=torch.bool), torch.full((4,), 2)
    return torch.ones(4, 6), mask, lengths


def test_all_reads_share_one_wait():
    alone = simulate(several_reads, inputs(), None)
    with mock.patch.object(prologue, "_as_bytes", wraps=prologue._as_bytes) as packed:
        run = simulate(several_reads, inputs(), backend="eager")
    assert len(alone.waits) >= 5
    assert (len(run.graphs), run.waits) == (1, ["copy to cpu"])
    assert all(result.is_cuda for result in run.result)
    assert all(call.args[0].is_cuda for call in packed.call_args_list)


def test_a_transfer_keeps_values_and_is_made_once_for_all_variants():
    tensors = [torch.tensor([True, False, True]), torch.arange(12).view(3, 4)[::2, 1]]
    tensors += [torch.tensor(0.5, dtype=torch.float16), torch.empty(0, 2, dtype=torch.int32)]
    arguments, keys = {}, ["a", "b", "c", "d"]
    fetched = prologue._fetch(arguments, keys, tensors)
    torch.testing.assert_close(fetched, tensors)
    assert prologue._fetch(arguments, keys[1:2], tensors[1:2])[0] is fetched[1]
