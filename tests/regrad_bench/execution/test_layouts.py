from dataclasses import replace
from itertools import cycle
from unittest.mock import Mock

import pytest
from torch import nn

from regrad_bench.execution.layouts import Choice, Layouts, choose_layout
from regrad_bench.measure import speed
from regrad_bench.records import Record, StepTimes


class Viewing(nn.Conv2d):
    def forward(self, images):
        return super().forward(images).view(len(images), -1)


@pytest.fixture
def choose(make_jobs, few_pairs, monkeypatch):
    def choose(model, timed):
        monkeypatch.setattr("regrad_bench.tasks.classification.build_model", lambda *_, **__: model)
        monkeypatch.setattr("torch.set_num_threads", Mock())
        return choose_layout(make_jobs()[0], timed, 1).layout

    return choose


@pytest.mark.parametrize(
    ("channels_last", "expected"),
    [
        ([0.5], "channels_last"),
        ([1.01], "channels_last"),  # a near tie
        ([1.5] * 8 + [0.9] * 6, "channels_last"),  # noise
        ([1.2], "contiguous"),
    ],
)
def test_only_a_clear_lead_changes_the_layout(choose, monkeypatch, channels_last, expected):
    times = {"contiguous": cycle([1.0]), "channels_last": cycle(channels_last)}
    monkeypatch.setattr(
        speed, "timed_step", lambda work: lambda: StepTimes(0, next(times[work.layout]), 0)
    )
    assert choose(nn.Sequential(nn.Conv2d(1, 4, 3), nn.Flatten()), timed=True) == expected


def test_two_trials_without_a_lead_end_the_timing(choose, monkeypatch):
    monkeypatch.setattr(speed, "timed_step", build := Mock(return_value=lambda: StepTimes(0, 1, 0)))
    assert choose(nn.Sequential(nn.Conv2d(1, 4, 3), nn.Flatten()), timed=True) == "channels_last"
    assert build.call_count == 2 * 2


def test_no_clock_is_read_unless_speed_is_measured_and_there_is_a_choice(
    choose, make_jobs, monkeypatch
):
    size = make_jobs()[0].cell.size
    monkeypatch.setattr(speed, "timed_step", None)
    assert choose(nn.Sequential(nn.Conv2d(1, 4, 3), nn.Flatten()), timed=False) == "channels_last"
    assert (
        choose(nn.Sequential(nn.Flatten(), nn.Linear(size * size, 4)), timed=True) == "contiguous"
    )
    assert choose(nn.Sequential(nn.Conv2d(1, 2, 1), Viewing(2, 4, 3)), timed=True) == "contiguous"


@pytest.mark.parametrize(
    ("was_timed", "measure", "expected"),
    [
        (True, "speed", Choice("contiguous", True)),
        (None, "speed", Choice("contiguous", True)),
        (False, "memory", Choice("contiguous", False)),
        (False, "speed", None),
    ],
)
def test_a_finished_layout_is_kept_unless_speed_needs_a_timed_one(
    make_jobs, environment, was_timed, measure, expected
):
    done, left = make_jobs(rule=["topk:k=1", "topk:k=2"], measure=measure)
    record = Record(done.cell, "ok", environment, layout="contiguous", layout_timed=was_timed)
    layouts = Layouts([left], [(done, record)], None)
    assert layouts.of(left) == expected
    assert layouts.of(replace(left, cell=replace(left.cell, batch=3))) is None
