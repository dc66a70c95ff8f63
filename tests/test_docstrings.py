"""Every public name has a docstring, an example that gives its result, and a reference entry."""

import ast
import doctest
import inspect
import re
from itertools import pairwise
from pathlib import Path
from pkgutil import resolve_name

import pytest
import torch

import regrad
import regrad.published
import regrad.testing

ROOT = Path(__file__).parents[1]
PACKAGES = regrad, regrad.published, regrad.testing
LIBRARY = [f"{m.__name__}.{name}" for m in PACKAGES for name in m.__all__]
LIBRARY += ["regrad_bench.Task", "regrad_bench.advise", "regrad_bench.advice.result.Advice"]
NAMES = [*LIBRARY, "regrad_bench.load_run", "regrad_bench.records.read_records"]
NAMES += ["regrad_bench.checkpoint_blocks"]
CLASSES = [name for name in LIBRARY if inspect.isclass(resolve_name(name))]


def docstring(name):
    """Its own, not an inherited one. A constant's is the string after its assignment."""
    if callable(value := resolve_name(name)):
        return inspect.cleandoc(value.__doc__ or "")
    module, _, constant = name.rpartition(".")
    for node, following in pairwise(ast.parse(inspect.getsource(resolve_name(module))).body):
        if isinstance(node, ast.AnnAssign) and node.target.id == constant:
            return following.value.value if isinstance(following, ast.Expr) else ""
    return ""


def undescribed(names, text):
    """Those without an entry in the docstring's Args or Attributes."""
    return [x for x in names if x[0] != "_" and not re.search(rf"^    {x}: ", text, re.MULTILINE)]


@pytest.mark.parametrize("name", NAMES)
def test_the_example_gives_the_result_that_it_shows(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("regrad_bench.measure.speed.TRIAL_SECONDS", 0)
    imported = {"torch": torch, "nn": torch.nn, "regrad": regrad}
    test = doctest.DocTestParser().get_doctest(docstring(name), imported, name, None, None)
    assert any(example.want for example in test.examples), "no example shows a result"
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    output = []
    result = doctest.DocTestRunner(verbose=False, optionflags=flags).run(test, out=output.append)
    assert not result.failed, "".join(output)


@pytest.mark.parametrize("name", [x for x in LIBRARY if inspect.isfunction(resolve_name(x))])
def test_a_function_describes_its_arguments_and_its_result(name):
    text = docstring(name)
    assert undescribed(inspect.signature(resolve_name(name)).parameters, text) == []
    assert re.search("^(Returns|Yields):$", text, re.MULTILINE)


@pytest.mark.parametrize("name", CLASSES)
def test_a_class_describes_its_fields_methods_and_properties(name):
    kind = resolve_name(name)
    assert undescribed(inspect.get_annotations(kind), docstring(name)) == []
    members = [
        key
        for key, value in vars(kind).items()
        if (inspect.isfunction(value) or isinstance(value, property))
        and not key.startswith(("_", "test_", "pytest_"))
    ]
    assert [key for key in members if not inspect.getdoc(getattr(kind, key))] == []


def test_the_reference_lists_every_public_name():
    pages = "".join(page.read_text() for page in (ROOT / "docs" / "reference").glob("*.md"))
    listed = re.findall(r"^::: (\S+)$", pages, re.MULTILINE)
    assert [name for name in LIBRARY if name not in listed] == []
