from dataclasses import replace

from made_up_records import build_budgeted, exact_curve
from regrad_bench.records import GradientError, RuleSpec
from regrad_bench.report.closing_table import MAX_ROWS, WIDTH, closing_table
from regrad_bench.report.tables import tables


def parts(records):
    """The headers' words, each row's words, and the notes."""
    table, _, notes = closing_table(records).partition("\n\n")
    lines = table.splitlines()[1:]
    rule = next(at for at, line in enumerate(lines) if line.startswith("--"))
    return " ".join(lines[:rule]).split(), [line.split() for line in lines[rule + 1 :]], notes


def test_what_is_constant_or_empty_has_no_column(make_record):
    records = [make_record(0.25, measures=["speed", "memory"]), make_record(0.1, measures=[])]
    headers, rows, _ = parts(records)
    assert rows == [
        ["topk:keep=0.25", "2e-07", "2.00×", "1.50×", "0.75"],
        ["topk:keep=0.1", "2e-07", "–", "–", "–"],
    ]
    assert headers == ["rule", "error", "backward", "step", "memory", "speed-up", "speed-up"]
    assert closing_table(records).startswith("resnet18, 32 px, batch 64, method: auto\n")


def test_trained_cells_follow_in_a_table_of_their_own(make_record):
    records = [make_record(model="mlp"), make_record(measures=["speed"])]
    untrained, trained, _ = (each.split() for each in closing_table(records).split("\n\n"))
    assert (untrained[0], untrained[-1]) == ("resnet18,", "1.50×")
    assert (trained[0], trained[-2:]) == ("mlp,", ["82.5%", "90.0%"])


def test_other_settings_show_only_where_they_tell_cells_apart(make_record):
    records = [make_record(batch=8), make_record(batch=16), make_record(0.1, batch=32)]
    assert [row[1:3] for row in parts(records)[1]] == [
        ["batch", "8"],
        ["batch", "16"],
        ["2e-07", "5.00×"],
    ]


def test_a_large_run_is_cut_but_keeps_its_failures(make_record):
    records = [make_record(1 / n, measures=[]) for n in (1, 2, 4, 5) for _ in range(10)]
    _, rows, notes = parts([*records, make_record(status="wrong")])
    assert (len(rows), rows[-1][1]) == (MAX_ROWS, "wrong")
    assert "11 more cells" in notes.replace("\n", " ")


def test_long_names_are_wrapped_and_hostile_ones_spelled_out(make_record, hostile):
    rule = RuleSpec.sum([RuleSpec("int8", {"passes": "both"}), RuleSpec("sample", {"keep": 0.1})])
    records = [make_record(model="m" * 200), make_record(rule=rule, model=hostile, method="hooks")]
    text = closing_table([*records, replace(records[0], status="unsupported")])
    assert max(map(len, text.splitlines())) <= WIDTH
    assert text.count("m") > 400 and text.replace("\n", "").isprintable()


def test_a_speed_up_to_a_lower_accuracy_says_so():
    dense = exact_curve([0.6, 0.7, 0.8])
    same, short = (
        closing_table([build_budgeted(dense, exact_curve(means, cost=0.5))])
        for means in ([0.6, 0.7, 0.8], [0.5, 0.6, 0.7])
    )
    assert "at 70.0%" in short and " at " not in same


def test_an_attack_shows_its_success(make_attacked):
    assert parts([make_attacked("dense", 5)])[1][0][-1] == "25%"


def test_the_gradients_error_is_shown_and_explained_where_it_was_measured(make_record):
    plain = make_record(measures=[])
    measured = replace(plain, gradient_error=GradientError(0.125, 0.25))
    _, rows, notes = parts([measured])
    assert rows[0][-1] == "0.25"
    assert "halving the batch" in notes and "halving the batch" in tables([measured])[0].note
    assert "halving" not in closing_table([plain]) + tables([plain])[0].note
