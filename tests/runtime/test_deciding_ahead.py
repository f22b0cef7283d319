"""What the inputs determine is read ahead of the graph, which is then the original program."""

import enum
import itertools
import math
import threading

import pytest
import torch
import torch.nn.functional as F
from support.programs import assert_one_graph, compare, rewritten, run, tracked
from support.torch_releases import fails_from
from torch import nn
from torch.utils.checkpoint import checkpoint

from transpile import runtime as rt
from transpile.runtime._ahead import variants
from transpile.runtime._private.supported import RELEASE

T = torch.tensor
X = torch.linspace(1, 2, 24).view(8, 3)


def rows():
    return X.clone().requires_grad_()


def masks(*counts):
    return [(rows(), torch.arange(8).flip(0) < count) for count in counts]


def counts(*values):
    return [(rows(), T(value)) for value in values]


def compiled_with_count(program, **options):
    """Gives it with the list of its graphs, and that of those that have run."""
    graphs, launched = [], []

    def backend(graph, _):
        graphs.append(graph)
        return torch.compiler.disable(lambda *args: (launched.append(graph), graph(*args))[1])

    torch._dynamo.reset()
    return torch.compile(program, backend=backend, **options), graphs, launched


class Arms(nn.Module):
    def __init__(self):
        super().__init__()
        self.wide, self.narrow, self.seen = nn.Linear(3, 4), nn.Linear(3, 2), []

    def forward(self, x, mask: torch.Tensor):
        kept = None
        if mask.all():
            kept = F.dropout(self.wide(x), 0.5)
            del x
        else:
            self.seen = ["padded"]
            x = self.narrow(x * mask[:, None])
        return x if kept is None else kept


def test_only_the_taken_arm_is_traced():
    assert len(assert_one_graph(Arms, masks(8, 3, 8, 0, 5)).graphs) == 2


def both_tests(x, mask: torch.Tensor):
    if mask.any() and mask.sum() < 5:
        x = x[:2]
    return x * 2


def compared_count(x, mask: torch.Tensor):
    if int(mask.sum()) == 3:
        x = x[:1]
    return x * 2


@pytest.mark.parametrize("program", [both_tests, compared_count])
def test_a_refused_select_is_decided_ahead(program):
    assert_one_graph(program, masks(3, 0, 8, 3))


READS = {
    "slice bound": lambda x, n: x[:n],
    "size": lambda x, n: x.sum(0) * torch.arange(n)[:, None],
    "index": lambda x, n: x[n] * 2,
    "column": lambda x, n: x.T[:, n] * 2,
    "item": lambda x, n: x.repeat(n.item(), 1),
    "int": lambda x, n: x[: int(n * 1.5 - 2)],
    "list": lambda x, n: torch.cat(x.split(torch.stack([n, 8 - n]).tolist())[::-1]),
    "compared list": lambda x, n: x * ([len(x[:n]), 3] == [n, 3]),
    "tensor_split": lambda x, n: x.tensor_split(n[None])[1] * 2,
    "repeats": lambda x, n: x[:2].repeat_interleave(torch.stack([n, n - 1]), dim=0),
    "message": lambda x, n: (x[:n] * 2, f"{x[:n].shape[0]} rows"),
    "dependent": lambda x, n: x[: (torch.arange(n) % 9).max() + 1],
}


FORMATS_AT_ONCE = fails_from((2, 16), "Dynamo specializes on an int in an f-string")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[FORMATS_AT_ONCE] * (name == "message")) for name in READS]
)
def test_an_int_that_changes_is_a_symbol(name):
    read, graphs = READS[name], 1 if name in ("index", "column") else 2

    def program(x, n):
        return read(x, rt.ahead(n))

    compiled = compare(program, program, counts(3, 4, 5, 4, 3))
    assert (compiled.breaks, compiled.most_graphs_in_a_call, len(compiled.graphs)) == (0, 1, graphs)


class Kind(enum.IntEnum):
    FOUR = 4


