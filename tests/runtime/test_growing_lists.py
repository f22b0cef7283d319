"""Lists that grow, and sums that start, under a test on a tensor."""

import pytest
import torch
import torch.nn.functional as F
from support.programs import (
    as_if_from_layers,
    assert_kept,
    assert_one_graph,
    assert_same_calls,
    compare,
    run,
)
from torch import Tensor, nn

import transpile
from transpile import runtime

SCORES = torch.linspace(-1, 2, 8).view(4, 2)
LABELS = [0, 1, 1, 0], [1, 1, 1, 1], [5, 5, 5, 5]
CALLS = [(SCORES.clone().requires_grad_(), torch.tensor(row)) for row in LABELS]


def averages(scores: Tensor, labels: Tensor):
    parts = []
    for kind in range(2):
        wanted = (labels == kind).float()
        if wanted.sum() == 0:
            continue
        parts.append((wanted - scores[:, kind]).abs().sum() / wanted.sum())
    return sum(parts) / len(parts)


def stacks_unless_empty(scores: Tensor, labels: Tensor):
    parts = []
    for kind in range(2):
        if (labels == kind).any():
            parts += [scores[labels == kind].mean(0)]
    if not parts:
        return torch.zeros(2)
    return torch.stack(parts, dim=1).amax(1)


def joins(scores: Tensor, labels: Tensor):
    parts = []
    for kind in range(2):
        if (labels == kind).any():
            parts.append(scores[kind:, kind] * 2)
    return torch.cat(parts).mean()


def nests(scores: Tensor, labels: Tensor):
    rare, every = [], [scores.mean()]
    for kind in range(2):
        if (labels == kind).any():
            if (labels == kind).sum() > 2:
                rare.append(scores[:, kind].var())
            every.append(scores[:, kind].sum())
        else:
            every.append(scores[0, kind])
    return sum(rare), torch.stack(every)


def accumulates(scores: Tensor, labels: Tensor):
    loss, count = 0, 0
    for kind in range(2):
        if (labels == kind).any():
            loss += scores[labels == kind].mean()
            count += 1
    return loss / max(count, 1)


def has_no_methods_if_empty(scores: Tensor, labels: Tensor):
    loss = 0.0
    for kind in range(2):
        if (labels == kind).any():
            loss = loss + scores[:, kind].mean()
    return loss.exp()


class SharesANetwork(nn.Module):
    """The root has an infinite derivative, which no gradient meets if every class is absent."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.tensor([0.0, 1.0]))

    def forward(self, scores: Tensor, labels: Tensor):
        shared = (scores * (self.weight + (labels < 5).any()).sqrt()).softmax(1)
        loss = self.weight.sum()
        for kind in range(3):
            if (labels == kind).any():
                loss = loss + shared[:, kind % 2].sum()
        return loss


class DropsOut(nn.Module):
    def forward(self, scores: Tensor, labels: Tensor):
        parts = []
        for kind in range(2):
            if (labels == kind).any():
                parts.append(F.dropout(scores[:, kind], 0.5).sum())
        return sum(parts) + scores.sum()


@pytest.mark.parametrize(
    "program",
    [
        *(averages, stacks_unless_empty, joins, nests),
        *(accumulates, has_no_methods_if_empty, SharesANetwork),
    ],
)
def test_one_graph_for_all_outcomes(program):
    assert len(assert_one_graph(program, CALLS).graphs) == 1


@pytest.mark.parametrize("program", [stacks_unless_empty, nests, accumulates])
def test_an_empty_sum_that_the_program_allows_needs_no_second_run(program, caplog):
    with caplog.at_level("INFO", "transpile.fallback"):
        assert_one_graph(program, CALLS[2:], backend="eager")
    assert not caplog.messages


def test_an_arm_that_draws():
    with as_if_from_layers():
        assert len(assert_one_graph(DropsOut, CALLS).graphs) == 1


def test_under_inductor():
    assert_one_graph(averages, CALLS, backend="inductor")


def collect(parts, scores, labels):
    parts.append(scores[labels == 0].sum())


def takes_the_first(scores: Tensor, labels: Tensor):
    parts = [scores.mean()]
    if (labels == 0).any():
        collect(parts, scores, labels)
    return parts[-1]


def gives_the_list(scores: Tensor, labels: Tensor):
    parts = []
    if (labels == 0).any():
        collect(parts, scores, labels)
    return scores * 2, parts


def iterates_while_it_grows(scores: Tensor, labels: Tensor):
    parts, total = [scores.mean()], scores.sum()
    for step, part in enumerate(parts):
        total = total + part
        if step == 0:
            runtime.when((labels == 0).any(), lambda: parts.append(scores.sum()))
    return total


def keeps_an_earlier_sum(scores: Tensor, labels: Tensor):
    loss = scores.mean() if labels[0] == 0 else 0
    earlier = loss
    if labels[0] == 1:
        loss += scores.sum()
    return earlier + scores[0, 0], loss


@pytest.mark.parametrize(
    "program, reason",
    [
        (takes_the_first, "more than sum, stack or count"),
        (gives_the_list, "is returned"),
        (keeps_an_earlier_sum, "a tensor on some calls only"),
    ],
)
def test_refused(program, reason):
    assert_kept(program, CALLS, reason, backend="eager")


def test_an_iterator_misses_no_item():
    with as_if_from_layers():
        compiled = compare(iterates_while_it_grows, iterates_while_it_grows, CALLS, "eager")
    assert compiled.breaks


def starts_from_none(scores, labels):
    total = None
    for kind in range(2):
        if (labels == kind).any():
            total = scores[:, kind] * 2 if total is None else total + scores[:, kind]
    return total


def asks_for_the_type(scores, labels):
    loss = 0
    if (labels == 0).any():
        loss = scores.sum()
    return loss * 2 if isinstance(loss, Tensor) else scores.mean()


def binds_on_some_paths(scores, labels):
    for kind in range(2):
        if (labels == kind).any():
            last = scores[:, kind].exp()
    return last * 2


@pytest.mark.parametrize("program", [starts_from_none, asks_for_the_type, binds_on_some_paths])
def test_a_variable_that_may_hold_no_tensor(program):
    with as_if_from_layers():
        compiled = run(program, CALLS, "aot_eager", compiler=transpile.compile)
    assert_same_calls(run(program, CALLS), compiled)
    assert (len(compiled.graphs), compiled.most_graphs_in_a_call) == (1, 1)
