import sys

import pytest

from regrad_bench.plugins.code import code_of_file, code_of_module

FILES = ["helper.py", "deep.py", "pack/__init__.py", "pack/block.py", "pack/sibling.py", "ns/x.py"]


@pytest.fixture
def project(tmp_path):
    for name in [*FILES, "unused.py", ".venv/lib.py"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("")
    (tmp_path / "helper.py").write_text("import deep")
    (tmp_path / "deep.py").write_text("import helper")
    (tmp_path / "pack/block.py").write_text("from . import sibling")
    return tmp_path


@pytest.mark.parametrize(
    ("source", "imported"),
    [
        ("import os, json, torch.nn, regrad, not_installed", []),
        ("import helper", FILES[:2]),
        ("from .helper import thing", FILES[:2]),
        ("def late():\n    from helper import *", FILES[:2]),
        ("import importlib\nimportlib.import_module('helper')", FILES[:2]),
        ("from pack import block", FILES[2:5]),
        ("import pack.block", FILES[2:5]),
        ("from pack import *", FILES[2:5]),
        ("from ns.x import thing", FILES[5:]),
        ("def build(name):\n    __import__(name)", [*FILES, "unused.py"]),
    ],
)
def test_a_plugin_is_known_by_the_files_that_it_imports(project, source, imported):
    (plugin := project / "mine.py").write_text(source)
    before = code_of_file(plugin)
    assert set(before) == {"mine.py", *imported}
    for name in before:
        with (project / name).open("a") as file:
            file.write("\nedited = True")
        after = code_of_file(plugin)
        assert [each for each in after if after[each] != before[each]] == [name]
        before = after


def test_an_installed_package_is_known_by_all_its_source(tmp_path, monkeypatch):
    (package := tmp_path / "site-packages" / "their_nets").mkdir(parents=True)
    (package / "__init__.py").write_text("raise SystemExit")
    (package / "blocks.py").write_text("WIDTH = 1")
    monkeypatch.syspath_prepend(package.parent)
    before = code_of_module("their_nets.models")
    (package / "blocks.py").write_text("WIDTH = 2")
    assert list(before) == ["package their_nets"]
    assert code_of_module("their_nets.models") != before
    assert "their_nets" not in sys.modules


def test_a_large_project_has_a_digest_for_each_top_folder(project):
    for number in range(60):
        (project / "pack" / f"block{number}.py").touch()
    (plugin := project / "mine.py").write_text("from pack import *")
    before = code_of_file(plugin)
    (project / "pack" / "block59.py").write_text("edited = True")
    assert list(before) == ["mine.py", "pack/"]
    assert code_of_file(plugin)["pack/"] != before["pack/"]