AS_IN_PYTHON = {
    "in": lambda n: 4 in torch.stack([n, n + 9]).tolist(),
    "nested": lambda n: [4, 13] in torch.stack([n, n + 9])[None].tolist(),
    "enum": lambda n: int(n) == Kind.FOUR,
    "is": lambda n: (int(n) > 3) is True,
    "max": lambda n: max(int(n), 3.5),
    "members": lambda n: int(n) in [Kind.FOUR],
    "sign": lambda n: (-1) ** int(n),
    "round": lambda n: round(int(n) * 3, -1),
    "key": lambda n: {"n4": 1}.get(f"n{int(n)}"),
    "full": lambda n: torch.full((n,), n),
}


@pytest.mark.parametrize("use", AS_IN_PYTHON.values(), ids=AS_IN_PYTHON)
def test_a_symbol_acts_as_an_int(use):
    def program(x, n):
        for _ in range(1):  # torch alone leaves this frame to Python.
            found = use(rt.ahead(n))
        return x * 2, found

    compare(program, program, counts(3, 4, 5, 4))


def stores_rows(x, mask):
    y = x * 2
    y[mask] = x[mask].cumsum(0)
    return y


SIZED = {
    "lookup": lambda x, mask: x[mask].cumsum(0),
    "second dimension": lambda x, mask: x.T[:, mask].flip(1),
    "store": stores_rows,
    "nonzero": lambda x, mask: (mask.view(2, 4).nonzero().reshape(-1, 2).add_(1), x * 2),
    "where": lambda x, mask: x[torch.where(mask)].flip(0),
    "masked_select": lambda x, mask: x.masked_select(mask[:, None]).flip(0),
    "unique": lambda x, mask: (x * 2, *mask.cumsum(0).unique(return_counts=True)),
    "bincount": lambda x, mask: x.sum() * mask.cumsum(0).bincount(),
}


@pytest.mark.parametrize("sized", SIZED.values(), ids=SIZED)
def test_a_size_that_depends_on_inputs(sized):
    def program(x, mask):
        return sized(x, rt.ahead(mask))

    compiled = compare(program, program, masks(3, 5, 0, 6, 1, 4))
    assert (compiled.breaks, compiled.most_graphs_in_a_call) == (0, 1)
    assert len(compiled.graphs) <= 4


def test_inductor_takes_the_symbols():
    def program(x, mask):
        kinds, inverse = rt.ahead(mask).cumsum(0).unique(return_inverse=True)
        return x[mask].cumsum(0)[: len(kinds) - 2], inverse

    with torch.no_grad():
        assert compare(program, program, masks(7, 5, 4), backend="inductor").breaks == 0


@pytest.mark.skipif(RELEASE < (2, 13), reason="Dynamo may not ask such an index for its value")
def test_a_range_a_list_index_and_a_count_of_classes_are_constants():
    def program(x, n):
        for _ in range(rt.ahead(n)):
            x = x.sin()
        return x * [2, 3, 4, 5][n], F.one_hot(n[None])

    compiled = compare(program, program, counts(2, 3, 2, 3))
    assert (compiled.breaks, len(compiled.graphs)) == (0, 2)


@pytest.mark.parametrize("bounds", [{}, {"min": 4, "max": 64}])
def test_a_size_that_is_marked_as_dynamic(bounds):
    compiled, _, _ = compiled_with_count(lambda x, n: (x * 2).split(rt.ahead(n).tolist())[1] + 1)
    x = X.clone()
    torch._dynamo.mark_dynamic(x, 0, **bounds)
    assert torch.equal(compiled(x, T([3, 5])), X[3:] * 2 + 1)


def test_a_mask_of_the_wrong_shape_still_raises():
    def program(x, mask):
        return x[rt.ahead(mask)].flip(0)

    compiled, _, _ = compiled_with_count(program)
    with pytest.raises(IndexError, match="shape of the mask"):
        compiled(X, T([True, False]))


