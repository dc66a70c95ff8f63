"""`regrad compare`, on the report's made-up records."""

import re
import shlex
from dataclasses import replace
from statistics import fmean, stdev

import pytest

from made_up_records import build_budgeted, exact_curve
from regrad_bench import records as r
from regrad_bench.compare import compare_runs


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


def test_a_cell_is_the_same_however_many_trials_timed_it(record):
    fixed = timed(replace(record, cell=replace(record.cell, trials=6)), 3)
    assert found(record, fixed) == [("unclear", "step speed-up")]


@pytest.mark.parametrize("speedup", [0.5, 1.5 / 1.1, 1.49, 1.5 * 1.1])
def test_single_runs_give_no_verdict_on_speed(record, speedup):
    assert found(record, timed(record, speedup, width=0)) == [("unclear", "step speed-up")]


@pytest.mark.parametrize(
    ("recorded", "shown"),
    [
        ("regrad bench 'my grid.toml'", ["regrad", "bench", "my grid.toml"]),
        ("regrad bench a; touch $(b)", ["regrad", "bench", "a;", "touch", "$(b)"]),
        ("touch b", ["regrad", "bench", "GRID"]),
        ("regrad bench '", ["regrad", "bench", "GRID"]),
    ],
)
def test_the_command_that_makes_repeats_is_given(regrad_command, make_run, record, recorded, shown):
    record = replace(record, environment=replace(record.environment, command=recorded))
    result = regrad_command("compare", make_run(record), make_run(timed(record, 1)))
    assert f"do {shlex.join(shown)} --out runs/before/$n; done" in result.output
    assert result.exit_code == 0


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


def test_a_lost_round_or_victim_is_missing(make_pruned, make_attacked):
    pruned, attacked = make_pruned(), make_attacked("dense", 12)
    cut = replace(pruned, pruning=replace(pruned.pruning, rounds=pruned.pruning.rounds[:1]))
    assert found(pruned, cut) == [("only in A", "round 2")]
    cut = replace(attacked, transfer=attacked.transfer[:2])
    assert found(attacked, cut) == [("only in A", "success on victim")]
    assert found(attacked, replace(attacked, transfer=())) == [("only in A", "transfer")]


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
    poor = make_run(trained(record, 0.42, 0.43))
    for arguments, code, words in [
        ((base, base), 0, "1 cell in both runs: no change beyond the noise."),
        ((base, slow), 0, "time +10.0%, but timed once"),
        ((base, slow, "--strict"), 1, "1 unclear"),
        ((base, poor), 1, "-40.0 points"),
        ((poor, base), 0, "1 better"),
        ((more, base), 1, "batch 8"),
        ((base, make_run(replace(record, memory=None))), 1, "1 only in A"),
        ((more, base, "--allow-missing"), 0, "1 only in A"),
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


@pytest.mark.parametrize(
    ("before", "after", "verdicts"),
    [
        (0.2, 0.5, ["worse"]),
        (0.5, 0.2, ["better"]),
        (0.2, 0.3, ["unclear"]),
        (0.2, 0.22, []),
        (0, 1e-6, []),
    ],
)
def test_the_gradients_error_is_judged(record, before, after, verdicts):
    a, b = (replace(record, gradient_error=r.GradientError(x, x)) for x in (before, after))
    assert found(a, b) == [(verdict, "gradient error") for verdict in verdicts]
    assert found(a, record) == [("only in A", "gradient_error")]


@pytest.mark.parametrize(
    ("cost", "seeds", "verdicts"),
    [
        (1.0, (0, 1, 2), ["worse"]),
        (0.25, (0, 1, 2), ["better"]),
        (0.54, (0, 1, 2), ["unclear"]),
        (0.51, (0, 1, 2), []),
        (1.0, (0,), ["unclear"]),
    ],
)
def test_slower_steps_to_the_same_scores_are_a_change(cost, seeds, verdicts):
    dense = exact_curve([0.6, 0.7, 0.8], seeds=seeds)
    a, b = (
        build_budgeted(dense, exact_curve([0.62, 0.72, 0.82], each, seeds=seeds))
        for each in (0.5, cost)
    )
    assert found(a, b) == [(verdict, "speed-up to accuracy") for verdict in verdicts]
