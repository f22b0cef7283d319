"""torch's capture flags are on for one model, and only where they keep it the same."""

import logging
import random

import pytest
import torch
from support.living import Counting, assert_whole, compared, reasons, statuses
from support.programs import BOTH_SIGNS, BOTH_SIGNS_TRACKED, NEGATIVE, POSITIVE
from torch import nn

import transpile
from transpile.runtime._private import releases

pytestmark = pytest.mark.usefixtures("without_prologue")

ONE_POSITIVE = torch.tensor([-1.0, 2.0, -3.0])


def positives(x):
    return torch.cat([x[x > 0] * 2, x])


def counted(x):
    if x.sum() > 0:
        x = x + 1
    return torch.cat([x, torch.ones((x > 0).sum().item())])


@pytest.mark.parametrize("program", [positives, counted])
def test_sizes_from_data_are_captured(program):
    outcome = assert_whole(program, BOTH_SIGNS_TRACKED)
    assert "captured" in statuses(outcome.compiled)


def test_other_models_do_not_get_the_flags():
    transpile.compile(positives, backend="eager")(POSITIVE)
    backend = Counting()
    assert backend.runs_in(torch.compile(positives, backend=backend), POSITIVE) > 1


class Broadcasting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return torch.rand(3) + x[x > 0]


def test_a_call_that_belies_torchs_assumption_has_its_effects_once():
    outcome = compared(Broadcasting, [(POSITIVE,), (ONE_POSITIVE,), (POSITIVE,)])
    assert "captured" in statuses(outcome.compiled)
    assert outcome.graphs_in_last_call == 1


def test_a_probe_that_fails_logs_no_error(caplog):
    logger = logging.getLogger("torch._subclasses.fake_tensor")
    logger.addHandler(caplog.handler)
    try:
        transpile.compile(Broadcasting(), backend="eager")(POSITIVE)
    finally:
        logger.removeHandler(caplog.handler)
    assert [record for record in caplog.records if record.levelno >= logging.ERROR] == []


def in_other_modes(x):
    with torch.no_grad(), torch.autocast("cpu", torch.float16):
        return x + x[x > 0]


def test_modes_are_restored_before_a_call_is_made_again():
    compiled = transpile.compile(in_other_modes, backend="eager")
    compiled(POSITIVE)
    assert statuses(compiled) == ["captured"]
    torch.testing.assert_close(compiled(ONE_POSITIVE), in_other_modes(ONE_POSITIVE))
    assert torch.is_grad_enabled()
    assert torch.get_autocast_dtype("cpu") == torch.bfloat16
    assert not torch.is_autocast_enabled("cpu")


def doubled_in_place(x):
    x.mul_(2)
    return x + x[x > 0]


def test_a_write_enters_the_history_of_gradients_once():
    compiled = transpile.compile(doubled_in_place, backend="eager")
    for x in (POSITIVE, ONE_POSITIVE):
        x = x.clone().requires_grad_()
        expected = torch.autograd.grad(doubled_in_place(x * 1).sum(), x)
        torch.testing.assert_close(torch.autograd.grad(compiled(x * 1).sum(), x), expected)


def printed_then_broadcast(x):
    print("once")
    return x + x[x > 0]


def test_a_call_that_is_made_again_prints_once():
    compared(printed_then_broadcast, [(POSITIVE,), (ONE_POSITIVE,)])


def drawn_by_dynamo():
    return random.uniform(1, 1)  # transpile: ignore


def drawn_then_broadcast(x):
    return x * drawn_by_dynamo() + x[x > 0]


def written_view(x):
    rows = torch.stack([x, x], 1)[x > 0]
    rows.t().contiguous().add_(1)
    return rows


def compared_by_identity(x):
    is_positive = (x.sum() > 0).item()
    return x * 2 if is_positive is True else x * 3


def still_broken(x):
    x = x[x > 0] * 2
    torch._dynamo.graph_break()
    return x + 1


