"""What Python must read is fixed at the example's value, reported, and asserted on every call."""

import itertools
import warnings

import numpy
import pytest
import torch
from support.data_dependent import Calling
from support.exports import marked_line
from torch import nn

import transpile

X = torch.linspace(-2, 3, 24).view(2, 12)


def ints(*values):
    return torch.tensor(values)


def specialized(program, *args, **options):
    """The program's module, and its report."""
    model = Calling(program) if not isinstance(program, nn.Module) else program
    with pytest.warns(UserWarning, match="specialised") as caught:
        exported = transpile.export(model, args, **options)
    notes = exported.graph_module.meta["custom"]["specialized"]
    assert all(any(note in str(one.message) for one in caught) for note in notes)
    return exported.module(), "\n".join(notes)


def groups_by_kind(x, kinds):
    runs = itertools.groupby(kinds.tolist())
    return torch.stack([x * kind + len(list(run)) for kind, run in runs])  # here


def repeats(x, count):
    for _ in range(count.sum()):  # here
        x = x.sin()
    return x


def deletes_in_an_arm(x, flags):
    if flags.any():  # here
        wider = torch.cat([x, x], 1)
        x = wider * 2
        del wider
    return x


def looks_up_a_number(x, ids):
    return x * {1: 2.0, 2: 3.0}[ids[0].item()]  # here


def looks_up_a_name(x, ids):
    return x * {"layer1": 2.0, "layer2": 3.0}.get(f"layer{ids[0]}", 9.0)  # here


def names_a_number(x, ids):
    name = "layer" + str(ids[0].item())  # here
    return x * 2 if name in ("layer1", "layer3") else x


def uses_numpy(x, ids):
    return x * float(numpy.median(ids.numpy()))  # here


def loops_over_a_selection(x, mask):
    rows = mask.nonzero()  # here
    return torch.stack([x[:, row] for row in rows])


def reads_after_a_write(x, ids):
    counts = torch.zeros_like(x[0], dtype=torch.int64)
    counts[:2].add_(ids)
    return x * {3: 2.0, 4: 3.0}[counts.sum().item()]  # here


@pytest.mark.parametrize(
    ("program", "example", "alike", "other"),
    [
        (groups_by_kind, ints(0, 0, 1), ints(2, 2, 5), ints(0, 1, 1)),
        (repeats, ints(1, 1), ints(2, 0), ints(2, 1)),
        (deletes_in_an_arm, ints(0, 1), ints(1, 1), ints(0, 0)),
        (looks_up_a_number, ints(1, 1), ints(1, 2), ints(2, 1)),
        (looks_up_a_name, ints(1, 1), ints(1, 2), ints(2, 1)),
        (names_a_number, ints(1, 1), ints(1, 2), ints(2, 1)),
        (uses_numpy, ints(1, 5), ints(1, 5), ints(1, 6)),
        (loops_over_a_selection, torch.eye(3)[0], torch.eye(3)[2], torch.ones(3)),
        (reads_after_a_write, ints(1, 2), ints(3, 0), ints(2, 2)),
    ],
)
def test_a_fixed_read(program, example, alike, other):
    module, report = specialized(program, X, example)
    assert marked_line(program) in report and "`args[1]`" in report and "args[0]" not in report
    for given in (example, alike):
        torch.testing.assert_close(module(-X, given), program(-X, given))
    with pytest.raises(RuntimeError, match=marked_line(program).rpartition("/")[2]):
        module(X, other)


def widens_long_selections(x, mask):
    rows = x[:, mask]
    return rows.double() if len(rows.T) > 2 else rows  # here


def test_a_tested_size_stays_symbolic():
    module, report = specialized(widens_long_selections, X, torch.arange(12) < 4)
    assert marked_line(widens_long_selections) in report and "> 2" in report
    for mask in (torch.arange(12) < 3, torch.arange(12) > 1):
        torch.testing.assert_close(module(X, mask), widens_long_selections(X, mask))
    with pytest.raises(RuntimeError, match="test_export_specialization.py"):
        module(X, torch.arange(12) < 2)
    assert "len" not in globals()


def widens_positive(x):
    return x.double() if x.sum() > 0 else x  # here


