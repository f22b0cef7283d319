"""Guards and messages run after the graph, and nothing shows that the work between went on.

PYTEST_DONT_REWRITE: the programs here must keep their own `assert` statements.
"""

import contextlib
import weakref

import pytest
import torch
from support.programs import BOTH_SIGNS, BOTH_SIGNS_TRACKED, NEGATIVE, POSITIVE, assert_one_graph
from support.programs import rewritten as new
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from transpile.runtime._effects import scheduling
from transpile.runtime._private.operators import EFFECT


def effects_inside(run):
    return sum(node.target is EFFECT for node in run.graphs[-1].graph.nodes)


def checked(x):
    if x.min() < 0:
        raise ValueError(f"{x.min().item()} is negative")
    return x


def looks_up(x):
    return x[checked(x).long() % 3 * x.sign().long() ** 2 + 9 * (x < 0)]


def divides(x):
    return 6 // checked(x).long()


def factorises(x):
    return torch.linalg.cholesky(checked(x).diag())


def inverts(x):
    return torch.linalg.tensorinv(checked(x).diag().reshape(3, 3, 1), ind=1)


def scatters(x):
    return x.masked_scatter(checked(x) < 1.5, x[:1] * 2)


def samples(x):
    return torch.multinomial(checked(x).detach(), 1)


def asserts_next(x):
    torch._assert_async((checked(x) > 0).all())
    return x * 2


def checkpointed(x):
    return checkpoint(torch.sin, checked(x), use_reentrant=False)


def builds_a_loss(x):
    return nn.BCELoss()(checked(x) / 9, torch.ones(3))


@pytest.mark.parametrize(
    "program",
    [looks_up, divides, factorises, scatters, samples, asserts_next, checkpointed, builds_a_loss],
)
def test_what_would_fail_after_a_guard_gets_harmless_operands(program):
    assert effects_inside(assert_one_graph(program, BOTH_SIGNS_TRACKED)) == 0


def test_a_remedy_that_would_not_help_is_not_used():
    assert effects_inside(assert_one_graph(inverts, BOTH_SIGNS)) == 1


def has_no_remedy(x: torch.Tensor):
    print("first", x.max())
    scale = 1 / checked(x).sum().item()
    counts = torch.histc(x.log(), 2)
    print("last", counts)
    return counts * scale


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_the_effects_before_any_other_operator_run_as_one_node(backend):
    assert effects_inside(assert_one_graph(has_no_remedy, BOTH_SIGNS, backend=backend)) == 1


class Counts(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(3))
        self.register_buffer("late", torch.zeros(3))

    def forward(self, x):
        self.total += 1
        print("counted", self.total)
        checked(x)
        self.total += 10
        if x.max() > 4:
            raise KeyError("large")
        self.total += 100
        self.late.copy_(x)
        return self.total * x


class CountsAndBins(Counts):
    def forward(self, x):
        return super().forward(x) + x.histc(3)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize("program", [Counts, CountsAndBins])
def test_writes_are_taken_back_to_the_guard_that_fails(program, backend):
    run = assert_one_graph(program, [*BOTH_SIGNS, (POSITIVE,)], backend=backend)
    assert effects_inside(run) == (program is CountsAndBins)


def writes_a_row(x: torch.Tensor, cache: torch.Tensor):
    cache[0] = checked(x)
    return x * 2


def test_a_cache_on_the_cpu_is_not_copied_for_a_guard():
    run = assert_one_graph(writes_a_row, [(x, torch.zeros(10_000, 3)) for (x,) in BOTH_SIGNS])
    assert effects_inside(run) == 1 and "clone" not in run.graphs[0].code


@pytest.mark.parametrize("limit", ["MOST_KEPT_BYTES", "MOST_SAVED_ELEMENTS"])
def test_effects_stay_inside_if_waiting_takes_much_memory(limit, monkeypatch):
    monkeypatch.setattr(scheduling, limit, 2)
    assert effects_inside(assert_one_graph(Counts, BOTH_SIGNS))