@pytest.mark.parametrize(
    ("program", "reason"),
    [
        (drawn_then_broadcast, "repeated"),
        (still_broken, "graph_break"),
        (written_view, "would be a view"),
        (compared_by_identity, "do not help"),
    ],
)
def test_flags_that_are_inexact_or_useless_stay_off(program, reason):
    outcome = compared(program, [(POSITIVE,), (ONE_POSITIVE,)])
    assert "captured" not in statuses(outcome.compiled)
    assert reason in reasons(outcome.compiled)


def test_flags_that_crash_the_backend_stay_off():
    rejected = []

    def static_only(graph, inputs):
        if any(isinstance(n.meta.get("example_value"), torch.SymInt) for n in graph.graph.nodes):
            rejected.append(graph)
            raise NotImplementedError("no symbols here")
        return graph

    compiled = transpile.compile(positives, backend=static_only, dynamic=False)
    for (x,) in BOTH_SIGNS:
        torch.testing.assert_close(compiled(x), positives(x))
    assert "no symbols here" in reasons(compiled) and len(rejected) == 1


def factored_if_possible(x):
    try:
        return torch.linalg.cholesky(x.diag()).sum() + x[x > 0]
    except RuntimeError:
        return x


def test_an_except_still_sees_an_error():
    compared(factored_if_possible, BOTH_SIGNS)


def test_a_factorization_is_not_captured_where_torch_drops_its_error(monkeypatch):
    monkeypatch.setattr(releases, "KEEPS_LINALG_ERRORS", False)
    compiled = transpile.compile(factored_if_possible, backend="aot_eager")
    compiled(POSITIVE)
    assert statuses(compiled) == ["kept"] and "failed factorization" in reasons(compiled)


def first_positive(x):
    return x[x > 0][0] + x


def test_an_error_of_the_original_keeps_its_class():
    compiled = transpile.compile(first_positive, backend="eager")
    torch.testing.assert_close(compiled(POSITIVE), first_positive(POSITIVE))
    assert statuses(compiled) == ["captured"]
    with pytest.raises(IndexError):
        compiled(NEGATIVE)


def test_a_backend_that_assumes_a_size_too_late_loses_the_flags():
    def presuming(graph, inputs):
        examples = (node.meta.get("example_value") for node in graph.graph.nodes)
        for size in (value.node for value in examples if isinstance(value, torch.SymInt)):
            size.shape_env.freeze_runtime_asserts()  # as Inductor does before it lowers a graph
            size.shape_env.guard_or_defer_runtime_assert(size.expr < 2, "")
        return graph

    compiled = transpile.compile(positives, backend=presuming, dynamic=False)
    torch.testing.assert_close(compiled(POSITIVE), positives(POSITIVE))
    assert statuses(compiled) == ["kept"] and "does not check" in reasons(compiled)


def halved_and_squeezed(x):
    if x.sum() > 100:
        x = x / 2
    return (x > 0).nonzero().squeeze()


def test_fullgraph_raises_where_a_repaired_graph_would_be_inexact():
    compiled = transpile.compile(halved_and_squeezed, backend="eager", fullgraph=True)
    with pytest.raises(torch._dynamo.exc.Unsupported, match="`squeeze` would miss"):
        compiled(ONE_POSITIVE)


def test_fullgraph_is_torchs_own_where_nothing_is_repaired():
    compiled = transpile.compile(lambda x: x * x.sum().item(), backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(POSITIVE), POSITIVE * 6)


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.used, self.unused = nn.Parameter(torch.ones(3)), nn.Parameter(torch.ones(3))

    def forward(self, x):
        first = (x * self.used).sum()
        kept = torch.cat([x[x > 0], x])
        return first, (kept.sum() * self.unused).sum()


def test_an_output_after_a_captured_break_gives_no_gradient_unasked():
    model = TwoHeads()
    compiled = transpile.compile(model, backend="aot_eager")
    compiled(POSITIVE)[0].backward()
    assert statuses(compiled) == ["captured"] and model.unused.grad is None
