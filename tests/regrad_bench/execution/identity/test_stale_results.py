"""Resuming and --reuse after a change, with cells in processes of their own."""

import json
import os
import shutil
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from PIL import Image

from regrad_bench.cli import main
from regrad_bench.config.grid import load_blocks
from regrad_bench.data import load_data, loading
from regrad_bench.data.sources import identify_data
from regrad_bench.execution import isolation
from regrad_bench.execution.identity.changes import differences, mixed
from regrad_bench.execution.identity.digests import digests_of
from regrad_bench.execution.planning import plan_jobs
from regrad_bench.measure import accuracy
from regrad_bench.papers.attack.settings import AttackBlock
from regrad_bench.records import RECORDS_FILE, Record, read_records

RUN = Path("run")
FILES = {
    "net.py": """
import torch
from torch import nn
def build(num_classes, token=""):
    import widths
    first = nn.Linear(64, widths.HIDDEN)
    first.bias.data = torch.load("bias.pt").repeat(widths.HIDDEN)
    return nn.Sequential(nn.Flatten(), first, nn.Linear(widths.HIDDEN, num_classes))
""",
    "widths.py": "HIDDEN = 8",
    "rule.py": """
import json, pathlib, regrad
def build():
    return regrad.TopK(**json.loads(pathlib.Path("rule.json").read_text()))
""",
    "rule.json": '{"k": 2}',
    "source.py": """
import numpy, torch
def load():
    images = torch.from_numpy(numpy.load("images.npy"))
    return torch.utils.data.TensorDataset(images, torch.arange(40) % 2)
""",
}
CELL = "--model net.py:build --rule rule.py:build --data source.py:load --method hooks --batch 8"
EDITS = {
    "the model's net.py": lambda: Path("net.py").write_text(FILES["net.py"] + "\nMORE = 1"),
    "the model's widths.py": lambda: Path("widths.py").write_text("HIDDEN = 16"),
    "the model's weights or configuration": lambda: torch.save(torch.ones(1), "bias.pt"),
    "the rule's weights or configuration": lambda: Path("rule.json").write_text('{"k": 3}'),
    "the data's images": lambda: np.save("images.npy", np.zeros((40, 1, 8, 8), np.uint8)),
}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr("regrad_bench.report.write_report", Mock())
    write_project()
    load_data.cache_clear()


def write_project():
    for name, text in FILES.items():
        Path(name).write_text(text)
    torch.save(torch.zeros(1), "bias.pt")
    np.save("images.npy", np.random.default_rng(0).integers(256, size=(40, 1, 8, 8), dtype="u1"))


