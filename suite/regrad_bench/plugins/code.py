"""The files of a plug-in: its own, and those that it imports, however late and indirectly."""

import ast
import os
import py_compile
import sys
import sysconfig
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from pathlib import Path

from regrad_bench.core.hashing import of_file, of_values
from regrad_bench.core.privacy import encodable

# A record states their versions. Of these, only regrad's is part of what made it.
_PLATFORM = {"regrad", "regrad_bench", "torch", "torchvision", "numpy", "__main__"}
_IMPORTERS = {"import_module", "__import__"}
_RUNNERS = {"spec_from_file_location", "SourceFileLoader", "run_path", "run_module", "exec"}
_INSTALLED = {"site-packages", "dist-packages"}
_MOST_FILES = 50
_STANDARD = Path(sysconfig.get_path("stdlib"))


def code_of_file(path: Path) -> dict[str, str]:
    """Digests by file, and one for each installed package. The plug-in must have been loaded."""
    file = path.resolve()
    walk = _Walk(file.parent)
    _tie_bytecode(file)
    walk.add_file(file, path.name)
    return _folded(walk.digests)


def code_of_module(name: str) -> dict[str, str]:
    """The same for an entry point's module."""
    walk = _Walk(Path.cwd())
    walk.add_module(name)
    return _folded(walk.digests)


def _folded(digests: dict[str, str]) -> dict[str, str]:
    """Of a large project, one digest for each top folder, or every record would list its files."""
    if len(digests) <= _MOST_FILES:
        return digests
    groups: dict[str, list[tuple[str, str]]] = defaultdict(list)
    for name, digest in sorted(digests.items()):
        groups["".join(name.partition("/")[:2])].append((name, digest))
    return {
        name: of_values(group) if "/" in name else group[0][1] for name, group in groups.items()
    }


class _Walk:
    """Reads the source, so it also finds an import in a function that has yet to be called."""

    def __init__(self, folder: Path) -> None:
        self.digests: dict[str, str] = {}
        self._folder = folder
        self._seen: set[object] = set()

    def add_file(self, path: Path, name: str) -> None:
        if self._is_seen(path.resolve()):
            return
        name = encodable(name)
        digest = of_file(path)
        self.digests[name] = (
            of_values([self.digests[name], digest]) if name in self.digests else digest
        )
        for node in _nodes(path):
            if isinstance(node, ast.Import):
                for alias in node.names:
                    self.add_module(alias.name)
            elif isinstance(node, ast.ImportFrom):
                for alias in node.names:  # which may be a module too
                    self._add_from(path, node.level, f"{node.module or ''}.{alias.name}".strip("."))
            elif isinstance(node, ast.Call):
                self._add_call(path, node)

    def add_module(self, name: str) -> None:
        top, *rest = name.split(".")
        if top in _PLATFORM or top in sys.builtin_module_names or not (spec := self._find(top)):
            return
        places = [Path(each) for each in spec.submodule_search_locations or [spec.origin or ""]]
        if _INSTALLED.intersection(places[0].parts) and places[0].parent != self._folder:
            if not self._is_seen(top):
                files = (file for place in places for file in _sources(place))
                self.digests[f"package {top}"] = of_values(map(of_file, files))
        elif not places[0].is_relative_to(_STANDARD):
            self._add_chain(spec, rest, [top])

    def _find(self, top: str) -> ModuleSpec | None:
        """In the order of a plug-in's imports. A folder without __init__.py comes last."""
        beside = PathFinder.find_spec(top, [str(self._folder)])
        if beside and beside.origin:
            return beside
        try:
            return find_spec(top) or beside
        except (ImportError, ValueError):  # a module that was made by hand has no spec
            return beside

    def _add_chain(self, spec: ModuleSpec | None, rest: Sequence[str], names: list[str]) -> None:
        """A module's file, and then those of its submodules along the path `rest`."""
        if not spec:
            return
        folders = spec.submodule_search_locations
        if spec.has_location and spec.origin and (file := Path(spec.origin)).is_file():
            _tie_bytecode(file)
            self.add_file(file, "/".join([*names[: None if folders else -1], file.name]))
        if folders and rest:
            self._add_below(list(folders), rest, names)

    def _add_below(self, folders: list[str], parts: Sequence[str], names: list[str]) -> None:
        first, *rest = parts
        if first != "*":
            self._add_chain(PathFinder.find_spec(first, folders), rest, [*names, first])
            return
        for file in (file for folder in folders for file in sorted(Path(folder).glob("*.py"))):
            self.add_file(file, "/".join([*names, file.name]))  # __all__ may name any of them

    def _add_from(self, file: Path, level: int, name: str) -> None:
        if not level:
            self.add_module(name)
        elif level <= len(file.parents):
            folder = file.parents[level - 1]
            names = [] if folder == self._folder else [folder.name]
            self._add_below([str(folder)], name.split("."), names)

    def _add_call(self, file: Path, call: ast.Call) -> None:
        function = getattr(call.func, "attr", None) or getattr(call.func, "id", None)
        name = getattr(call.args[0], "value", None) if call.args else None
        if function in _IMPORTERS and isinstance(name, str) and not name.startswith("."):
            self.add_module(name)
        elif function in _IMPORTERS | _RUNNERS:  # only running it would tell which file
            for each in _sources(file.parent):
                self.add_file(each, each.relative_to(file.parent).as_posix())

    def _is_seen(self, key: object) -> bool:
        seen = key in self._seen
        self._seen.add(key)
        return seen


def _tie_bytecode(path: Path) -> None:
    """To the file's content. Python would miss an edit that keeps the size and the second."""
    if path.suffix == ".py" and not sys.dont_write_bytecode:
        with suppress(OSError), warnings.catch_warnings(action="ignore"):
            by_content = py_compile.PycInvalidationMode.CHECKED_HASH
            py_compile.compile(str(path), invalidation_mode=by_content, quiet=2)


def _nodes(path: Path) -> Iterator[ast.AST]:
    """None of a compiled extension, or of a file that could not be imported anyway."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.walk(ast.parse(path.read_bytes()))
    except (SyntaxError, ValueError):
        return iter(())


def _sources(place: Path) -> Iterator[Path]:
    """The Python files at or below it, in a fixed order, but none of a virtual environment."""
    if place.is_file():
        yield place
    for folder, subfolders, files in os.walk(place):
        is_venv = "pyvenv.cfg" in files
        subfolders[:] = sorted(name for name in subfolders if name.isidentifier() and not is_venv)
        paths = (Path(folder, name) for name in sorted(files) if name.endswith(".py"))
        yield from filter(Path.is_file, paths)
