"""The package that plug-ins' files are modules of.

A process that a plug-in spawns unpickles its classes by their module's name. That imports this
package, which finds the file's path in an inherited variable.
"""

import os
import sys
from hashlib import md5
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from pathlib import Path
from types import ModuleType

__path__: list[str] = []
PREFIX = f"{__name__}."


def import_file(path: Path) -> ModuleType:
    name = f"file_{md5(bytes(path), usedforsecurity=False).hexdigest()}"
    os.environ[_variable(name)] = str(path)
    return import_module(PREFIX + name)


def _variable(name: str) -> str:
    return f"REGRAD_PLUGIN_{name.upper()}"


class _Finder:
    @staticmethod
    def find_spec(name: str, *_: object) -> ModuleSpec | None:
        if name.startswith(PREFIX) and (path := os.getenv(_variable(name.removeprefix(PREFIX)))):
            # As a package, so that `from .layers import Block` works too.
            folders = [str(Path(path).parent)]
            return spec_from_file_location(name, path, submodule_search_locations=folders)
        return None


sys.meta_path.append(_Finder)