@pytest.fixture(scope="module")
def regrad():
    """The commands share one server of workers, which saves importing torch for each."""

    def run(line):
        result = CliRunner().invoke(main, line.split(), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.output

    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(isolation.worker, "close", lambda: None)
        yield run
    isolation.worker.close()


def photos(folder, shade):
    for label in (0, 1):
        Path(folder, str(label)).mkdir(parents=True, exist_ok=True)
        for number in range(10):
            Image.new("L", (8, 8), shade * label).save(Path(folder, str(label), f"{number}.bmp"))
    load_data.cache_clear()
    return str(folder)


@pytest.mark.parametrize("what", EDITS)
def test_a_change_is_named_and_run_anew_and_undoing_it_brings_the_record_back(regrad, what):
    line = f"check {CELL} --out run"
    regrad(line)
    (before,) = read_records(RUN)
    EDITS[what]()

    assert f"{what} changed" in regrad(line)

    (after,) = read_records(RUN)
    assert f"{what} changed" in differences(before.digests, after.digests)
    assert read_records(RUN / "outdated") == [before]
    write_project()
    assert "1 cells done, 0 to run" in regrad(line)
    assert (read_records(RUN), read_records(RUN / "outdated")) == ([before], [after])


def test_an_edit_that_keeps_a_files_size_and_time_is_what_runs(regrad):
    line = f"bench {CELL} --measure memory --out run"
    regrad(line)
    stat = (file := Path("widths.py")).stat()
    file.write_text("HIDDEN = 4")
    os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    regrad(line)
    (narrow,), (wide,) = read_records(RUN), read_records(RUN / "outdated")
    assert narrow.memory.dense.peak_bytes < wide.memory.dense.peak_bytes


def test_a_moved_project_resumes_but_another_hidden_setting_does_not(regrad, tmp_path, monkeypatch):
    line = f"check {CELL} --out run".replace("net.py:build", "net.py:build:token=first1")
    regrad(line)
    shutil.copytree(tmp_path, moved := tmp_path.with_name(f"{tmp_path.name}-moved"))
    monkeypatch.chdir(moved)
    assert "1 cells done, 0 to run" in regrad(line)
    assert "hidden settings changed" in regrad(line.replace("first1", "second"))


def test_reuse_after_a_change_to_the_rule_takes_the_baseline_alone(regrad):
    line = f"bench {CELL} --measure accuracy --epochs 1 --seeds 1"
    regrad(f"{line} --out run")
    stored = json.loads((RUN / RECORDS_FILE).read_text())
    for side in ("dense", "rule"):
        stored["accuracy"][side]["trainings"][0]["commit"] = "reused"
    (RUN / RECORDS_FILE).write_text(json.dumps(stored))

    def taken(out):
        said = regrad(f"{line} --reuse run --out {out}")
        scores = read_records(out)[0].accuracy
        reused = [side.trainings[0].commit == "reused" for side in (scores.dense, scores.rule)]
        return reused, "leaves out" in said

    assert taken("same") == ([True, True], False)
    EDITS["the rule's weights or configuration"]()
    assert taken("other_rule") == ([True, False], True)
    EDITS["the model's widths.py"]()
    assert taken("other_model") == ([False, False], True)


def test_black_images_never_get_the_score_of_a_folder_of_the_same_name(regrad_command):
    line = "bench --model mlp:width=8 --rule dense --batch 4 --seeds 1 --measure accuracy --data"
    regrad_command(line, photos("a/photos", 255), "--out", "run")
    black = photos("b/photos", 0)
    regrad_command(line, black, "--out", "fresh")
    assert read_records("fresh")[0].accuracy != read_records(RUN)[0].accuracy
    for flags in (["--reuse", "run", "--out", "reusing"], ["--out", "run"]):
        assert "the data's images changed" in regrad_command(line, black, *flags).stderr
        assert read_records(flags[-1])[0].accuracy == read_records("fresh")[0].accuracy


@pytest.mark.parametrize("memory", ["2", "0"])
def test_an_untouched_folder_is_not_read_again_and_a_hidden_edit_shows(monkeypatch, memory):
    monkeypatch.setenv(loading.MEMORY_VARIABLE, memory)
    before = load_data(folder := photos("photos", 255), 8).digest
    with monkeypatch.context() as patches:
        patches.setattr(loading.DataSource, "load", None)
        assert identify_data(folder, 8).digest == before
    assert identify_data(shutil.copytree(folder, "copy"), 8).digest == before

    stat = (file := Path("photos/1/7.bmp")).stat()
    Image.new("L", (8, 8), 254).save(file)
    os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert identify_data(folder, 8).digest != before


@pytest.mark.parametrize(
    ("data", "version", "note"),
    [
        ("fashion-mini", None, ""),
        ("fashion-mini", "0.0.1", "regrad was 0.0.1"),
        ("photos", None, "stored no digests"),
    ],
)
def test_a_record_without_digests_stands_only_if_all_of_it_is_built_in(
    regrad_command, monkeypatch, data, version, note
):
    photos("photos", 255)
    batch = 4 if data == "photos" else 2000
    line = f"bench --model mlp:width=2 --rule dense --batch {batch} --epochs 1 --seeds 1"
    line += f" --measure accuracy --data {data} --out run"
    regrad_command(line)
    stored = json.loads((RUN / RECORDS_FILE).read_text())
    del stored["digests"]
    stored["environment"]["versions"] |= {"regrad": version} if version else {}
    (RUN / RECORDS_FILE).write_text(old := json.dumps(stored) + "\n")
    monkeypatch.setattr(accuracy, "train", train := Mock(wraps=accuracy.train))

    said = regrad_command(line).stderr

    assert (note in said, train.call_count) == (True, 1 if note else 0)
    assert (RUN / ("outdated" if note else "") / RECORDS_FILE).read_text() == old


def test_an_attack_is_known_by_its_images_targets_and_weights(targeted, pretrained):
    from safetensors.torch import load_file, save_file

    shutil.copytree(targeted, "images")
    shutil.copytree(pretrained["vit"], "vit")
    flags = {"model": str(pretrained["resnet18"]), "victims": ["vit"], "data": "images"}
    (job,) = plan_jobs(
        load_blocks(None, flags | {"measure": "transfer", "rule": "dense"}, AttackBlock)
    )

    def swap(path, old, new):
        Path(path).write_text(Path(path).read_text().replace(old, new))

    def retrain():
        tensors = load_file(file := "vit/model.safetensors")
        save_file(tensors | {"classifier.bias": torch.ones(5)}, file, {"format": "pt"})

    before = digests_of(job)
    for edit, what in (
        (lambda: swap("images/images.csv", "ab,,3,4", "ab,,3,1"), "the data's images"),
        (lambda: Image.new("RGB", (40, 40)).save("images/images/ab.png"), "the data's images"),
        (lambda: swap("vit/preprocessor_config.json", "0.1", "0.4"), "the pretrained vit"),
        (retrain, "the pretrained vit"),
    ):
        edit()
        assert differences(before, before := digests_of(job)) == [f"{what} changed"]


def test_an_edit_in_the_middle_of_a_run_is_told(make_jobs, environment):
    first, second = (
        Record(job.cell, "ok", environment, digests={"model": {"net.py": "a"}})
        for job in make_jobs(batch=[2, 4])
    )
    assert mixed([first, second]) == []
    edited = replace(second, digests={"model": {"net.py": "b"}})
    assert mixed([first, edited]) == ["the model's net.py changed"]
