"""Figures stop at a size that can be read, and the work grows as the records do."""

from unittest.mock import Mock

import pytest

from regrad_bench.records import Recipe, RuleSpec
from regrad_bench.report import accuracy, bars, labels, lines, panels, style
from regrad_bench.report.against_setting import against_k
from regrad_bench.report.tables import tables


def test_bars_stop_with_a_note_and_the_table_does_not(make_record):
    records = [make_record(batch=n) for n in range(1, 46)]
    figure = bars.speedup_by_method(records)
    assert len(figure.axes[0].patches) == 40
    assert "Only the first 40 of 45 cells" in " ".join(figure.texts[1].get_text().split())
    assert len(tables(records)[0].rows) == 45


@pytest.mark.parametrize(
    ("draw", "settings", "note"),
    [
        (lines.cosine_by_layer, lambda n: {"batch": n}, "8 of 42 rows of panels"),
        (accuracy.accuracy_by_setting, lambda n: {"keep": n / 50}, "40 of 42 cells of a panel"),
        (
            against_k,
            lambda n: {"rule": RuleSpec("topk", {"k": 1 + n % 2, "other": n % 21})},
            "7 of 21 lines",
        ),
    ],
)
def test_panels_and_lines_stop_with_a_note(make_record, draw, settings, note):
    figure = draw([make_record(measures=["accuracy"], **settings(n)) for n in range(1, 43)])
    assert note in " ".join(figure.texts[1].get_text().split())
    assert figure.get_figheight() < 30


def test_ten_times_the_rules_take_no_more_than_ten_times_the_look_ups(make_record, monkeypatch):
    def look_ups(rules):
        records = [
            make_record(n / 1000, recipe=Recipe(epochs, 0.05, (0, 1)))
            for n in range(1, rules + 1)
            for epochs in (3, 6)
        ]
        monkeypatch.setattr(labels, "settings", counter := Mock(wraps=settings))
        tables(records)
        panels.comparable(records, style.rule_colours(records))
        return counter.call_count

    settings = labels.settings
    assert look_ups(50) <= 10.5 * look_ups(5)