def test_only_the_needed_slice_of_a_large_mask_is_computed():
    def program(x, mask):
        square = torch.where(mask[None].expand(2**17, 8), 0.0, -math.inf)
        row = square[0, :]
        row[:1] = 1.0
        return x[rt.ahead(row) == 0].flip(0)

    assert compare(program, program, masks(3, 5)).breaks == 0


class Writes(nn.Module):
    def __init__(self, write):
        super().__init__()
        self.write = write
        self.register_buffer("lengths", T([1, 2]))

    def forward(self, x, step):
        before = x[: rt.ahead(self.lengths)[1]].sum()
        self.write(self.lengths, step)
        return before * x[: self.lengths[1]]


WRITES = {
    "in place": lambda lengths, step: lengths.add_(step),
    "a view": lambda lengths, step: lengths[1:].add_(step),
    "an item": lambda lengths, step: lengths.__setitem__(1, step + 3),
    "data": lambda lengths, step: lengths.data.add_(step),
    "out": lambda lengths, step: torch.add(lengths, step, out=lengths),
    "an arm": lambda lengths, step: rt.when(step > 1, lambda: (lengths.add_(step), None)[1]),
}


@pytest.mark.parametrize("name", WRITES)
def test_a_buffer_that_is_written_before_it_is_read(name):
    program = type("Program", (Writes,), {"__init__": lambda s: Writes.__init__(s, WRITES[name])})
    eager, compiled = (run(program, counts(1, 2, 1), backend) for backend in (None, "aot_eager"))
    for expected, actual in zip(eager.calls, compiled.calls, strict=True):
        torch.testing.assert_close(actual["result"], expected["result"])
        assert torch.equal(actual["state"]["lengths"], expected["state"]["lengths"])
    assert bool(compiled.breaks) == (name == "out")


def test_an_input_that_changes_under_the_same_identity():
    compiled, _, _ = compiled_with_count(lambda x, n: x[: rt.ahead(n)] * 2)
    n = T(2)
    for value in 2, 5, 3:
        n.numpy()[()] = value  # No version counter sees this.
        assert len(compiled(X, n)) == value


