"""NumPy, `random` and SciPy inside `forward` run as themselves, once for each call."""

import random
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.programs import _differentiating, assert_same_calls, rewritten, run
from torch import nn
from torch.utils.checkpoint import checkpoint

import transpile

try:
    import scipy.linalg
    import scipy.ndimage
    import scipy.optimize
except ImportError:
    scipy = None

needs_scipy = pytest.mark.skipif(scipy is None, reason="needs SciPy")


def batches(*steps):
    generator = torch.Generator(device="cpu").manual_seed(0)
    made = (torch.randn(2, count, 4, generator=generator, device="cpu") for count in steps)
    return [(x, torch.tensor([x.shape[1], x.shape[1] - at % 3])) for at, x in enumerate(made)]


ALIKE, VARIED = batches(8, 8, 8), batches(8, 8, 10, 7, 12, 9)


class Seeded(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.blank = nn.Linear(4, 4), nn.Parameter(torch.randn(4))
        self.rng, self.own_random = np.random.default_rng(0), random.Random(0)
        np.random.seed(0)
        random.seed(0)

    def states(self):
        own = self.rng.bit_generator.state["state"]["state"] % 2**31
        return (
            own,
            np.random.get_state()[2:],
            hash(random.getstate()),
            self.own_random.getstate()[1],
        )


def with_states(call, subject, args, places):
    """Compares the generators after each call too, also one that raises."""
    observed, footprint = _differentiating(call, subject, args, places)
    return observed | {"generators": subject.states()}, footprint


def checked(program, calls, compiler=transpile.compile, backend="eager", **options):
    new = program if compiler is transpile.compile else rewritten(program)
    expected = run(program, calls, caller=with_states)
    compiled = run(new, calls, backend, compiler=compiler, caller=with_states, **options)
    assert_same_calls(expected, compiled)
    if compiler is transpile.compile:
        transpile.undo(compiled.compiled)
    return compiled


def spans(lengths, steps, rng):
    hidden = np.zeros((len(lengths), steps), dtype=bool)
    shift = np.random.rand(1).item()
    for row, length in enumerate(lengths.tolist()):
        starts = rng.choice(length - 1, int(0.3 * length + shift), replace=False)
        np.put_along_axis(hidden[row], starts, True, 0)
    return hidden


class Recognizer(Seeded):
    def forward(self, x, lengths):
        h = self.layer(x)
        h[torch.tensor(spans(lengths, h.shape[1], self.rng))] = self.blank
        labels = torch.stack([lengths % 3 + 1, lengths % 4 - 1], 1)
        is_label, log_probs = labels > 0, h.log_softmax(-1).transpose(0, 1)
        with torch.backends.cudnn.flags(enabled=False):
            return F.ctc_loss(log_probs, labels.masked_select(is_label), lengths, is_label.sum(1))


class Mixes(Seeded):
    def forward(self, x, lengths):
        share, order = np.random.beta(0.4, 0.4), torch.from_numpy(self.rng.permutation(len(x)))
        noise = torch.FloatTensor(np.random.normal(size=x.shape))
        h = self.layer(share * x + (1 - share) * x[order] + noise)
        return h * random.uniform(0.5, 1) + random.gauss(0, 1) + self.own_random.random()


class Crops(Seeded):
    def forward(self, x, lengths):
        start = np.random.randint(0, 4)
        return self.layer(x)[:, start : start + 3] * random.choice([2, 3, 4])


def box(size, share):
    width, centre = int(size[1] * np.sqrt(share)), np.random.randint(size[1])
    return np.clip(centre - width, 0, 2), np.clip(centre + width, 4, 6)


class Pastes(Seeded):
    def forward(self, x, lengths):
        h, share = self.layer(x), self.rng.beta(1, 1)
        start, end = box(x.size(), share)
        h[:, start:end] = x[:, start:end] * np.sqrt(share) * float(self.rng.choice([1, 2]))
        return h[..., random.sample(range(4), 2)] * self.rng.integers(2, 9).item()


class Tosses(Seeded):
    def forward(self, x, lengths):
        h = self.layer(x)
        if random.random() < 0.5:
            h = h[:, 1:] * np.random.rand()
        return h


class DrawsUnused(Seeded):
    def forward(self, x, lengths):
        x = x * random.uniform(1, 2)  # Dynamo draws this as it traces, until the first break.
        self.rng.random(3)
        return self.layer(x) * (self.rng.random() - self.rng.random())


@pytest.mark.parametrize(
    "program, compiler",
    [
        *((one, transpile.compile) for one in (Recognizer, Mixes, Pastes, DrawsUnused)),
        *((one, torch.compile) for one in (Recognizer, Crops, Tosses)),
    ],
)
def test_draws_are_eager_modes_in_one_graph(program, compiler):
    compiled = checked(program, VARIED, compiler)
    assert compiled.most_graphs_in_a_call == 1
    assert len(compiled.graphs) <= 4


def test_spans_and_the_ctc_loss_under_inductor():
    assert checked(Recognizer, ALIKE[:1] * 2, backend="inductor").most_graphs_in_a_call == 1


class Autocasts(Recognizer):
    def forward(self, x, lengths):
        self.calls = np.random.choice(self.factors).item()
        with torch.autocast("cpu"):
            return self.layer(x).float()[torch.tensor(spans(lengths, x.shape[1], self.rng))].sum()

    factors = [2, 3, 4]


def test_host_code_under_autocast_and_after_a_store():
    assert checked(Autocasts, ALIKE).most_graphs_in_a_call == 1


def test_a_tensor_of_an_array_does_not_warn():
    compiled = torch.compile(rewritten(Recognizer)(), backend="eager")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "To copy construct")
        assert compiled(*ALIKE[0]).isfinite()


