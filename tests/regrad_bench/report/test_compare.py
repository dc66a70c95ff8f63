"""`regrad compare`, on the report's made-up records."""

import re
from dataclasses import replace
from itertools import combinations
from statistics import fmean, stdev

import numpy as np
import pytest
from scipy import stats

from regrad_bench import records as r
from regrad_bench.compare import Verdict, compare_runs, noise
from regrad_bench.measure.speed import summarise


def found(a, b):
    """Of one record or a list on each side."""
    a, b = (side if isinstance(side, list) else [side] for side in (a, b))
    return [(change.verdict, change.measure) for change in compare_runs(a, b, 0.05).changes]


def timed(record, speedup, width=0.01):
    step = r.Speedup(speedup, speedup * (1 - width), speedup * (1 + width))
    return replace(record, speed=replace(record.speed, step=step))


def trained(record, *accuracies):
    trainings = tuple(r.Training(seed, a, a == 0, ()) for seed, a in enumerate(accuracies))
    scores = r.Scores(fmean(accuracies), stdev(accuracies) if trainings[1:] else None, trainings)
    return replace(record, accuracy=replace(record.accuracy, rule=scores))


@pytest.fixture
def record(make_record):
    return timed(make_record(), 1.5)


def test_simulated_runs_show_a_tenth_in_one_cell_of_twelve_and_little_else(make_record):
    """Steps scatter by 2% with stalls, builds and cells by 1%, and machines by 20%."""
    random, cells = np.random.default_rng(0), [make_record(batch=n, measures=[]) for n in range(12)]

    def cell(record, slowdown):
        shape = (12, 4, 2)  # builds, pairs and sides
        times = random.lognormal(0, 0.02, shape) * random.choice([1] * 19 + [2], shape)
        times *= random.lognormal(0, 0.01, (12, 1, 2))
        times *= random.lognormal(0, 0.2) * np.array([1.5, slowdown * random.lognormal(0, 0.01)])
        builds = [
            [[r.StepTimes(0.3 * t, 0.6 * t, 0.1 * t) for t in pair] for pair in build]
            for build in times
        ]
        return replace(record, speed=summarise(builds))

    runs = [([cell(each, 1) for each in cells], cell(cells[0], 1.1)) for _ in range(7)]
    hits = alarms = 0
    for (before, _), (same, slowed) in combinations(runs, 2):  # 21 times
        after = [slowed, *same[1:]]
        changes = compare_runs(before, after, 0.05).changes
        claims = {(c.verdict, c.record.cell.batch) for c in changes if c.verdict != Verdict.UNCLEAR}
        hits += (Verdict.WORSE, 0) in claims
        alarms += bool(claims - {(Verdict.WORSE, 0)})
    assert hits >= 18
    assert alarms <= 1


@pytest.mark.parametrize("pairs", [10, 30, 200])
def test_the_error_read_from_an_interval_is_that_of_the_median(pairs):
    logs = np.sort(np.random.default_rng(0).normal(0, 0.05, (2000, pairs)))
    low, high = map(int, stats.quantile_test(range(pairs)).confidence_interval(0.95))
    errors = [noise.log_error(r.Speedup(1, *np.exp(row[[low, high]])), pairs) for row in logs]
    assert 0.95 < fmean(errors) / np.median(logs, axis=1).std() < 1.25


@pytest.mark.parametrize(
    ("speedup", "width", "verdicts"),
    [
        (1.5 / 1.1, 0.01, ["worse"]),
        (1.5 * 1.1, 0.01, ["better"]),
        (1.5 / 1.04, 0, []),  # certain, but within the tolerance
        (1.5 / 1.1, 0.2, ["unclear"]),
        (1.5, 0.2, ["unclear"]),  # no difference, yet no proof of that
    ],
)
def test_speed(record, speedup, width, verdicts):
    changes = found(timed(record, 1.5, width), timed(record, speedup, width))
    assert changes == [(verdict, "step speed-up") for verdict in verdicts]


def test_what_would_count_alone_does_not_as_one_cell_in_fifty(make_record):
    before = [timed(make_record(batch=n), 1.5, 0.03) for n in range(50)]
    after = [timed(before[0], 1.5 / 1.07, 0.03), *before[1:]]
    assert found(before[:1], after[:1]) == [("worse", "step speed-up")]
    assert found(before, after) == [("unclear", "step speed-up")]


@pytest.mark.parametrize(
    ("before", "after", "verdicts"),
    [
        ((0.90, 0.91, 0.92), (0.86, 0.87, 0.88), ["worse"]),
        ((0.86, 0.87, 0.88), (0.90, 0.91, 0.92), ["better"]),
        ((0.90, 0.91, 0.92), (0.89, 0.90, 0.91), ["unclear"]),
        ((0.9, 0.9, 0.9), (0.899, 0.899, 0.899), []),
        ((0.90, 0.901, 0.902), (0.85,), ["worse"]),
        ((0.9,), (0.85,), ["unclear"]),
        ((0.9,), (0.5,), ["worse"]),
        ((0.9,), (0.9,), []),
        ((0.9, 0.9, 0.9), (0.9, 0.9, 0), ["worse"]),  # diverged
    ],
)
def test_accuracy(record, before, after, verdicts):
    changes = found(trained(record, *before), trained(record, *after))
    assert changes == [(verdict, "accuracy") for verdict in verdicts]


