from dataclasses import replace

import pytest

from regrad_bench import records as r
from regrad_bench.measure.accuracy import scores_of
from regrad_bench.papers import criteria

OURS, OTHER = criteria.Setting("topk:k=1"), criteria.Setting("dense")
HOLDS, IN_PART, FAILS = "holds", "holds in part", "does not hold"
UNTESTED = "not tested at this scale"


@pytest.fixture
def pair(make_jobs, environment):
    """Records of the rule and of dense, with the fields that `measured` makes of each value."""
    cells = [job.cell for job in make_jobs(rule=["topk:k=1", "dense"])]

    def make(measured, *values, **cell):
        return [
            r.Record(replace(each, **cell), "ok", environment, **measured(value))
            for each, value in zip(cells, values, strict=False)
        ]

    return make


def trained(percents):
    scores = scores_of(
        [r.Training(i, each / 100, each == 0, ()) for i, each in enumerate(percents)]
    )
    return {"accuracy": r.Accuracy(scores, scores)}


def timed(interval):
    speedup, times = r.Speedup(sum(interval) / 2, *interval), r.StepTimes(1, 1, 1)
    return {"speed": r.Speed(speedup, speedup, times, times, 10)}


def attacked(hits):
    ranks = tuple(1 if image in hits else 2 for image in range(100))
    decoys = [r.Transfer("b", 0, 20, 0, (1,) * 100), r.Transfer("a", 0, 100, 0, (1,) * 100)]
    return {"transfer": (*decoys, r.Transfer("b", 0, 100, 0, ranks))}


@pytest.mark.parametrize(
    ("ours", "matches", "beats"),
    [
        ([97.8, 96.8, 98.8], HOLDS, FAILS),
        ([97.8, 96.8, 98.7], FAILS, FAILS),
        ([98, 97, 99], HOLDS, FAILS),
        # Gains of g − 0.1, g and g + 0.1 have an interval of g ± 4.303 · 0.1 / √3 = g ± 0.248.
        ([98.14, 97.24, 99.34], HOLDS, IN_PART),
        ([98.16, 97.26, 99.36], HOLDS, HOLDS),
        ([99, 99], UNTESTED, UNTESTED),
    ],
)
def test_verdicts_on_accuracy(pair, ours, matches, beats):
    records = pair(trained, ours, [98, 97, 99][: len(ours)])
    assert criteria.matches(OURS, OTHER, 0.2).judge(records).verdict == matches
    assert criteria.beats(OURS, OTHER).judge(records).verdict == beats


def test_our_figure_has_its_spread(pair):
    finding = criteria.beats(OURS, OTHER).judge(pair(trained, [1, 2, 3], [10, 10, 10]))
    assert finding.ours == "2.00 ± 1.00% against 10.00 ± 0.00%"


@pytest.mark.parametrize(
    ("percents", "verdict"), [([9, 9, 19], HOLDS), ([9, 9, 21], FAILS), ([9], UNTESTED)]
)
def test_one_seed_that_learns_is_enough_to_refute(pair, percents, verdict):
    assert criteria.stays_under(OURS, 20).judge(pair(trained, percents)).verdict == verdict


@pytest.mark.parametrize(
    ("interval", "backward", "step"),
    [((8, 9), HOLDS, HOLDS), ((1.5, 12), IN_PART, IN_PART), ((0.9, 3), FAILS, FAILS)],
)
def test_verdicts_on_speed(pair, interval, backward, step):
    records = pair(timed, interval, (2, 3))
    assert criteria.speeds_up_backward(OURS, 10).judge(records).verdict == backward
    assert criteria.steps_faster(OURS, OTHER).judge(records).verdict == step


@pytest.mark.parametrize(
    ("ours", "other", "published", "verdict"),
    [
        (range(10), range(4), 6.6, HOLDS),  # six won and none lost: p = 2/64
        (range(9), range(4), 6.6, IN_PART),  # five: p = 2/32
        (range(10), range(4), 20, IN_PART),
        (range(6), range(4), 6.6, FAILS),
        (range(4), range(20), 6.6, FAILS),
        (range(4), range(0), 6.6, UNTESTED),
    ],
)
def test_verdicts_on_transfer(pair, ours, other, published, verdict):
    records = pair(attacked, ours, other, attack=r.Attack(("a", "b"), 100, 100))
    assert criteria.transfers_better(OURS, OTHER, 1, published).judge(records).verdict == verdict


def test_a_cell_that_failed_or_is_missing_gives_no_verdict(pair):
    ours, other = pair(trained, [1, 2, 3], [1, 2, 3])
    judge = criteria.matches(OURS, OTHER, 1).judge
    assert judge([other]) == ("not run", UNTESTED)
    assert judge([replace(ours, status="wrong"), other]) == ("a cell ended as `wrong`", UNTESTED)


def test_divergence_counts_against_the_rule_but_never_for_it(pair):
    judge = criteria.matches(OURS, OTHER, 1).judge
    assert judge(pair(trained, [90, 90, 0], [90, 90, 90])).verdict == FAILS
    assert judge(pair(trained, [70, 70, 70], [90, 90, 0])).verdict == UNTESTED
