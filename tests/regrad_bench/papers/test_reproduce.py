import runpy
import shutil
from pathlib import Path

import pytest

from regrad_bench.models.hub import pretrained_label
from regrad_bench.papers.attack.images import find_targeted_images
from regrad_bench.papers.catalog import PAPERS
from regrad_bench.papers.reproduce import plan, recorded_inputs
from regrad_bench.records import RECORDS_FILE, read_records

ROOT = Path(__file__).parents[3]


@pytest.fixture(autouse=True)
def empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def inputs(stripes, targeted, pretrained):
    data = {"mnist": stripes, "cifar10": stripes, "nips17": targeted}
    flags = {"--data": data, "--weights": pretrained}
    return [f"{flag}={role}={path}" for flag in flags for role, path in flags[flag].items()]


@pytest.mark.parametrize("name", PAPERS)
def test_the_quick_form_runs_and_judges_no_accuracy(regrad_command, inputs, name, tmp_path):
    result = regrad_command(f"reproduce {name} --quick", *inputs)
    assert result.exit_code == 0
    assert "to run in about" in result.output.splitlines()[0]
    folder = Path("results/latest", f"{name}-quick")
    records = read_records(folder)
    assert {record.status for record in records} == {"ok"}
    assert str(tmp_path.parent) not in (folder / RECORDS_FILE).read_text()
    assert list(folder.glob("*.png"))
    page = (folder / "verdicts.md").read_text(encoding="utf-8")
    findings = [claim.criterion.judge(records) for claim in PAPERS[name].claims]
    assert all(finding.ours in page for finding in findings)
    assert {each.verdict for each in findings if "%" in each.ours} == {"not tested at this scale"}


def test_a_second_call_runs_only_what_is_left(regrad_command, stripes):
    line = "reproduce meprop --quick --out run --data"
    assert "0 cells done, 6 to run" in regrad_command(line, stripes, "--untimed").output
    before = Path("run", RECORDS_FILE).read_bytes()
    assert not any(record.speed for record in read_records(Path("run")))
    assert "6 cells done, 3 to run" in regrad_command(line, stripes).output
    assert Path("run", RECORDS_FILE).read_bytes().startswith(before)
    assert len(read_records(Path("run"))) == 9

    Path("run", RECORDS_FILE).write_bytes(Path("run", RECORDS_FILE).read_bytes()[:-9])
    assert "was timed with --threads" in regrad_command(line, stripes, "--threads", 99).output


def test_missing_weights_show_before_any_paper_runs(regrad_command, inputs):
    others = [flag for flag in inputs if "=vit=" not in flag]
    Path("empty").mkdir()
    for source in ("empty", "/nowhere/vit"):
        result = regrad_command(f"reproduce meprop dwp --quick --weights vit={source}", *others)
        assert (result.exit_code, "hf download" in result.output) == (2, True)
        assert not any(path.read_bytes() for path in Path().rglob(RECORDS_FILE))


@pytest.mark.parametrize("name", [name for name in PAPERS if name != "dwp"])
def test_the_full_protocol_can_be_planned_and_is_longer(name):
    standard, full = (plan(PAPERS[name], scale, {}, "cpu") for scale in ("standard", "full"))
    epochs = [sum(job.cell.recipe.epochs for job in jobs) for jobs in (standard, full)]
    assert epochs[1] > epochs[0]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("mepro", "Did you mean 'meprop'"),
        ("dwp", "github.com/ZhengyuZhao/Targeted-Transfer"),
        ("meprop --data nowhere/mnist", "no folder nowhere"),
        ("meprop --data minst=x", "Did you mean 'mnist'"),
        ("meprop-cnn --data x", "--data mnist=PATH --data cifar10=PATH"),
        ("meprop --quick --full", "one of"),
        ("all --out run", "one NAME"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(regrad_command, line, message, tmp_path):
    result = regrad_command(f"reproduce {line}")
    assert (result.exit_code, message in result.output) == (2, True)
    assert not list(tmp_path.iterdir())


def test_list_names_the_papers(regrad_command):
    words = regrad_command("list").output.replace("-\n", "-").replace(",", " ").split()
    assert {"meprop", "dwp"} <= set(words)


def test_the_page_of_verdicts_is_current():
    script = runpy.run_path(ROOT / "docs" / "papers.py")
    committed = script["PAGE"].read_text(encoding="utf-8")
    assert committed == script["page"](committed), "run python docs/papers.py"


def test_a_home_folder_as_data_or_weights_shows_no_users_name(targeted, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(home := shutil.copytree(targeted, tmp_path / "carol")))
    assert find_targeted_images(str(home), 1).label == pretrained_label(str(home)) == "~"
    for typed in (str(home), "~"):
        recorded = recorded_inputs(PAPERS["dwp"], {"nips17": typed, "vit": typed})
        assert recorded == {"data": ("nips17=~",), "weights": ("vit=~",)}