def test_memory_that_auto_may_have_moved_is_unclear(record):
    def grown(factor, **more):
        rule = replace(record.memory.rule, peak_bytes=int(factor * record.memory.rule.peak_bytes))
        return replace(record, memory=replace(record.memory, rule=rule), **more)

    assert found(record, grown(1.02)) == []
    assert found(record, grown(1.1)) == [("worse", "peak memory")]
    assert found(record, grown(1.1, methods={"fc": "hooks"})) == [("unclear", "peak memory")]
    assert found(record, grown(2, methods={"fc": "hooks"})) == [("worse", "peak memory")]


def test_transfer_takes_a_sign_test_over_the_images(make_attacked):
    # Six images lost and none won: p = 2 / 64, and twice that for the two models.
    assert found(make_attacked("dense", 12), make_attacked("dense", 6)) == []
    changes = found(make_attacked("dense", 12), make_attacked("dense", 5))
    assert changes == [("worse", "success on victim")]


def test_pruning_is_compared_round_by_round(make_pruned):
    before = make_pruned(measures=["memory"])
    first, last = before.pruning.rounds
    rounds = replace(first, size=replace(first.size, parameters=3000)), last
    after = replace(before, pruning=replace(before.pruning, rounds=rounds))
    assert found(before, after) == [("worse", "round 1 parameters")]


@pytest.mark.parametrize("status", ["unsupported", "error", "wrong"])
def test_status(record, make_record, status):
    failed = make_record(status=status)
    assert found(record, failed) == [("worse", "status")]
    assert found(failed, record) == [("better", "status")]
    assert found(failed, failed) == []


def test_cells_match_whatever_their_order_and_seeds(make_record):
    def cell(settings, seeds, **more):
        rule, recipe = r.RuleSpec("topk", settings), r.Recipe(3, 0.05, seeds)
        return make_record(rule=rule, recipe=recipe, **{"measures": ["memory"]} | more)

    before = [cell({"a": 1, "b": 2}, (0,)), cell({}, (0,)), cell({}, (0,)), cell({"c": 1}, (0,))]
    after = [cell({"c": 1}, (0,), measures=[]), cell({}, (0,)), cell({"b": 2.0, "a": 1}, (0, 1))]
    assert found(before, [*after, cell({"c": 2}, (0,))]) == [
        ("only in A", "memory"),
        ("only in A", "cell"),
        ("only in B", "cell"),
    ]


def test_exit_codes(regrad_command, make_run, record, make_record):
    base, slow = make_run(record), make_run(timed(record, 1.5 / 1.1))
    more, other = make_run(record, make_record(batch=8)), make_run(make_record(batch=8))
    for arguments, code, words in [
        ((base, base), 0, "1 cell in both runs: no change beyond the noise."),
        ((base, slow), 1, "time +10.0%"),
        ((slow, base), 0, "1 better"),
        ((base, slow, "--tolerance", 15), 0, "no change"),
        ((more, base), 0, "batch 8"),
        ((more, base, "--strict"), 1, "1 only in A"),
        ((base, more, "--strict"), 0, "1 only in B"),
        ((base, other), 2, "no cell in common"),
        ((base, make_run()), 2, "B has 0"),
        ((base, base / "nothing"), 2, "is not a run"),
        ((base, base, "--tolerance", "nan"), 2, "--tolerance takes"),
    ]:
        result = regrad_command("compare", *arguments)
        assert (result.exit_code, words in result.output) == (code, True), result.output
        assert "Warning" not in result.output


def test_other_hardware_threads_and_versions_are_warned_of(regrad_command, make_run, record):
    versions = record.environment.versions | {"torch": "3.0"}
    machine = replace(record.environment, cpu="Other", threads=8, gpu="H100", versions=versions)
    other = replace(record, environment=machine)
    result = regrad_command("compare", make_run(record), make_run(other))
    hardware, software = result.stderr.splitlines()
    assert hardware.endswith("processor Example CPU → Other; threads 2 → 8; GPU none → H100.")
    assert software.endswith(": torch 2.9.0 → 3.0.")
    assert result.exit_code == 0


def test_hostile_names_send_nothing_to_the_terminal(regrad_command, make_run, make_record, hostile):
    failed = make_record(model=hostile, status="error", reason=hostile)
    failed = replace(failed, environment=replace(failed.environment, cpu=hostile))
    run = make_run(make_record(model=hostile))
    for other in make_run(failed), hostile:
        output = regrad_command("compare", run, other).output
        assert r"\x1b[2J\u202e" in output  # click would drop a raw one from a pipe
        assert not re.search("[\x1b\u202e\r]", output)
