"""A user's own rules, methods and models, and the rules that act around a layer, as cells."""

import math
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import msgspec
import pytest
import torch

import regrad
from regrad_bench.errors import UserError
from regrad_bench.execution.cell import run_cell
from regrad_bench.execution.worker import Worker
from regrad_bench.measure import stages
from regrad_bench.measure.trainings import Trainings
from regrad_bench.models import build_model
from regrad_bench.records import Record, append_record, read_records
from regrad_bench.treatments.catalog import build_rule, parse_rule

MINE = """from dataclasses import dataclass

import regrad


@dataclass(frozen=True)
class Clip(regrad.EditRule):
    limit: float = 1.0
    on = "weight_grad"

    def change(self, grad, ctx):
        return grad.clamp(-self.limit, self.limit)


class Scaled(regrad.CustomMethod):
    def __init__(self, by=1):
        self.by = by

    def refusal(self, job):
        return None

    def gradients(self, call, grad, needs):
        kept = call.select(grad).input.of(grad) * self.by
        return call.op.backward(kept, call.input, call.weight, needs)


def build(num_classes, weights=None):
    from torch import nn

    return nn.Sequential(nn.Flatten(), nn.Linear(64, 8), nn.Linear(8, num_classes))
"""


@pytest.fixture(autouse=True)
def mine(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)  # restores the path afterwards
    (tmp_path / "mine.py").write_text(MINE)
    return tmp_path / "mine.py"


