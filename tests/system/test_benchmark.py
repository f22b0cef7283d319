"""The benchmark's statistics, checks and tables, on made-up times."""

import contextlib
import itertools
import sys
from pathlib import Path

import pytest
import torch

sys.path.append(str(Path(__file__).parents[2]))

from benchmarks import agreement, cases, figures, measure, memory, tables, timing  # noqa: E402
from benchmarks.results import Results  # noqa: E402
from benchmarks.workers import Failed  # noqa: E402

DRIFT = [1, 5, 2, 9, 3]
HITS = {"hit": 2, "miss": 0, "bypass": 0}
NAMES = {"ours": cases.OURS, "hand": cases.HAND, "control": cases.CONTROL}


def row(model="A", size="small", cache=HITS, **times):
    """torch.compile takes 1, on a machine whose speed drifts. None is a crash."""
    times = {cases.TORCH: 1} | {NAMES[name]: time for name, time in times.items()}
    records = {
        variant: {"times": [time * d for d in DRIFT], "cache": cache} if time else {"error": "boom"}
        for variant, time in times.items()
    }
    return figures.Row(cases.Case(model), size, records)


def test_variants_are_compared_within_a_round():
    drifting = row(ours=0.5)
    assert drifting.speed(cases.OURS) == (2, 2, 2)
    drifting.records[cases.OURS]["times"] = [1, 2.5, 2 / 3, 9 / 4, 3 / 100]
    assert drifting.speed(cases.OURS) == pytest.approx((3, 2, 4))


def test_the_mean_is_geometric():
    rows = [row(ours=2), row(ours=1 / 3)]  # their arithmetic mean is 1.75
    assert figures.mean_speed(rows, cases.OURS) == pytest.approx(1.5**0.5)


def test_a_crash_is_shown_and_leaves_no_mean():
    rows = [row("A", ours=0.1), row("B", ours=None)]
    speeds = tables.speeds("", rows, [cases.OURS])
    assert "| B, inference | 3000.00 | failed |" in speeds
    assert "| Geometric mean |  | none |" in speeds
    assert "| B, inference | failed |" in tables.disk_cache(rows, [cases.OURS])
    assert "ours FAILED: boom" in tables.notes({}, rows)


def test_every_lookup_in_the_disk_cache_is_shown():
    rows = [row(ours=1, cache={"hit": 4, "miss": 2, "bypass": 1})]
    assert "| A, inference | 4 / 2 / 1 |" in tables.disk_cache(rows, [cases.OURS])


def test_each_kind_of_site_is_shown_by_its_median():
    assert "| guard | 1.90 (" in tables.microseconds("", {"guard": [1, 1.9, 50]})


@pytest.mark.parametrize(
    "record, cell", [({"ratios": [1, 1.019, 2]}, "| +1.9% ("), ({"error": "boom"}, "| failed |")]
)
def test_the_hook_is_shown_by_its_median_and_must_have_run(record, cell):
    hooked = figures.Row(cases.Case("A"), "small", {cases.REWRITTEN: record})
    assert cell in tables.eager_overhead([hooked])


class Rejecting:
    """A worker that raises `error` on disturbed inputs, or else accepts them."""

    def __init__(self, error):
        self.error = error

    def ask(self, method):
        if method == "outcome" and self.error:
            raise Failed(self.error)
        return method == "disturb" or b"outputs"


@pytest.mark.parametrize(
    "variant, error, passes",
    [
        (cases.OURS, "as eager", True),
        (cases.OURS, "as compiled", True),
        (cases.OURS, "another", False),
        (cases.HAND, "another", True),
        (cases.HAND, None, False),
    ],
)
def test_a_repair_must_keep_the_checks(variant, error, passes):
    errors = {cases.EAGER: "as eager", cases.TORCH: "as compiled", variant: error}
    records = {name: {"times": [1]} for name in errors}
    measure._check_unusual_inputs({name: Rejecting(errors[name]) for name in errors}, records)
    assert ("times" in records[variant], "error" in records[variant]) == (passes, not passes)


def test_the_noise_floor_counts_both_directions():
    assert figures.noise([row(control=1.25), row(control=0.8)]) == pytest.approx([0.2, 0.25])


def test_each_round_has_each_variant_once_in_a_changing_order():
    order = list(timing.interleaved("abc", 30))
    rounds = {tuple(order[start : start + 3]) for start in range(0, 90, 3)}
    assert rounds == set(itertools.permutations("abc"))


def test_a_run_measures_again_unless_it_resumes(tmp_path):
    count = itertools.count()
    runs = [Results(tmp_path, resume).get("a", next, count) for resume in (False, True, False)]
    assert runs == [0, 0, 1]


def test_ours_is_shown_against_the_repair_by_hand():
    speeds = tables.speeds("", [row(ours=0.5, hand=0.4)], [cases.OURS, cases.HAND])
    assert "| ours | by hand | ours / by hand |" in speeds
    assert "| Geometric mean |  | 2.00 | 2.50 | 0.80 |" in speeds


def test_compile_time_and_memory_are_shown_against_torch():
    pair, measured = (cases.TORCH, cases.OURS), row(ours=1)
    measured.records[cases.TORCH] |= {"seconds": 4, "bytes": 2e6}
    measured.records[cases.OURS] |= {"seconds": 2, "bytes": 3e6}
    cold = {measured.case: {cases.TORCH: {"seconds": 10}, cases.OURS: {"seconds": 30}}}
    assert "| 10.0 (4.0) | 30.0 (2.0) | 3.00 (0.50) |" in tables.compile_times(
        cold, [measured], pair
    )
    assert "| 2.00 | 3.00 | 1.50 |" in tables.memory([measured], pair)
    assert "| failed | failed |" in tables.memory([row(ours=None)], pair)


def test_peak_memory_counts_what_a_step_holds_at_once_or_leaves_behind():
    kept = [torch.empty(10**6)]

    def step():
        for _ in range(3):
            torch.empty(1000, dtype=torch.uint8)
        kept.append(torch.empty(64, dtype=torch.uint8))

    assert memory.peak(step, "cpu") == 1064


@pytest.mark.parametrize(
    "change, passes",
    [
        ({"large": 1e3 + 0.1, "noise": -1e-12}, True),
        ({"small": 1.01e-5}, False),
        ({"noise": 1e-6}, False),
        ({"large": float("nan")}, False),
        ({"extra": 0.0}, False),
    ],
)
def test_each_result_is_checked_at_its_own_scale(change, passes):
    wanted = {"large": 1e3, "small": 1e-5, "noise": 1e-12}
    tensors = ({k: torch.tensor(v) for k, v in each.items()} for each in (wanted | change, wanted))
    with contextlib.nullcontext() if passes else pytest.raises(AssertionError):
        agreement.assert_close_at_scale(*tensors)


def test_a_cold_run_replaces_stale_entries_without_writing_over_them(tmp_path):
    new, warm = tmp_path / "new", tmp_path / "warm"
    new.write_text("new")
    warm.write_text("stale")
    with warm.open() as loaded:
        measure._add(str(new), str(warm))
        assert (loaded.read(), warm.read_text()) == ("stale", "new")