def test_data_is_fixed_only_on_request():
    with pytest.raises(RuntimeError, match=r"values of `args\[0\]`, unless `specialize=True`"):
        transpile.export(Calling(widens_positive), (X,))
    module, _ = specialized(widens_positive, X, specialize=True)
    torch.testing.assert_close(module(X + 1), X.double() + 1)
    with pytest.raises(RuntimeError, match="differs from the example"):
        module(-X)


def test_it_can_be_turned_off():
    with pytest.raises(RuntimeError, match="cannot be exported") as raised:
        transpile.export(Calling(repeats), (X, ints(1, 1)), specialize=False)
    assert marked_line(repeats) in str(raised.value)
    with pytest.raises(TypeError, match="`specialize` must be"):
        transpile.export(Calling(repeats), (X, ints(1, 1)), specialize="all")


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("steps", torch.tensor(1))

    def forward(self, x):
        for _ in range(self.steps):
            x = x.sin()
        self.steps += 1
        return x


def repeats_at_random(x):
    for _ in range(torch.randint(1, 4, ())):
        x = x.sin()
    return x


@pytest.mark.parametrize(
    ("model", "cause"),
    [(Counting(), "`self.steps`, which the model changes"), (Calling(repeats_at_random), "draw")],
)
def test_what_differs_on_every_call_is_never_fixed(model, cause):
    with pytest.raises(RuntimeError, match=f"not used, since it depends on .*{cause}"):
        transpile.export(model, (X,), specialize=True)


class Rotary(nn.Module):
    """Its table grows with the longest input so far, and shrinks again."""

    def __init__(self):
        super().__init__()
        self.longest, self.table = 8, torch.arange(8.0).cos()

    def forward(self, positions):
        if positions.max() >= self.longest:  # here
            self.longest = int(positions.max()) + 1
            self.table = (torch.arange(self.longest) / 2).cos()
        if positions.max() < 8 and self.longest > 8:
            self.longest, self.table = 8, torch.arange(8.0).cos()
        return self.table[positions]


def test_a_cache_that_an_arm_would_grow():
    module, report = specialized(Rotary(), ints(0, 1, 2))
    assert marked_line(Rotary) in report and "`positions`" in report
    torch.testing.assert_close(module(ints(7, 3, 5)), Rotary()(ints(7, 3, 5)))
    with pytest.raises(RuntimeError, match="differs from the example"):
        module(ints(0, 1, 8))


class Remembering(nn.Module):
    def __init__(self, read):
        super().__init__()
        self.read, self.last = read, torch.zeros(2, 12)

    def forward(self, x):
        y = x + self.read(self.last)
        self.last = x * 2
        return y


def test_a_stored_tensor_that_is_never_read():
    model = Remembering(lambda last: last.shape[0])
    module, report = specialized(model, X)
    assert "`self.last` is not stored" in report and not model.last.any()
    torch.testing.assert_close(module(-X), 2 - X)


@pytest.mark.parametrize("read", [lambda last: last[0], lambda last: last.tolist()[0][0]])
def test_a_stored_tensor_that_the_next_call_reads(read):
    with pytest.raises(RuntimeError, match="the model changes `self.last`"):
        transpile.export(Remembering(read), (X,))


def pools_each_sample(x, lengths):
    return torch.stack([row[:length].mean() for row, length in zip(x, lengths, strict=True)])


def pools_listed(x, lengths):
    return torch.cat([x[at, :length] for at, length in enumerate(lengths.tolist())]).softmax(0)


def strides_long_inputs(x, lengths):
    x = x[:, : int(lengths.max())]
    if lengths.max() > 6:
        x = x[:, ::2]
    return x * 2


def lists_tensors(x, lengths):
    x = x * x.new_tensor([[lengths.min()], [x.max()]])
    return x[:, :2] * torch.tensor([[lengths.max(), 1], [x.min(), lengths[0]]])


def counts_classes(x, lengths):
    print(f"{lengths[0]} of {lengths.max().item()}")
    return nn.functional.one_hot(lengths) * x[:, :1]


def stores_columns(x, lengths):
    y, mask = x * torch.div(x.shape[1], 5, rounding_mode="trunc"), torch.arange(12) < lengths[0]
    y[:, mask] = x[:, mask].flip(0)
    y.view(2, 3, 4)[:, ~mask.view(3, 4)] = x[:, :1]
    return y + 1


def scores_a_selection(x, lengths):
    rows = lengths > 2
    return nn.functional.cross_entropy(x[rows], lengths[rows] - 1, reduction="none")