class Normalises(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.InstanceNorm1d(1, track_running_stats=True)

    def forward(self, x):
        return self.norm(checked(x)[None, None])


class Averages(Counts):
    def forward(self, x):
        torch._foreach_lerp_([self.total, self.late], [checked(x), x * 2], 0.5)
        return x + 1


class Rounds(Counts):
    def forward(self, x):
        print(f"{round(x.log().sum().item())}")
        self.total += 1
        return x + 1


class RoundsAndLooksUp(Rounds):
    def forward(self, x):
        return super().forward(x)[x.long() % 3]


@pytest.mark.parametrize("program", [Normalises, Averages, Rounds, RoundsAndLooksUp])
def test_other_writes_are_taken_back_too(program):
    assert effects_inside(assert_one_graph(program, BOTH_SIGNS)) == 0


class ShowsOldValues(Counts):
    def __init__(self):
        super().__init__()
        self.register_buffer("step", torch.tensor(0))

    def forward(self, x):
        old = self.total.clone()[0]
        print("step", self.step.item())
        self.step += 1
        self.total += x
        print("was", old)
        return x * 2


class FillsACache(Counts):
    def forward(self, x):
        at = x[:1].abs().long()
        self.total[at] = x[1]
        checked(x)
        self.total[at - 1] += 5
        return x * 2


@pytest.mark.parametrize("program", [ShowsOldValues, FillsACache])
def test_inductor_keeps_the_copy_from_before_a_write(program):
    assert_one_graph(program, BOTH_SIGNS, backend="inductor")


def test_an_exception_carries_nothing_of_ours():
    for program in (divides, Counts):
        with pytest.raises(ValueError) as raised:
            assert_one_graph(program, BOTH_SIGNS).compiled(NEGATIVE)
        assert not vars(raised.value)


def describes(x: torch.Tensor):
    h = x * 2
    if h.min() < 0:
        raise ValueError(f"{h.shape} {h.size(0)} {h.dtype} {h.device}")
    return h.sum()


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_message_about_a_shape_keeps_no_tensor(dynamic, monkeypatch):
    monkeypatch.setattr(scheduling, "MOST_KEPT_BYTES", 0)
    calls = [(POSITIVE,), (NEGATIVE,), (-torch.ones(5),)]
    assert effects_inside(assert_one_graph(describes, calls, dynamic=dynamic)) == 0


def draws_after(x):
    return functional.dropout(checked(x))


def draws_around(x):
    return draws_after(x * torch.rand(3))


@pytest.mark.parametrize(
    "program, backend",
    [(draws_after, "aot_eager"), (draws_after, "inductor"), (draws_around, "aot_eager")],
)
def test_nothing_is_drawn_after_a_failed_guard(program, backend):
    states = []
    torch.compiler.reset()
    for function in (program, torch.compile(new(program), backend=backend, fullgraph=True)):
        torch.manual_seed(0)
        pytest.raises(ValueError, function, NEGATIVE)
        states.append(torch.get_rng_state())
    assert torch.equal(*states)


def announces(x: torch.Tensor):
    print("got", x.shape)
    return x * 2


def test_a_message_that_needs_nothing_is_written_before_the_graph_can_fail(capsys):
    def out_of_memory(*_):
        raise torch.OutOfMemoryError

    torch.compiler.reset()
    with pytest.raises(torch.OutOfMemoryError):
        torch.compile(new(announces), backend=lambda *_: out_of_memory)(POSITIVE)
    assert capsys.readouterr().out == "got torch.Size([3])\n"


def shows_a_product(x: torch.Tensor):
    with torch.autocast("cpu", enabled=False):
        print(f"{(x[None] @ x[:, None]).dtype}, {x.sum().item()}")
    return x * 2


def test_a_message_runs_under_its_own_autocast():
    with torch.autocast("cpu"):
        assert_one_graph(shows_a_product, BOTH_SIGNS)


def gives_numbers(x: torch.Tensor):
    total, count = x.sum().item(), (x > 0).sum().item()
    return x * 2, total / 3, -count, total > 0, total * 0, x[count - 1]


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_numbers_leave_with_the_flags_and_keep_their_bits(backend):
    calls = [*BOTH_SIGNS, (torch.tensor([torch.inf, 1, 1]),)]
    run = assert_one_graph(gives_numbers, calls[:3], backend=backend)
    for args in calls:
        assert repr(run.compiled(*args)) == repr(gives_numbers(*args))


def test_a_caught_error_frees_the_results():
    made = []

    def watching(graph, _):
        return lambda *args: [made.append(weakref.ref(one)) or one for one in graph(*args)]

    torch.compiler.reset()
    with contextlib.suppress(ValueError):
        torch.compile(new(divides), backend=watching)(NEGATIVE)
    assert made and not any(reference() is not None for reference in made)


def picks_from_ints(x: torch.Tensor, table: torch.Tensor):
    return table[(x > 0).sum().item() % 2]


def test_only_the_index_of_a_lookup_is_replaced():
    assert_one_graph(picks_from_ints, [(POSITIVE, torch.arange(3))])