def run(job, environment, call=lambda function, *args: function(*args)):
    return call(run_cell, job, "contiguous", Trainings(), environment)


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Put a distribution with these entry points on the path, as pip would."""
    (tmp_path / "their_package.py").write_text(MINE)
    (tmp_path / "their_broken_package.py").write_text("\nimport not_installed")

    def install(entry_points, name="theirs"):
        info = tmp_path / f"{name}-1.0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(entry_points)
        monkeypatch.syspath_prepend(tmp_path)  # drops what importlib has cached

    yield install
    sys.modules.pop("their_package", None)


ENTRY_POINTS = """[regrad.rules]
clip = their_package:Clip
broken = their_broken_package:Clip
topk = their_package:Clip
[regrad.methods]
scaled = their_package:Scaled
hooks = their_package:Scaled
[regrad.models]
tiny = their_package:build
mlp = their_package:build
"""


def test_plugins_run_in_the_child_process_and_records_hold_no_path(
    mine, install, make_jobs, environment
):
    install(ENTRY_POINTS.replace("topk", "other"))
    far = mine.parent / "a folder" / "far.py"
    far.parent.mkdir()
    far.write_text(MINE)
    model = f"{far}:build:weights={far.with_suffix('.pt')}"
    jobs = [
        *make_jobs(model=model, rule=f"{far}:Clip:limit=1e-4", method="function", measure=[]),
        *make_jobs(model="tiny", method=["a folder/far.py:Scaled", "scaled:by=1"], measure=[]),
    ]
    with closing(Worker()) as worker:
        records = [run(job, environment, worker.call) for job in jobs]
    assert [(record.status, record.reason) for record in records] == [("ok", "")] * 3
    assert records[0].check.layers[0].relative_error > 0.5
    assert [(r.cell.model, str(r.cell.rule), r.cell.method, r.methods) for r in records] == [
        ("far.py:build:weights=far.pt", "far.py:Clip:limit=0.0001", "function", {"1": "function"}),
        ("tiny", "topk:keep=0.05", "far.py:Scaled", {"1": "far.py:Scaled"}),
        ("tiny", "topk:keep=0.05", "scaled:by=1", {"1": "scaled:by=1"}),
    ]
    assert jobs[0].task.model == model
    assert b"folder" not in msgspec.json.encode(records)


@pytest.mark.parametrize(
    ("text", "setting"),
    [("straight_through:clip=inf", "clip"), ("mine.py:Clip:limit=1e999", "limit")],
)
def test_an_infinite_setting_reaches_the_rule_and_leaves_the_run_readable(
    text, setting, make_jobs, environment, tmp_path
):
    (job,) = make_jobs(rule=text)
    assert getattr(build_rule(job.rule), setting) == math.inf
    append_record(tmp_path, record := Record(job.cell, "ok", environment))
    assert read_records(tmp_path) == [record]


def test_a_wrong_method_is_never_measured(make_jobs, environment, monkeypatch):
    monkeypatch.setattr(stages, "measure_speed", measure := Mock())
    names = regrad.method_names()
    (job,) = make_jobs(method="mine.py:Scaled:by=1.001", measure="speed")
    record = run(job, environment)
    assert (record.status, record.speed) == ("wrong", None)
    measure.assert_not_called()
    assert regrad.method_names() == names


def test_an_error_in_a_cell_names_the_users_line(mine, make_jobs, environment):
    (job,) = make_jobs(method="mine.py:Scaled:by=two", measure=[])
    line = MINE.splitlines().index("        kept = call.select(grad).input.of(grad) * self.by") + 1
    assert run(job, environment).reason.endswith(f"(mine.py, line {line})")


def test_a_rule_with_state_starts_anew_for_each_seed(mine, make_jobs, environment):
    mine.write_text(
        "import itertools, regrad\n"
        "def build():\n"
        "    steps = itertools.count(1)\n"
        "    return regrad.Transform(lambda grad, ctx: grad / next(steps))"
    )
    (job,) = make_jobs(rule="mine.py:build", measure="accuracy", seeds=2)
    second = run(job, environment).accuracy.rule.trainings[1]
    alone = replace(job, cell=replace(job.cell, recipe=replace(job.cell.recipe, seeds=(1,))))
    assert run(alone, environment).accuracy.rule.trainings == (second,)


def test_files_of_one_name_and_their_neighbours_are_kept_apart(make_jobs):
    for width in (5, 7):
        Path(f"deep/v{width}/late").mkdir(parents=True)
        Path(f"deep/v{width}/early_sizes.py").write_text(f"WIDTH = {width}")
        Path(f"deep/v{width}/late/sizes.py").write_text(f"WIDTH = {width}")
        Path(f"deep/v{width}/net.py").write_text(
            "from torch import nn\n"
            "import early_sizes\n"
            "from .early_sizes import WIDTH\n"
            "def build(num_classes):\n"
            "    from late import sizes\n"
            "    first = nn.Linear(64, early_sizes.WIDTH), nn.Linear(WIDTH, sizes.WIDTH)\n"
            "    return nn.Sequential(nn.Flatten(), *first, nn.LazyLinear(num_classes))"
        )
    names = ["deep/v5/net.py:build", "deep/v7/net.py:build", "deep/v7/../v5/net.py:build"]
    jobs = make_jobs(model=names)
    assert [job.cell.model for job in jobs] == ["v5/net.py:build", "v7/net.py:build"]
    for job, width in zip(jobs * 2, (5, 7) * 2, strict=True):
        model = build_model(job.task.model, num_classes=4, channels=1, size=8)
        assert model[2].weight.shape == (width, width)


def test_an_import_changes_neither_the_threads_nor_the_seed_of_its_cell(mine):
    threads, shape = torch.get_num_threads(), {"num_classes": 4, "channels": 1, "size": 8}
    mine.write_text(
        f"{MINE}import torch; torch.manual_seed(42); torch.set_num_threads({threads + 1})"
    )
    importing = build_model("mine.py:build", **shape)
    torch.manual_seed(0)
    assert torch.equal(importing[1].weight, build_model("mine.py:build", **shape)[1].weight)
    assert torch.get_num_threads() == threads


def test_an_error_beside_the_plugin_names_that_file(mine):
    Path("failing_neighbour.py").write_text("import torch\ntorch.nn.Linear()")
    mine.write_text("import failing_neighbour")
    with pytest.raises(UserError, match=r"TypeError.*\(failing_neighbour.py, line 2\)"):
        parse_rule("mine.py:Clip")


def test_entry_points_are_listed_and_break_only_their_own_use(install, make_jobs, regrad_command):
    install(ENTRY_POINTS)
    listed = " ".join(regrad_command("list").output.split())
    for name in ("clip (their_package:Clip)", "scaled (their", "tiny (their", "broken (their"):
        assert name in listed
    assert listed.count("ignored: the name is built in") == 3
    assert build_rule(parse_rule("clip:limit=3")).limit == 3
    with pytest.raises(UserError, match=r"not_installed' \(their_broken_package.py, line 2\)"):
        parse_rule("broken")
    with pytest.raises(UserError, match="Did you mean 'scaled'"):
        make_jobs(method="scale")
    install("[regrad.rules]\nclip = another_package:Clip", name="another")
    with pytest.raises(UserError, match="shares its name"):
        parse_rule("clip")


def test_a_built_in_name_stays_built_in_with_a_warning(install, make_jobs, environment):
    install(ENTRY_POINTS)
    with pytest.warns(UserWarning, match="is the built-in") as warned:
        (job,) = make_jobs(model="mlp", rule="topk:k=1", method="hooks", measure=[])
    assert len(warned) == 3
    assert build_rule(job.rule) == regrad.TopK(k=1)
    assert run(job, environment).methods == {"fc1": "hooks", "fc2": "hooks"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("mine.py:Clip", "gives Clip, not a regrad.CustomMethod"),
        ("mine.py:Scaled:bye=1", "Did you mean 'by'"),
        ("hooks:by=1", "takes no settings"),
    ],
)
def test_a_mistake_in_a_method_shows_before_any_cell(text, message, make_jobs):
    with pytest.raises(UserError, match=message):
        make_jobs(method=text)


@pytest.mark.parametrize(
    "rule", ["stop:on=weight", "stop:on=input", "straight_through", "transform"]
)
def test_the_rules_around_a_layer_run_as_cells(rule, make_jobs, environment, few_pairs):
    (job,) = make_jobs(rule=rule, method="auto", measure="speed")
    record = run(job, environment)
    assert (record.status, record.reason) == ("ok", "")
    assert record.methods == {"fc1": "function", "fc2": "function"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_file_saved_on_windows_with_a_file_beside_it(mine, encoding):
    mine.write_text(MINE, encoding=encoding, newline="\r\n")
    folder = mine.with_name("my rules")
    folder.mkdir()
    (folder / "beside_the_plugin.py").write_text("LIMIT = 3")
    (folder / "a.py").write_text(
        f"{MINE}\nfrom beside_the_plugin import *\nb = lambda: Clip(LIMIT)"
    )
    assert build_rule(parse_rule(f"{mine}:Clip: limit=2")).limit == 2
    assert build_rule(parse_rule("my rules/a.py:b")).limit == 3


@pytest.mark.parametrize(
    ("source", "text", "message"),
    [
        (MINE.encode(), "mine.py", "mine.py:MyName"),
        (MINE.encode(), "mien.py:Clip", "Did you mean 'mine.py'"),
        (MINE.encode(), "mine.py:clip", "Did you mean 'Clip'"),
        (MINE.encode(), "mine.py:Clip:limt=1", "Did you mean 'limit'"),
        (MINE.encode("utf-16"), "mine.py:Clip", "UTF-8"),
        (b"1 / 0", "mine.py:Clip", "mine.py fails .*ZeroDivisionError"),
        (b"def build(): pass", "mine.py:build", "NoneType, not a regrad rule"),
        (b"def build(): return {}[1]", "mine.py:build", "KeyError"),
    ],
)
def test_a_mistake_gives_one_clear_message(mine, source, text, message):
    mine.write_bytes(source)
    with pytest.raises(UserError, match=message):
        parse_rule(text)
