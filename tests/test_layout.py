"""The shape of the two packages. import-linter, in `make lint`, holds the direction of imports."""

import ast
import re
from collections import Counter
from graphlib import TopologicalSorter
from pathlib import Path

import grimp
import pytest

ROOT = Path(__file__).parents[1]
LIBRARY = ROOT / "methods" / "regrad"
both = pytest.mark.parametrize(
    "package", [LIBRARY, ROOT / "suite" / "regrad_bench"], ids=["library", "suite"]
)


@both
def test_a_package_root_has_at_most_five_modules(package):
    assert 0 < len(list(package.glob("*.py"))) <= 5


def type_names(path):
    for node in ast.parse(path.read_text()).body:
        targets = getattr(node, "targets", None) or [getattr(node, "target", None)]
        if isinstance(node, ast.ClassDef):
            yield node.name
        elif isinstance(targets[0], ast.Name) and re.fullmatch(
            r"_?[A-Z]\w*[a-z]\w*", targets[0].id
        ):
            yield targets[0].id


@both
def test_no_type_name_means_two_things(package):
    counts = Counter(name for path in package.rglob("*.py") for name in type_names(path))
    assert counts and [name for name, count in counts.items() if count > 1] == []


@both
def test_no_module_imports_itself_through_others(package):
    graph = grimp.build_graph(package.name, cache_dir=None)
    # A package's `__init__` may gather its own modules, which Python imports through it anyway.
    gathers = {module for module in graph.modules if graph.find_children(module)}
    imports = {
        module: {
            other
            for other in graph.find_modules_directly_imported_by(module)
            if not (other in gathers and module.startswith(f"{other}."))
        }
        for module in graph.modules
    }
    assert len(list(TopologicalSorter(imports).static_order())) == len(imports)


def test_only_the_folder_torch_uses_the_stack_or_torchs_private_modules():
    private = re.compile(r"\btorch(\.[a-z]\w*)*\._[a-zA-Z]|_getframe|f_locals|walk_stack")
    allowed = re.compile(r"torch\.ops\.aten\._|conv\._ConvNd")  # an op, and a base class
    found = [
        f"{path.relative_to(LIBRARY)}: {line.strip()}"
        for path in LIBRARY.rglob("*.py")
        if path.parent.name != "_torch"
        for line in path.read_text().splitlines()
        if private.search(line) and not allowed.search(line)
    ]
    assert found == []
