"""The benchmark's statistics and tables, on made-up times."""

import itertools
import sys
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parents[2]))

from benchmarks import cases, figures, measure, tables, timing  # noqa: E402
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