class Checks(Seeded):
    def forward(self, x, lengths):
        h = self.layer(x)
        if h[0].isnan().any():
            raise ValueError("first")
        h = h * self.rng.random()
        if h[1].isnan().any():
            raise ValueError("second")
        return h * self.rng.random() * np.random.rand()


class LooksUp(Seeded):
    def forward(self, x, lengths):
        h = self.layer(x) * self.rng.random()
        return h[0].index_select(0, lengths - 1) * self.rng.random()


def spoiled(row):
    x, lengths = ALIKE[0]
    return x.index_fill(0, torch.tensor([row]), torch.nan), lengths


def test_a_check_that_raises_keeps_only_the_draws_before_it():
    compiled = checked(Checks, [ALIKE[0], spoiled(0), spoiled(1), ALIKE[1]])
    assert compiled.most_graphs_in_a_call == 1


def test_an_operator_that_raises_keeps_only_the_draws_before_it():
    calls = [ALIKE[0], (ALIKE[0][0], torch.tensor([1, 99])), ALIKE[1]]
    compiled = checked(LooksUp, calls, backend="aot_eager")
    assert compiled.most_graphs_in_a_call == 1


class DrawsInAnArm(Seeded):
    def forward(self, x, lengths):
        h = self.layer(x) * self.rng.random()
        if h.sum() > 0:
            h = h * np.random.rand()
        return h


class Checkpoints(Seeded):
    def scaled(self, x):
        return self.layer(x * np.random.rand()).sin()

    def forward(self, x, lengths):
        return checkpoint(self.scaled, x * self.rng.random(), use_reentrant=False)


class Shuffles(Seeded):
    def forward(self, x, lengths):
        order = np.arange(4) + int(self.rng.integers(1))
        np.random.shuffle(order)
        return self.layer(x)[..., torch.from_numpy(order)]


def writes(lengths, rng):
    lengths.numpy()[0] = rng.integers(3)
    return 1


class Writes(Seeded):
    def forward(self, x, lengths):
        return self.layer(x) * writes(lengths, self.rng)


class KeepsAScalar(Seeded):
    def forward(self, x, lengths):
        h = self.layer(x) * self.rng.random()
        self.key = self.rng.integers(2)
        return h * {0: 2, 1: 3}[self.key]


class TossesOften(Seeded):
    def forward(self, x, lengths):
        for _ in range(4):
            if np.random.rand() < 0.5:
                x = torch.cat([x, x[:, :1]], 1)
        return self.layer(x)


@pytest.mark.parametrize("program", [DrawsInAnArm, Checkpoints, Shuffles, Writes, KeepsAScalar])
def test_what_cannot_run_ahead_still_draws_as_eager_mode_does(program):
    checked(program, ALIKE)


