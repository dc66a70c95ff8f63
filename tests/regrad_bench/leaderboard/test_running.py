"""The whole path, on a stand-in task whose trainings take nine steps."""

import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from regrad_bench.execution.identity import digests
from regrad_bench.leaderboard import entries, pages, running
from regrad_bench.leaderboard.board import Board, BoardEntry, EntryKind, Setup
from regrad_bench.leaderboard.committed import committed_results, install_records
from regrad_bench.measure import accuracy
from regrad_bench.plugins.modules import import_file
from regrad_bench.records import RECORDS_FILE, read_records
from regrad_bench.tasks import classification, named

EXACT, STILL = "topk:keep=1", "dense:freeze=fc[12]"
ENTRIES = [
    BoardEntry("half", EntryKind.BASELINE, {"tiny": Setup("dense")}),
    BoardEntry("exact", EntryKind.OURS, {"tiny": Setup(EXACT, ("fc1",))}),
    BoardEntry("still", EntryKind.PUBLISHED, {"tiny": Setup(STILL)}, "it learns", "Doe 2020"),
    BoardEntry(
        "timed",
        EntryKind.BASELINE,
        {"tiny": Setup("dense:autocast=True")},
        has_dense_gradients=True,
    ),
]
MINE = "import regrad\ndef Mine():\n    return regrad.Transform(lambda grad, ctx: {} * grad)\n"
YOURS = Path("results/latest/leaderboard/yours")


@pytest.fixture
def board(tmp_path, monkeypatch):
    """With no record yet."""
    monkeypatch.chdir(tmp_path)
    task = named.NAMED_TASKS["cnn-scratch"] | {"model": "mlp:width=16", "size": 8, "batch": 16}
    monkeypatch.setitem(named.NAMED_TASKS, "tiny", task | {"lr": 0.02, "head_lr": 0.001})
    monkeypatch.setattr(classification, "check_is_cifar_10", lambda *_: None)
    monkeypatch.setattr(pages, "write_pictures", lambda *_: None)
    (folder := tmp_path / "committed").mkdir()
    (folder / RECORDS_FILE).touch()
    board = Board({"tiny": "Tiny"}, ENTRIES, folder, "stripes", "Get the stripes.")
    monkeypatch.setattr(entries, "BOARD", board)
    return board


@pytest.fixture
def trainings(monkeypatch):
    """Of each that is done: its rule or "dense", its seed, its budget and its rate's factor."""
    done, train = [], accuracy.train

    def noted(workload, attach, variant):
        done.append((str(workload.cell.rule) if attach else "dense", *variant))
        return train(workload, attach, variant)

    monkeypatch.setattr(accuracy, "train", noted)
    return done


@pytest.fixture
def command(regrad_command, stripes):
    def run(flags, data=stripes, status=0):
        result = regrad_command(f"leaderboard {flags} --data", data)
        assert result.exit_code == status, result.output
        return result.output

    return run


@pytest.fixture
def with_dense(board, command, trainings, monkeypatch):
    monkeypatch.setattr(entries, "BOARD", replace(board, entries=ENTRIES[:1]))
    command("--all --out made")
    install_records(board, Path("made/entries").iterdir())
    monkeypatch.setattr(entries, "BOARD", board)
    trainings.clear()
    Path("mine.py").write_text(MINE.format(1))
    return board


def test_the_whole_board_is_trained_once_by_the_protocol(board, command, trainings):
    shown = command("--all --out made")
    assert len(set(trainings)) == len(trainings)
    rules = [rule for rule, *_ in trainings]
    assert {rule: rules.count(rule) for rule in rules} == {"dense": 11, EXACT: 8, STILL: 4}
    for rule in EXACT, STILL:
        search = [each[1:] for each in trainings if each[0] == rule][:3]
        assert search == [(0, 0.5, 1), (0, 0.5, 0.5), (0, 0.5, 2)]
    lines = {line.split()[0]: line for line in shown.splitlines() if " × " not in line and line}
    assert "it learns" in lines["still"] and "one seed" not in lines["exact"]
    assert "dense's" in lines["timed"]

    trainings.clear()
    assert command("--all --out made").count(": finished.") == 5
    install_records(board, Path("made/entries").iterdir())
    assert [len(each.cell.recipe.seeds) for each in read_records(board.folder)] == [3, 3, 1, 1]
    assert command("--all --out other").count(": finished.") == 4
    assert command("--all --fresh --dry-run --out unmade").count(": to run.") == 4
    assert not trainings and not Path("unmade").exists()


