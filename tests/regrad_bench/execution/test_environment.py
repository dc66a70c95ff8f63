import subprocess

import pytest
import torch

from regrad_bench.execution.environment import on_device
from regrad_bench.execution.git_state import git_state


def git(folder, *args):
    command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", *args]
    return subprocess.check_output(command, cwd=folder, text=True).strip()


def make_package(folder):
    folder.mkdir(parents=True)
    (folder / "__init__.py").touch()
    return folder


@pytest.fixture
def package(tmp_path):
    package = make_package(tmp_path / "suite" / "regrad_bench")
    git(tmp_path, "init", "-q")
    git(tmp_path, "add", ".")
    git(tmp_path, "commit", "-qm", "First", "--no-gpg-sign")
    return package


def test_changed_source_makes_a_checkout_dirty_and_results_do_not(tmp_path, package):
    commit = git(tmp_path, "rev-parse", "HEAD")
    make_package(tmp_path / "results")
    assert git_state(package) == (commit, False)
    make_package(tmp_path / "methods" / "regrad")
    assert git_state(package) == (commit, True)


def test_a_copy_installed_inside_another_repository_has_no_commit(tmp_path, package):
    assert git_state(make_package(tmp_path / ".venv" / "regrad_bench")) == (None, None)


def test_without_git_there_is_no_commit(package, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert git_state(package) == (None, None)


def test_only_a_cell_on_a_gpu_records_its_name(environment, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", {"cuda:1": "the second GPU"}.get)
    assert on_device(environment, "cuda:1").gpu == "the second GPU"
    assert on_device(environment, "cpu") == environment
