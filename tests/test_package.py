"""The wheel and the sdist, built from this checkout, and regrad as pip installs it."""

import json
import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from importlib.util import find_spec
from pathlib import Path

import pytest
from hatchling.builders.sdist import SdistBuilder
from hatchling.builders.wheel import WheelBuilder

ROOT = Path(__file__).parents[1]
needs_git = pytest.mark.skipif(
    not (shutil.which("git") and (ROOT / ".git").exists()), reason="needs a git repository"
)


def tracked(*paths):
    """With new files that are not yet added, and without deleted ones."""
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", *paths]
    names = subprocess.check_output(command, cwd=ROOT, text=True).split("\0")
    return {name for name in names if (ROOT / name).is_file()}


def build(builder, root, folder):
    (path,) = builder(str(root)).build(directory=str(folder), versions=["standard"])
    return Path(path)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    with zipfile.ZipFile(build(WheelBuilder, ROOT, tmp_path_factory.mktemp("dist"))) as archive:
        yield archive


@needs_git
def test_the_wheel_holds_both_packages_whole_and_nothing_else(wheel):
    names = {name for name in wheel.namelist() if ".dist-info/" not in name}
    assert names == {name.partition("/")[2] for name in tracked("methods", "suite")}
    assert names > {
        "regrad/py.typed",
        "regrad/kernels/cpu/src/kernel.cpp",
        "regrad_bench/py.typed",
        "regrad_bench/data/fashion_mini/train-images-idx3-ubyte.gz",
    }


def test_the_sdist_leaves_out_the_runs_and_builds_the_same_wheel(wheel, tmp_path):
    with tarfile.open(build(SdistBuilder, ROOT, tmp_path)) as archive:
        archive.extractall(tmp_path / "unpacked", filter="data")
    (source,) = (tmp_path / "unpacked").iterdir()
    assert not (source / "results").exists()
    assert (source / "tests" / "conftest.py").is_file()
    assert build(WheelBuilder, source, tmp_path).read_bytes() == Path(wheel.filename).read_bytes()


def install(source, folder):
    """Installs regrad alone into `folder`, offline. Returns a function that runs its command."""
    if not find_spec("pip"):
        pytest.skip("needs pip")
    site = folder / "site"
    offline = "--isolated --no-deps --no-build-isolation --no-index --no-cache-dir --no-compile"
    pip = [sys.executable, "-m", "pip", "install", *offline.split(), "--target", site, source]
    subprocess.check_call(pip, cwd=folder)
    # pip's console script must not find an editable install instead, and nor must a worker, which
    # runs these first lines too.
    (script := folder / "console_script.py").write_text(
        "import pathlib, regrad, regrad_bench\n"
        f"assert all(p.__file__.startswith({str(site)!r}) for p in (regrad, regrad_bench))\n"
        "if __name__ == '__main__':\n"
        f"    exec(pathlib.Path({str(site / 'bin' / 'regrad')!r}).read_text())\n"
    )

    def regrad(line):
        done = subprocess.run(
            [sys.executable, script, *line.split()],
            cwd=folder,
            env=os.environ | {"PYTHONPATH": str(site)},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return regrad


def records_of(run):
    return list(map(json.loads, (run / "records.jsonl").read_text().splitlines()))


@pytest.mark.parametrize(
    "source", ["wheel", pytest.param("git", marks=[needs_git, pytest.mark.slow])]
)
def test_the_installed_command_runs_outside_the_checkout(source, wheel, tmp_path):
    """The git URL gives the last commit, without the changes since."""
    regrad = install({"wheel": wheel.filename, "git": f"git+{ROOT.as_uri()}"}[source], tmp_path)
    regrad("bench --model mlp:width=8 --method fused_cpu --batch 8 --measure memory --out run")
    (record,) = records_of(tmp_path / "run")
    assert (record["status"], record["cell"]["data"]) == ("ok", "fashion-mini")
    assert record["environment"]["commit"] is None
    assert (tmp_path / "run" / "report.md").is_file()


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=needs_git)])
def test_the_installed_command_gives_advice(source, wheel, tmp_path):
    regrad = install({"wheel": wheel.filename, "git": f"git+{ROOT.as_uri()}"}[source], tmp_path)
    lines = regrad("advise --model mlp:width=8 --batch 8").splitlines()
    assert sum(line.endswith("recommended") for line in lines) == 1
    assert any(line.startswith("CompressSaved(bits=4)") and "×" in line for line in lines)


@pytest.mark.slow
def test_the_example_tasks_learn_from_the_wheel(wheel, tmp_path):
    tasks = "task_segmentation.py:Shapes", "task_language_model.py:NextByte"
    for task in tasks:
        shutil.copy(ROOT / "examples" / task.partition(":")[0], tmp_path)
    flags = "--task {} --task {} --rule dense --seeds 1 --threads 1 --measure accuracy"
    install(wheel.filename, tmp_path)(f"bench {flags.format(*tasks)} --out run")
    shapes, text = (record["accuracy"] for record in records_of(tmp_path / "run"))
    # Confusing the two shapes scores about 0.6, and ignoring the text before a byte about 27.
    assert (shapes["metric"], text["metric"]) == ("mean IoU", "perplexity")
    assert shapes["dense"]["mean"] > 0.8
    assert text["dense"]["mean"] < 18  # the text comes with Python, and differs by version