def test_a_cell_of_regrad_bench_is_the_boards_own(with_dense, command, regrad_command, stripes):
    flags = "--budgets 0.5,1 --measure memory,accuracy --threads 1 --layout channels_last"
    bench = f"bench --task tiny --rule {EXACT} --layers fc1 {flags} --reuse committed --data"
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr("regrad_bench.report.write_report", lambda _: None)
        regrad_command(bench, stripes, "--seeds", 1, "--out", "one")
        regrad_command(bench, stripes, "--seeds", 3, "--out", "three", "--reuse", "one")
        regrad_command(bench, stripes, "--seeds", 1, "--out", "other", "--lr", 0.5)

    left_out, installed = install_records(with_dense, [Path("one"), Path("other")])
    assert "recipe" in left_out and installed == "Installed exact on tiny."
    assert f"{EXACT}, 3 seeds: to run." in command("--all --dry-run")
    install_records(with_dense, [Path("three"), Path("one")])
    assert f"{EXACT}, 3 seeds: finished." in command("--all --dry-run")

    (dropped,) = install_records(replace(with_dense, entries=ENTRIES[:1]), [])
    assert EXACT in dropped and len(committed_results(with_dense)) == 1


def test_a_newcomer_is_shown_among_the_others_and_alone_is_trained(with_dense, command, trainings):
    before = (with_dense.folder / RECORDS_FILE).read_bytes()
    shown = command("--rule mine.py:Mine --layers fc2")
    assert [rule for rule, *_ in trainings] == ["mine.py:Mine"] * 8
    assert "► mine.py:Mine" in shown and "3 entries have no result" in shown

    trainings.clear()
    assert "► mine.py:Mine" in command("--rule mine.py:Mine --layers fc2")
    assert not trainings

    del sys.modules[import_file(Path("mine.py").resolve()).__name__]  # as in a new process
    Path("mine.py").write_text(MINE.format("-1"))
    shown = command("--rule mine.py:Mine --layers fc2")
    assert len(trainings) == 4
    assert "not reached" in next(line for line in shown.splitlines() if "►" in line)
    assert (with_dense.folder / RECORDS_FILE).read_bytes() == before


@pytest.mark.slow
def test_an_interrupted_newcomer_loses_one_training(with_dense, command, trainings, monkeypatch):
    train = accuracy.train

    def interrupted(*arguments):
        if len(trainings) == 6:
            raise KeyboardInterrupt
        return train(*arguments)

    monkeypatch.setattr(accuracy, "train", interrupted)
    command("--rule mine.py:Mine", status=130)
    monkeypatch.setattr(accuracy, "train", train)
    command("--rule mine.py:Mine")
    assert len(set(trainings)) == len(trainings) == 8


def test_a_newcomer_that_fails_is_not_ranked(with_dense, command):
    Path("mine.py").write_text(MINE.format("1 / 0"))
    shown = command("--rule mine.py:Mine", status=1)
    assert "division by zero" in shown and "►" not in shown


@pytest.mark.slow
def test_the_data_is_known_by_its_content(with_dense, command, trainings, stripes, tmp_path):
    impostor = shutil.copytree(stripes, tmp_path / "stripes")
    images = impostor / "train-images-idx3-ubyte"
    images.write_bytes(images.read_bytes()[:-1] + b"\xff")
    assert "other images. Get the stripes." in command("--rule mine.py:Mine", impostor, status=2)
    assert not trainings and not YOURS.exists()

    command("--rule mine.py:Mine", shutil.copytree(stripes, tmp_path / "renamed"))
    assert "dense" not in {rule for rule, *_ in trainings}
    assert {read_records(run)[0].cell.data for run in YOURS.iterdir()} == {"stripes"}


def test_a_changed_recipe_is_not_ranked(with_dense, command):
    named.NAMED_TASKS["tiny"]["epochs"] = 2
    assert "its settings changed" in command("--rule mine.py:Mine", status=2)


@pytest.mark.slow
def test_after_a_release_a_newcomer_still_takes_dense_and_the_board_is_to_run(
    with_dense, command, trainings, monkeypatch
):
    for module in digests, running:
        monkeypatch.setattr(module, "regrad_version", lambda: "9.0")
    command("--rule mine.py:Mine")
    assert {rule for rule, *_ in trainings} == {"mine.py:Mine"}
    assert "dense, 3 seeds: to run." in command("--all --dry-run")


@pytest.mark.parametrize(
    ("flags", "hint"),
    [
        ("--rule int8", "Get the stripes."),
        ("--all --data cifar10", "Get the stripes."),
        ("--task tyny", "Did you mean 'tiny'"),
        ("--layers fc1", "needs --rule"),
        ("--fresh", "needs --all"),
        ("--data here", "need --rule or --all"),
        ("--all --rule int8", "one of"),
        ("--out committed/records.jsonl", "Cannot write"),
    ],
)
def test_bad_flags_get_a_clear_message(board, regrad_command, flags, hint):
    result = regrad_command(f"leaderboard {flags}")
    assert result.exit_code == 2 and hint in result.output
