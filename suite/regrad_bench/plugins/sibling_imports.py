"""Imports of the files beside a plug-in. Two folders may each have a `layers.py` of their own."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from regrad_bench.core.paths import typed_path

# The plug-ins' folders, the latest last, each with those of its modules that are set aside.
_folders: dict[Path, dict[str, ModuleType]] = {}
_appended: list[str] = []  # to `sys.path`, which the processes that a plug-in spawns inherit


@contextmanager
def importing_from(folder: Path) -> Iterator[None]:
    """Make this the folder that plug-ins import from.

    In the block it comes first, as a script's does. Later it comes after the installed packages,
    so that a stray `profile.py` breaks no library.
    """
    if list(_folders)[-1:] != [folder]:
        aside = _folders.pop(folder, {})
        _set_namesakes_aside(folder)
        sys.modules.update(aside)
        _folders[folder] = {}
    own = [entry for entry in sys.path if entry not in _appended]
    _appended[:] = [
        entry
        for each in (*reversed(_folders), typed_path(".").resolve())
        if (entry := str(each)) not in own
    ]
    sys.path[:] = [*own, *_appended]
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))


def is_sibling(namespace: Mapping[str, Any]) -> bool:
    """Whether these are the globals of a module that was imported from a plug-in's folder."""
    return any(_comes_from(folder, namespace) for folder in _folders)


def _set_namesakes_aside(folder: Path) -> None:
    own = {path.name.removesuffix(".py") for path in folder.iterdir()}
    for name in [name for name in sys.modules if name.partition(".")[0] in own]:
        for other, aside in _folders.items():
            if _comes_from(other, getattr(sys.modules.get(name), "__dict__", {})):
                aside[name] = sys.modules.pop(name)


def _comes_from(folder: Path, namespace: Mapping[str, Any]) -> bool:
    """By its name as well as its place: the folder may also hold a virtual environment."""
    if not isinstance(spec := namespace.get("__spec__"), ModuleSpec):
        return False
    own = folder.joinpath(*spec.name.split("."))
    if spec.origin:
        return Path(spec.origin) in (own / "__init__.py", Path(f"{own}.py"))
    return own.is_dir() and spec.submodule_search_locations is not None  # no __init__.py