@pytest.mark.parametrize(
    "program",
    [
        pools_each_sample,
        pools_listed,
        strides_long_inputs,
        lists_tensors,
        counts_classes,
        scores_a_selection,
        stores_columns,
    ],
)
def test_sizes_from_inputs_that_need_no_assumption(program):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "transpile")
        module = transpile.export(Calling(program), (X, ints(3, 5))).module()
    for lengths in (ints(3, 5), ints(12, 1), ints(2, 7)):
        torch.testing.assert_close(module(X, lengths), program(X, lengths))


def strides_positive(x):
    if x.sum() > 0:
        x = x[::2, ::2]
    return x * 2


def loops_over_columns(x):
    return sum(x[:, at] for at in range(x.shape[1]))  # here


@pytest.mark.parametrize("strict", [False, True])
def test_a_dynamic_size_that_the_code_fixes(strict):
    shapes = (({1: torch.export.Dim("length")},),)
    with pytest.raises(RuntimeError, match="What to do: narrow `dynamic_shapes`") as raised:
        transpile.export(Calling(loops_over_columns), (X,), dynamic_shapes=shapes, strict=strict)
    assert marked_line(loops_over_columns) in str(raised.value)


def test_arms_that_differ_in_dynamic_sizes(tmp_path):
    shapes = (({0: torch.export.Dim("rows", min=4), 1: torch.export.Dim("columns", min=4)},),)
    program = transpile.export(Calling(strides_positive), (X.view(4, 6),), dynamic_shapes=shapes)
    torch.export.save(program, tmp_path / "model.pt2")
    calls = torch.export.load(tmp_path / "model.pt2").module(), strides_positive
    for x in (X.view(6, 4), -X.view(4, 6), torch.ones(5, 7)):
        torch.testing.assert_close(*(call(x) for call in calls))


def looks_up_an_activation(x):
    return x * {0: 2.0, 11: 3.0}[x[0].argmax().item()]  # here


def test_a_number_that_python_rejects():
    with pytest.raises(RuntimeError, match="(?s)Python needs a number.*What to do") as raised:
        transpile.export(Calling(looks_up_an_activation), (X,))
    assert marked_line(looks_up_an_activation) in str(raised.value)


def multiplies_wrongly(x):
    return x @ x  # here


@pytest.mark.parametrize("strict", [False, True])
def test_an_error_of_torch_gets_its_line(strict):
    with pytest.raises(RuntimeError, match="What to do") as raised:
        transpile.export(Calling(multiplies_wrongly), (X,), strict=strict)
    assert marked_line(multiplies_wrongly) in str(raised.value)


def writes_the_tensor(x, ids):
    array = ids.numpy()[:1]  # here
    ids -= 1
    return x * int(array.sum())


def writes_the_array(x, ids):
    array = ids.numpy()
    array[0] = 5  # here
    return x * ids[0]


def writes_a_tensor_of_the_array(x, ids):
    torch.from_numpy(ids.numpy()).add_(1)  # here
    return x * ids[0]


@pytest.mark.filterwarnings("ignore:The given NumPy array")
@pytest.mark.parametrize(
    "program", [writes_the_tensor, writes_the_array, writes_a_tensor_of_the_array]
)
def test_a_write_to_what_an_array_shares(program):
    with pytest.raises(RuntimeError, match="copy the array first") as raised:
        transpile.export(Calling(program), (X, ints(3, 2)))
    assert marked_line(program) in str(raised.value)


def writes_after_a_copy(x, ids):
    array = ids.numpy().copy()
    array[0] = 5
    ids -= 1
    return x * int(array.sum()) * ids[0]


@torch.no_grad()
def counts_kinds_without_gradients(x, ids):
    return x * len(set(ids.tolist())) - torch.tensor([[1.0], [2.0]])


@pytest.mark.parametrize("program", [writes_after_a_copy, counts_kinds_without_gradients])
def test_what_is_no_write_to_a_constant(program):
    module, _ = specialized(program, X, ints(3, 2))
    torch.testing.assert_close(module(X, ints(3, 2)), program(X, ints(3, 2)))


def test_a_model_of_torchs_layers_alone_gets_their_line():
    model = nn.Sequential(nn.BatchNorm1d(12, momentum=None))
    with pytest.raises(RuntimeError, match=r"torch/nn/\S+:\d+: cannot be exported"):
        transpile.export(model, (X,))