def test_the_stream_goes_on_when_the_breaks_return():
    assert len(checked(TossesOften, ALIKE * 4).graphs) <= 8


NOISE = np.random.default_rng(0)


def from_a_global():
    return NOISE.random()


class Rebinds(Seeded):
    def __init__(self):
        super().__init__()
        self.rebind(None, None)
        self.register_forward_hook(self.rebind)

    @torch.compiler.disable
    def rebind(self, *_):
        global NOISE
        NOISE = self.rng = np.random.default_rng(self.rng.integers(99))

    def forward(self, x, lengths):
        return self.layer(x) * from_a_global()


def test_a_generator_may_be_replaced_between_calls():
    checked(Rebinds, ALIKE)


class Matcher(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Buffer(torch.full((), 2.0))

    @torch.no_grad()
    def forward(self, h, targets):
        return scipy.optimize.linear_sum_assignment(self.weight * torch.cdist(h, targets).cpu())


class Matches(Seeded):
    def forward(self, x, lengths):
        h = self.layer(x[0, :7] if len(x[0]) < 9 else x[0, :8])
        rows, columns = Matcher()(h, x[1])
        return (h[torch.as_tensor(rows)] - x[1, torch.as_tensor(columns)]).abs().sum()


class Distances(Seeded):
    def forward(self, x, lengths):
        distances = scipy.ndimage.distance_transform_edt((x > 0).cpu().numpy())
        return self.layer(x) * torch.from_numpy(distances).float()


@needs_scipy
@pytest.mark.parametrize("program, backend", [(Matches, "aot_eager"), (Distances, "eager")])
def test_scipy_is_in_one_graph(program, backend):
    assert checked(program, VARIED, backend=backend).most_graphs_in_a_call == 1


class Selects(Seeded):
    def forward(self, x, lengths):
        h = (self.layer(x)[0, :4] + 9 * torch.eye(4)) * (lengths[0] == lengths[1])
        return h @ torch.from_numpy(scipy.linalg.orth(h.detach().numpy())).abs()


@needs_scipy
def test_a_result_of_another_size_brings_the_break_back():
    refusals = checked(Selects, ALIKE).refusals
    assert any("depend on the values" in refusal for refusal in refusals)


class Stores(Seeded):
    def forward(self, x, form):
        h = self.layer(x)
        mask = h[..., 0] > 0
        if form == 0:
            h[mask] = self.blank
        elif form == 1:
            h[:, mask[0]] = self.blank * h[:, :1].sum(-1, keepdim=True)
        else:
            h[..., h[0, 0] > 0] = self.blank[:1]
        return h.sin()


@pytest.mark.parametrize("form", range(3))
def test_a_vector_that_is_stored_under_a_mask_gets_its_gradient(form):
    calls = [(x, form) for x, _ in ALIKE]
    assert checked(Stores, calls, backend="aot_eager").most_graphs_in_a_call == 1


class Aligns(Seeded):
    def forward(self, x, lengths, options):
        log_probs = self.layer(x).log_softmax(-1).transpose(0, 1)
        labels = torch.tensor([[1, 1, 1, 1], [2, 3, 1, 0]])
        return F.ctc_loss(log_probs, labels, lengths, torch.tensor([4, 0]), **options)


@pytest.mark.parametrize(
    "options", [{"reduction": "none", "zero_infinity": True}, {"reduction": "sum"}]
)
def test_the_ctc_loss_with_impossible_and_bad_lengths(options):
    calls = [(ALIKE[0][0], torch.tensor(row), options) for row in ([8, 5], [4, 8], [9, 8])]
    assert checked(Aligns, calls, backend="aot_eager").most_graphs_in_a_call == 1


class BreaksUnderFlags(Seeded):
    def forward(self, x, lengths):
        h = x * self.rng.random()
        with torch.backends.cudnn.flags(enabled=False):
            return self.layer(h) * torch.compiler.disable(lambda: torch.backends.cudnn.enabled)()


def test_cudnns_flags_are_set_for_code_that_leaves_the_graph():
    checked(BreaksUnderFlags, ALIKE)
