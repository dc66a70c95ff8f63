"""Which candidate is recommended, from figures that are made up."""

from dataclasses import replace

import pytest

from regrad_bench.advice import candidates
from regrad_bench.advice.candidates import TakenLayers
from regrad_bench.advice.search import Screening, search
from regrad_bench.errors import UserError
from regrad_bench.records import (
    Footprint,
    GradientError,
    Memory,
    Record,
    Speed,
    Speedup,
    StepTimes,
)
from regrad_bench.treatments.catalog import parse_rule

BFLOAT16, CHECKPOINT, LAYOUT = (
    f"dense:{name}=True" for name in ("autocast", "checkpoint", "channels_last")
)
BOTH, SAMPLE, COMPRESSED = "int8:passes=both", "sample:variance=0.1", "compress_saved:bits=4"
MB = 10**6


class Scripted(Screening):
    """`figures` holds (speed-up, peak in MB, error) or a failure's reason, by rule."""

    def __init__(self, cell, figures, wrong=(), again=(), step=0.1):
        self.again = again  # figures that differ when a choice is confirmed
        self.cell, self.wrong, self.step, self.cells, self.checked = cell, wrong, step, [], []
        self.figures = {"dense": (1, 100, 0), LAYOUT: "no convolution"} | figures

    def run(self, cell, measures, checked=False):
        record, rule = Record(cell, "ok", None), str(cell.rule)
        (self.checked if checked else self.cells).append(cell)
        if checked and rule in self.wrong:
            return replace(record, status="wrong", reason="off")
        if checked and rule in self.again:
            self.figures[rule] = self.again[rule]
        if isinstance(found := self.figures.get(rule, (0.5, 100, 0)), str):
            return replace(record, status="error", reason=found)
        speedup, times = Speedup(found[0], 0, 9), StepTimes(self.step, 0, 0)
        return replace(
            record,
            speed=Speed(speedup, speedup, times, times, 2),
            memory=Memory(Footprint(100 * MB, 0), Footprint(found[1] * MB, 0)),
            gradient_error=GradientError(found[2], 0),
        )

    def layers_of(self, rule):
        return TakenLayers(["0"], [])


@pytest.fixture
def scripted(make_jobs, monkeypatch):
    monkeypatch.setattr(candidates, "why_no_bfloat16", lambda *_: "")
    (job,) = make_jobs(rule="dense")
    return lambda *args, **more: Scripted(job.cell, *args, **more)


def chosen(advice):
    return advice.table.rule[advice.table.recommended].tolist()


@pytest.mark.parametrize(
    ("figures", "memory", "expected"),
    [
        ({}, None, "dense"),
        ({BOTH: (1.09, 100, 0.1)}, None, "dense"),
        ({BOTH: (1.2, 100, 0.1), "int8": (1.15, 100, 0)}, None, BOTH),
        ({SAMPLE: (3, 100, 0.31), "int8": (1.5, 100, 0)}, None, "int8"),
        ({BFLOAT16: (1.6, 70, 0.05), BOTH: (1.7, 100, 0.1)}, None, BFLOAT16),
        ({BFLOAT16: (1.6, 70, 0.05), BOTH: (1.8, 100, 0.1)}, None, BOTH),
        ({BFLOAT16: (1.6, 70, 0.05), BOTH: (1.8, 100, 0.1)}, 70 * MB, BFLOAT16),
        ({CHECKPOINT: (0.7, 30, 0), COMPRESSED: (0.9, 25, 0)}, None, "dense"),
        ({CHECKPOINT: (0.7, 30, 0), COMPRESSED: (0.9, 25, 0)}, 50 * MB, COMPRESSED),
        ({f"{COMPRESSED}+{CHECKPOINT}": (0.6, 9, 0)}, 10 * MB, f"{COMPRESSED}+{CHECKPOINT}"),
    ],
)
def test_the_fastest_that_is_accurate_fits_and_beats_what_is_simpler(
    scripted, figures, memory, expected
):
    assert chosen(search(scripted(figures), memory)) == [expected]


def test_nothing_pays(scripted):
    advice = search(scripted({}), None)
    assert (advice.recommended, advice.rules, advice.code) == ("dense", [], "")
    assert "Nothing here pays on this model" in str(advice)


def test_nothing_fits_and_the_lowest_usable_peak_is_named(scripted):
    advice = search(scripted({CHECKPOINT: (0.7, 30, 0), SAMPLE: (1, 20, 5)}), 10 * MB)
    assert (advice.recommended, advice.rules, chosen(advice)) == (None, [], [])
    assert "Nothing fits in 10 MB" in str(advice)
    assert "is 30 MB, with checkpointing" in " ".join(str(advice).split())


def test_a_choice_that_fails_the_check_gives_way(scripted):
    screening = scripted({BOTH: (3, 100, 0), "int8": (2, 100, 0)}, wrong=[BOTH])
    advice = search(screening, None)
    assert chosen(advice) == ["int8"]
    assert [str(cell.rule) for cell in screening.checked] == [BOTH, "int8"]
    assert advice.table.set_index("rule").reason[BOTH].endswith("check: off")


def test_a_lucky_timing_is_not_recommended(scripted):
    advice = search(scripted({BFLOAT16: (1.3, 70, 0)}, again={BFLOAT16: (0.9, 70, 0)}), None)
    assert chosen(advice) == ["dense"]
    assert advice.table.set_index("rule").step_speedup[BFLOAT16] == 0.9


@pytest.mark.parametrize(("speedup", "kept"), [(0.8, False), (0.99, True), (1.3, True)])
def test_later_candidates_take_channels_last_unless_it_loses(scripted, speedup, kept):
    rules = search(scripted({LAYOUT: (speedup, 100, 0)}), None).table.rule[2:]
    assert set(rules.str.contains("channels_last")) == {kept}


def test_every_row_is_a_rule_that_bench_takes(scripted):
    rules = search(scripted({LAYOUT: (1.3, 100, 0)}), MB).table.rule.tolist()
    assert len(set(rules)) == 14
    assert [str(parse_rule(rule)) for rule in rules] == rules


@pytest.mark.parametrize(("step", "trials"), [(0.001, 6), (0.2, 4), (30, 1)])
def test_a_slower_step_gets_fewer_trials(scripted, step, trials):
    search(screening := scripted({}, step=step), None)
    assert {cell.trials for cell in screening.cells[1:]} == {trials}


def test_a_failure_is_a_row_whose_reason_stays_text(scripted):
    advice = search(scripted({BOTH: "out of \x1b[2Jmemory"}), None)
    assert advice.table.set_index("rule").peak_bytes.isna()[BOTH]
    assert 'Int8(passes="both"): out of \\x1b[2Jmemory' in str(advice)


def test_without_a_dense_step_there_is_no_advice(scripted):
    with pytest.raises(UserError, match=r"dense step.*out of memory"):
        search(scripted({"dense": "out of memory"}), None)