class Strided(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("stride", T(2))

    def forward(self, x):
        return x[: (rt.ahead(self.stride) * 3 - 2) // 2 + 1] * 2


def test_a_setting_in_a_buffer_may_change():
    model = Strided()
    compiled, _, _ = compiled_with_count(model)
    for stride in 2, 2, 4, 3:
        model.stride.data.fill_(stride)
        assert torch.equal(compiled(X), model(X))


def test_inputs_that_share_memory_on_a_later_call():
    def program(x, step, n):
        step.add_(1)
        return x[: rt.ahead(n)] * 2

    compiled, _, _ = compiled_with_count(program)
    assert len(compiled(X, T(0), T(2))) == 2
    shared = T([2])
    assert len(compiled(X, shared[0], shared[0])) == 3


def checks_first(x, n: torch.Tensor):
    if n > 8:
        raise ValueError("too long")
    return x.sum() * torch.ones(n**2)


def catches(x, n: torch.Tensor):
    try:
        return x[n] * 2
    except IndexError:
        return x


def takes_largest(x, n: torch.Tensor):
    return x[:n].flip(0).amax(0)


@pytest.mark.parametrize("program, bad", [(checks_first, 2**25), (catches, 99), (takes_largest, 0)])
def test_a_bad_call_is_as_in_eager_mode_and_costs_no_graph(program, bad):
    def marked(x, n):
        return new(x, rt.ahead(n))

    new = rewritten(program)
    compiled = compare(program, marked, counts(2, bad, 3, 2), places=False)
    assert compiled.graphs_in_last_call == 1 and not compiled.refusals


def test_threads_have_their_own_values():
    compiled, _, _ = compiled_with_count(lambda x, mask: x[rt.ahead(mask)].flip(0))
    calls, wrong = [(X, torch.arange(8) < count) for count in (2, 3, 4, 5)], []
    for call in calls:
        compiled(*call)

    def repeat(x, mask):
        wrong.extend(n for n in range(300) if not torch.equal(compiled(x, mask), x[mask].flip(0)))

    threads = [threading.Thread(target=repeat, args=call) for call in calls]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not wrong


def test_under_vmap_the_break_stays():
    def program(x, n):
        return torch.vmap(lambda row: row[: rt.ahead(n)] * 2)(x)

    assert compare(program, program, counts(1, 2)).breaks


def test_a_read_inside_checkpoint():
    def program(x, mask):
        mask = rt.ahead(mask)
        return checkpoint(lambda x: x[mask].sin().flip(0), x, use_reentrant=False)

    compiled = compare(program, program, masks(3, 5, 4))
    assert (compiled.breaks, compiled.most_graphs_in_a_call) == (0, 1)


def test_a_call_that_is_recomputed_finds_the_same_graphs():
    def program(x, n):
        return x[: rt.ahead(n)].sin().sin()

    torch._dynamo.reset()
    compiled, gradients = torch.compile(program, backend="aot_eager"), []
    compiled(rows(), T(2))
    for call in program, compiled:
        x = rows()
        sum(checkpoint(call, x, T(n), use_reentrant=False).sum() for n in (2, 2, 2)).backward()
        gradients.append(x.grad)
    torch.testing.assert_close(*gradients)


def test_a_filter_that_drops_the_guard():
    options = {"guard_filter_fn": lambda guards: [False] * len(guards)}
    compiled, _, _ = compiled_with_count(lambda x, n: x[: rt.ahead(n)] * 2, options=options)
    assert [len(compiled(X, T(n))) for n in (2, 2)] == [2, 2]


class FromLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 1)

    def forward(self, x):
        return x[:2] if rt.ahead(self.layer(x).sum() > 0) else x * 2


def from_a_draw(x):
    return x[:2] if rt.ahead(torch.rand(()) > 0.5) else x * 2


def from_much_work(x):
    return x[:2] if rt.ahead(x.repeat(2**16, 1).exp().sum() > 0) else x * 2


def ignored(x):
    x = rt.ahead(x)
    return x[:2] if x.sum() > 0 else x * 2  # transpile: ignore


@pytest.mark.parametrize("program", [FromLayer, from_a_draw, from_much_work, ignored])
def test_what_keeps_its_break(program):
    assert compare(program, program, [(rows(),)] * 3).breaks


def many_paths(x, flags):
    for at, flag in enumerate(rt.ahead(flags)):
        if flag:
            x = x.sin() + at
    return x


def test_variants_are_bounded():
    compiled, graphs, _ = compiled_with_count(many_paths)
    for flags in map(T, itertools.product([True, False], repeat=4)):
        assert torch.equal(compiled(X, flags), many_paths(X, flags))
    assert len(graphs) == variants.MOST_VARIANTS


class Costly(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(256, 256)

    def forward(self, flags: torch.Tensor):
        x = torch.ones(32, 256)
        for flag in flags:
            if flag > 0:
                x = self.layer(x).tanh()
        return x


def test_a_costly_arm_is_decided_ahead_and_past_the_bound_selected():
    calls = [(T(flags),) for flags in itertools.product([1, 0], repeat=3)]
    graphs = assert_one_graph(Costly, calls[:2]).graphs
    assert [graph.code.count("linear(") for graph in graphs] == [3, 2]
    compiled = compare(Costly, rewritten(Costly), calls)
    assert (compiled.breaks, len(compiled.graphs)) == (0, variants.MOST_VARIANTS + 1)
    assert "where" in compiled.graphs[-1].code


def test_it_remains_a_select_under_a_ddp_that_needs_every_gradient(monkeypatch):
    monkeypatch.setattr("transpile.runtime._private.autograd.expects_all_gradients", lambda: True)
    compiled = run(rewritten(Costly), [(T([0, 0]),), (T([1, 0]),)], "aot_eager")
    assert len(compiled.graphs) == 1 and None not in compiled.calls[0]["gradients"]


def test_variants_use_up_none_of_the_recompile_limit():
    def program(x, flag):
        return x.sin()[:2] if rt.ahead(flag) else x.cos()

    dtypes = [torch.float32, torch.float64, torch.float16]
    with torch._dynamo.config.patch(recompile_limit=3):
        compiled, graphs, launched = compiled_with_count(program)
        for at, (dtype, flag) in enumerate(list(itertools.product(dtypes, [True, False])) * 2):
            launched.clear()
            compiled(X.to(dtype), T(flag))
            assert launched, "the frame is left uncompiled"
            assert at != 3 or len(graphs) == 4


def positions(kinds, step=1):
    parts = [torch.arange(len(list(run))) * step for _, run in itertools.groupby(kinds.tolist())]
    return torch.cat(parts), len(parts) > 0


class Positions(nn.Module):
    step = 2

    def positions(self, kinds):
        return positions(kinds, self.step)

    def forward(self, x, kinds):
        found, is_any = self.positions(rt.ahead(kinds))
        return x.sum() * found.add_(is_any)


def patterns(*lengths):
    return [(rows(), torch.arange(length) % (length // 3) > 1) for length in lengths]


def test_a_function_that_loops_over_a_read_runs_in_the_prologue():
    compiled = compare(Positions, Positions, patterns(12, 70, 9, 30, 21, 100, 15))
    assert (compiled.breaks, compiled.most_graphs_in_a_call, len(compiled.graphs)) == (0, 1, 2)


SEEN = []


def notes(kinds):
    if len(kinds.tolist()) > 20:
        SEEN.append(1)
    return kinds * 2


def prints(kinds):
    if len(kinds.tolist()) > 20:
        print("long")
    return kinds * 2


def draws(kinds):
    return kinds * 2 + (torch.randint(9, ()) if len(kinds.tolist()) > 20 else 0)


def overwrites(kinds):
    if len(kinds.tolist()) > 20:
        kinds[0] = True
    return kinds * 2


def aliases(kinds):
    return kinds[:5] if len(kinds.tolist()) > 20 else kinds * 2


@pytest.mark.parametrize("function", [notes, prints, draws, overwrites, aliases])
def test_a_function_with_an_effect_on_another_path_does_not(function):
    def program(x, kinds):
        SEEN.clear()
        return x * 2, function(rt.ahead(kinds)), len(SEEN)

    compare(program, program, patterns(12, 30, 12))


LIMIT = 0


def up_to_limit(kinds):
    return torch.tensor(kinds.tolist()[:LIMIT])


def stores_first(x, kinds):
    global LIMIT
    LIMIT = len(kinds)
    return x * 2, up_to_limit(rt.ahead(kinds))


def calls_twice(x, kinds):
    first, second = positions(rt.ahead(kinds))[0], positions(kinds)[0]
    return x * 2, first.add_(1), second


class Counting(Positions):
    count = 0

    @property
    def step(self):
        self.count += 1
        return self.count


@pytest.mark.parametrize("program", [stores_first, calls_twice, Counting])
def test_a_whole_call_is_the_call_that_the_program_makes(program):
    compare(program, program, patterns(70, 75, 70))


def test_a_parameter_that_is_only_written_and_tested_gets_no_gradient():
    class Program(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate = nn.Parameter(T([0.5]))

        def forward(self, x):
            self.gate.data.sub_(0.4)
            return x.repeat(2) if rt.ahead(self.gate.sum() < 0) else x * 2

    compiled = run(Program, [(tracked(1.0, 2.0),)] * 2, "aot_eager")
    assert [call["gradients"][1] for call in compiled.calls] == [None, None]
    assert [len(call["result"]) for call in compiled.calls] == [2, 4] and not compiled.breaks


def test_constants_need_no_prologue(caplog):
    def program(x):
        sizes = rt.ahead(torch.tensor([[2, 2], [1, 4]]))
        return [part.view(h, w, 3) * 2 for part, (h, w) in zip(x.split(4), sizes, strict=True)]

    caplog.set_level("INFO", "transpile.prologue")
    assert run(program, [(X,)], "eager").breaks == 0 and not caplog.records
